import os
import random

import pytest

import execd.aio
from execd import errors


def describe(root):
    return {
        str(path.relative_to(root)): os.readlink(path)
        if path.is_symlink()
        else (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in root.rglob("*")
    }


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    (root / "deep/er").mkdir(parents=True)
    (root / "empty").mkdir(0o700)
    (root / "deep/er/large").write_bytes(random.Random(1).randbytes(1 << 20))
    (root / 'a "name" $HOME é\n&?#%20').write_text("\r\n--\r\n")
    (root / "nothing").touch()
    (root / "script").touch(0o755)
    (root / "deep/link").symlink_to("../script")
    (root / "dangling").symlink_to("/no where/'\n")
    return root


def test_single_files(session, workspace):
    files = session.files
    files.write("a/b.txt", "one\ntwo\ntwo\n", mode=0o640)
    assert files.replace("a/b.txt", "two", "2") == 2
    assert files.read_text("a/b.txt", offset=2, limit=1) == "2"
    files.move("a/b.txt", "a/c.txt")
    entry = files.info("a/c.txt")
    assert (entry.path, entry.type, entry.size, entry.mode) == (f"{workspace}/a/c.txt", "file", 8, 0o640)
    files.set_permissions("a/c.txt", mode=0o755)
    files.make_directory("a/d", mode=0o700)
    assert session.run("stat -c %a a/c.txt a/d").stdout == "755\n700\n"
    assert [entry.type for entry in files.list("a")] == ["file", "directory"]
    assert [entry.path for entry in files.search("*.txt")] == [entry.path]
    files.remove("a/c.txt")
    with pytest.raises(FileNotFoundError, match="c.txt"):
        files.read_bytes("a/c.txt")
    files.remove("a", recursive=True)
    assert files.list() == []


def test_a_directory_survives_the_way_in_and_out(session, tree, tmp_path):
    session.run("cd /")
    session.files.upload(tree, "copy")
    session.files.download("copy", tmp_path / "back")
    assert describe(tmp_path / "back") == describe(tree)
    session.files.download("copy/deep/link", tmp_path / "followed")
    assert (tmp_path / "followed").read_bytes() == b""


@pytest.mark.anyio
async def test_the_same_with_asyncio(daemon, session, tree, tmp_path):
    files = (await execd.aio.connect(daemon.url, token=daemon.token)).session(session.id).files
    await files.upload(tree, "copy")
    await files.download("copy", tmp_path / "back")
    assert describe(tmp_path / "back") == describe(tree)


def test_a_second_download_does_not_write_through_the_firsts_symlinks(session, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    session.run(f"mkdir out; ln -s {outside} out/directory; ln -s {outside}/file out/file", check=True)
    session.files.download("out", tmp_path / "out")
    session.run("rm out/*; mkdir out/directory; touch out/directory/new out/file", check=True)
    session.files.download("out", tmp_path / "out")
    assert (os.listdir(outside), os.listdir(tmp_path / "out/directory")) == ([], ["new"])


def test_what_cannot_be_copied_is_named(session, tree, tmp_path):
    os.mkfifo(tree / "pipe")
    with pytest.raises(ValueError, match="pipe is not a file"):
        session.files.upload(tree, "copy")
    assert session.files.list() == []
    session.run("mkfifo pipe")
    with pytest.raises(ValueError, match="pipe is not a file"):
        session.files.download(".", tmp_path / "back")
    with pytest.raises(errors.NoSuchFileError):
        session.files.download("missing", tmp_path / "back")
    assert not (tmp_path / "back").exists()
