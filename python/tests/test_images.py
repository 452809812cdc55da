import io

import pytest
from conftest import IMAGES

import execd
import execd.aio
from execd import errors


def test_a_session_runs_on_an_image(daemon, busybox):
    assert busybox in [image.uri for image in daemon.images.list()]
    with daemon.create(image="busybox") as session:
        assert session.run("echo hello >/etc/motd; ls /usr").exit_code == 1
        assert session.info().image == "busybox"
        assert [change.path for change in session.changes()] == ["etc/motd"]


def test_a_snapshot_outlasts_its_session_and_moves_to_another_daemon(daemon, busybox):
    with daemon.create(image=busybox) as session:
        session.run("echo saved >/file; cd /etc; state=kept")
        snapshot_id = session.snapshot("prepared")
    [listed] = daemon.snapshots.list(session_id=session.id)
    assert (listed.id, listed.name, listed) == (snapshot_id, "prepared", daemon.snapshots.get(snapshot_id))
    daemon.images.save(snapshot_id, archive := io.BytesIO())
    daemon.snapshots.delete(snapshot_id)
    with pytest.raises(errors.SnapshotNotFoundError):
        daemon.create(snapshot_id=snapshot_id)

    with execd.local(pool_size=0) as other:
        other.images.load(io.BytesIO(archive.getvalue()))
        assert (
            other.create(snapshot_id="prepared").run("cat /file; echo $PWD $state").stdout
            == "saved\n/etc kept\n"
        )


def test_a_push_and_a_pull_report_progress(daemon, busybox, registry):
    uri, pushed, pulled = f"{registry}/tasks/one:v1", [], []
    digest = daemon.images.push(busybox, uri, progress=pushed.append)
    with execd.local(pool_size=0) as other:
        assert other.images.pull(uri, progress=pulled.append) == digest
        assert other.run_once("echo pulled", {"image": uri}).stdout == "pulled\n"
        other.images.delete(uri)
        assert other.images.list() == []
        with pytest.raises(errors.ImageNotFoundError, match="tasks/one:v2"):
            other.images.pull(f"{registry}/tasks/one:v2")
    for last in (pushed[-1], pulled[-1]):
        assert last.state == "done" and last.done_bytes == last.total_bytes > 0


@pytest.mark.anyio
async def test_a_bad_archive_is_named(daemon, tmp_path):
    images = (await execd.aio.connect(daemon.url, token=daemon.token)).images
    with pytest.raises(FileNotFoundError, match="missing.tar"):
        await images.load(tmp_path / "missing.tar")
    with pytest.raises(FileNotFoundError, match="missing.tar"):
        daemon.images.load(tmp_path / "missing.tar")
    with pytest.raises(errors.InvalidImageError):
        await images.load(io.BytesIO((IMAGES / "busybox.tar").read_bytes()[:100_000]), "cut")
