"""The official Python SDK's file calls, unchanged, under each of the three prefixes."""

import io
import os
import tempfile
from pathlib import Path

import pytest
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.filesystem import (
    ContentReplaceEntry,
    DirectoryListEntry,
    MoveEntry,
    SearchEntry,
    SetPermissionEntry,
    WriteEntry,
)
from opensandbox.models.isolated import CreateIsolatedSessionRequest, IsolatedWorkspaceSpec

GUEST = 4242


@pytest.fixture
def root():
    # Other users cannot reach pytest's own directories.
    with tempfile.TemporaryDirectory(prefix="execd-test-") as directory:
        os.chown(directory, GUEST, GUEST)
        yield Path(directory)


def session_on(sandbox, root):
    workspace = IsolatedWorkspaceSpec(path=str(root))
    return sandbox.isolation.create(CreateIsolatedSessionRequest(workspace=workspace))


@pytest.fixture(params=["host", "identity", "session"])
def files(request, sandbox, root):
    if request.param == "session":
        return session_on(sandbox, root).files
    return sandbox.files if request.param == "host" else sandbox.files_with_identity(GUEST, GUEST)


def test_writing_and_reading(files, root):
    text, binary, content = f'{root}/d/é "$x;\n.txt', f"{root}/blob", os.urandom(3_000_000)
    files.write_files(
        [
            WriteEntry(path=text, data="a\r\nb\nç\n", mode=640),
            WriteEntry(path=binary, data=io.BytesIO(content)),
        ]
    )
    assert files.read_file(text) == "a\r\nb\nç\n"
    assert files.read_file(text, offset=2, limit=5) == "b\nç"
    assert b"".join(files.read_bytes_stream(binary)) == content
    part = files.read_bytes_detailed(binary, range_header="bytes=10-19")
    assert (part.status_code, part.body, part.total_size) == (206, content[10:20], len(content))
    info = files.get_file_info([text, binary])
    assert (info[text].mode, info[text].entry_type, info[binary].size) == (640, "file", len(content))


def test_editing_finding_and_deleting(files, root):
    first, second = f"{root}/d/a.txt", f"{root}/e/b.txt"
    files.create_directories([WriteEntry(path=f"{root}/d", mode=750)])
    files.write_file(first, "x y x")
    files.replace_contents([ContentReplaceEntry(path=first, old_content="y", new_content="x")])
    edit = ContentReplaceEntry(path=first, old_content="x", new_content="z")
    assert [result.replaced_count for result in files.replace_contents_detailed([edit])] == [3]
    files.move_files([MoveEntry(src=first, dest=second)])
    files.set_permissions([SetPermissionEntry(path=second, mode=600)])
    assert [entry.path for entry in files.search(SearchEntry(path=str(root), pattern="e/*.txt"))] == [second]
    listing = files.list_directory(DirectoryListEntry(path=str(root), depth=2))
    assert [(Path(entry.path).name, entry.mode) for entry in listing] == [
        ("d", 750),
        ("e", 755),
        ("b.txt", 600),
    ]

    files.delete_files([second, first])
    files.delete_directories([f"{root}/d", f"{root}/e"])
    assert files.list_directory(DirectoryListEntry(path=str(root))) == []
    with pytest.raises(SandboxApiException) as caught:
        files.read_file(second)
    assert caught.value.status_code == 404


def test_an_edit_shows_in_the_next_run(sandbox, root):
    (root / "check.sh").write_text("exit 1")
    session = session_on(sandbox, root)
    assert session.run("sh check.sh").exit_code == 1
    session.files.write_file("check.sh", "echo passed >result")
    assert session.run("sh check.sh").exit_code == 0
    assert session.files.read_file("result") == "passed\n"
    assert (root / "check.sh").read_text() == "exit 1"


def test_an_early_refusal_reaches_a_client_that_is_still_sending(sandbox, root):
    with pytest.raises(SandboxApiException) as caught:
        session_on(sandbox, root).files.write_file("../outside", bytes(64 << 20))
    assert caught.value.status_code == 400
