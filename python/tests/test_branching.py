import io
import tarfile

import pytest
from conftest import git

from execd import errors


def changed(session, **filters):
    return {change.path: change.change for change in session.changes(**filters)}


def test_a_fork_gives_a_clean_patch_and_commits_only_that(daemon, workspace, tmp_path):
    (workspace / ".gitignore").write_text("*.log\n")
    (workspace / "latin").write_bytes(b"caf\xe9\n")
    git(workspace, "init", "-q")
    git(workspace, "add", "-A")
    git(workspace, "commit", "-qm", "Start")
    git(tmp_path, "clone", "-q", workspace, "clone")
    with daemon.create(workspace=workspace) as session:
        session.run("touch prepared")
        with session.fork(2, labels={"role": "fork"}) as (fork, other):
            fork.run(r"printf 'th\351\n' >>latin; touch tests.log")
            assert changed(fork, since="fork", exclude=["latin"]) == {"tests.log": "added"}
            assert changed(other, since="fork") == {}
            patch = fork.patch(since="fork", git=True)
            fork.commit(git=True, exclude=["prepared"])
        assert daemon.sessions(labels={"role": "fork"}) == []
    git(tmp_path / "clone", "apply", input=patch.encode(errors="surrogateescape"))
    for root in (workspace, tmp_path / "clone"):
        assert sorted(path.name for path in root.iterdir()) == [".git", ".gitignore", "latin"]
        assert (root / "latin").read_bytes() == b"caf\xe9\nth\xe9\n"


def test_checkpoints_rollback_and_reset(session):
    session.run("echo one >file; state=saved")
    checkpoint = session.checkpoint()
    session.run("rm file; state=later")
    with session.fork(checkpoint_id=checkpoint, share_net=False) as [fork]:
        assert (fork.run("cat file").stdout, fork.info().share_net) == ("one\n", False)
    session.rollback(checkpoint)
    assert session.run("cat file; echo $state").stdout == "one\nsaved\n"
    assert [each.checkpoint_id for each in session.checkpoints()] == [checkpoint]
    session.delete_checkpoint(checkpoint)
    with pytest.raises(errors.CheckpointNotFoundError):
        session.rollback(checkpoint)
    session.reset()
    assert changed(session) == {}


def test_a_diff_goes_to_a_path_or_a_file(session, tmp_path):
    session.run("echo hello >new")
    session.diff(tmp_path / "diff.tar.gz")
    session.diff(buffer := io.BytesIO())
    assert buffer.getvalue() == (tmp_path / "diff.tar.gz").read_bytes()
    with tarfile.open(tmp_path / "diff.tar.gz") as archive:
        assert archive.extractfile("new").read() == b"hello\n"


def test_a_conflict_names_its_paths(session, workspace):
    session.run("echo mine | tee both >only")
    (workspace / "both").write_text("theirs\n")
    with pytest.raises(errors.CommitConflictError) as raised:
        session.commit(strategy="fail-on-conflict")
    assert (raised.value.conflicts, raised.value.status) == (["both"], 409)
    assert session.commit(paths=["only"]).added == 1
    (workspace / "outside").write_text("seen\n")
    session.refresh()
    assert session.run("cat outside").stdout == "seen\n"


def test_a_watch_reports_changes_until_the_session_ends(session):
    with session.watch() as events:
        session.run("touch new")
        event = next(events)
        assert (event.type, event.path, event.change) == ("change", "new", "added")
        session.delete()
        with pytest.raises(errors.SessionEndedError):
            list(events)
