"""A session's files. A relative path starts at its workspace, and a mode is like `0o644`."""

import builtins
import functools
import json
import os
import posixpath
import secrets
import shlex
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from . import _routes
from ._client import Client
from ._local_files import read_chunks, save
from .models import Entry, RunResult
from .options import StrPath

# The daemon refuses a deeper tree, where a smaller depth would leave files out.
_ANY_DEPTH = 1 << 16
_PERMISSION_BITS = 0o777


@dataclass
class _Tree:
    """What an upload creates, by its path in the session."""

    directories: dict[str, int] = field(default_factory=dict)
    files: dict[str, tuple[Path, int]] = field(default_factory=dict)
    symlinks: dict[str, str] = field(default_factory=dict)


def _scan(source: Path, destination: str) -> _Tree:
    tree = _Tree()
    waiting = [(source, destination, source.stat())]
    while waiting:
        local, remote, status = waiting.pop()
        if stat.S_ISDIR(status.st_mode):
            tree.directories[remote] = status.st_mode & _PERMISSION_BITS
            waiting += [
                (child, posixpath.join(remote, child.name), child.lstat()) for child in local.iterdir()
            ]
        elif stat.S_ISREG(status.st_mode):
            tree.files[remote] = local, status.st_mode & _PERMISSION_BITS
        elif stat.S_ISLNK(status.st_mode):
            tree.symlinks[remote] = os.readlink(local)
        else:
            raise ValueError(f"{local} is not a file, a directory or a symlink")
    return tree


def _digits(mode: int | None) -> int | None:
    """The API writes a mode's octal digits as a decimal number, and takes 0 for no change."""
    if mode is not None and not 0 < mode <= 0o7777:
        raise ValueError(f"a mode must lie between 0o1 and 0o7777, not {mode:#o}")
    return None if mode is None else int(f"{mode:o}")


class AsyncFiles:
    def __init__(self, client: Client, session_id: str, run: Callable[[str], Awaitable[RunResult]]) -> None:
        self._client = client
        self._id = session_id
        self._run = run

    async def read_bytes(self, path: StrPath) -> bytes:
        return await (await self._client.open(_routes.DOWNLOAD, self._id, query={"path": path})).read_all()

    async def read_text(self, path: StrPath, *, offset: int | None = None, limit: int | None = None) -> str:
        """All of a UTF-8 file, or `limit` lines from line `offset`, which counts from 1."""
        query = {"path": path, "offset": offset, "limit": limit}
        return (await (await self._client.open(_routes.DOWNLOAD, self._id, query=query)).read_all()).decode()

    async def write(self, path: StrPath, content: str | bytes, *, mode: int | None = None) -> None:
        """Creates or replaces a file, and makes its missing parents."""
        if not isinstance(content, str | bytes | bytearray):
            raise TypeError(f"content must be str or bytes, not {type(content).__name__}")
        data = content.encode() if isinstance(content, str) else content
        await self._send([(os.fspath(path), _digits(mode), [data])])

    async def upload(self, source: StrPath, destination: StrPath) -> None:
        """Copies a file or a whole directory of this machine to `destination`, with modes and symlinks."""
        tree = await self._client.transport.offload(lambda: _scan(Path(source), os.fspath(destination)))
        if tree.directories:
            # The owner must be able to fill them.
            modes = {path: {"mode": _digits(mode | 0o700)} for path, mode in tree.directories.items()}
            await self._client.call(_routes.MAKE_DIRECTORIES, self._id, body=modes)
        if tree.files:
            files = tree.files.items()
            await self._send(
                (path, _digits(mode or None), read_chunks(local)) for path, (local, mode) in files
            )
        if tree.symlinks:
            # No file route makes or reads a symlink, and the shell may have left the workspace.
            start = (await self.info(".")).path
            links = ((target, posixpath.join(start, path)) for path, target in tree.symlinks.items())
            await self._run(_each(["ln", "-sfn", "--", *link] for link in links))

    async def download(self, source: StrPath, destination: StrPath) -> None:
        """Copies a file or a whole directory to `destination` on this machine, with modes and symlinks."""
        top = await self.info(source)
        entries = [top, *await self.list(top.path, depth=_ANY_DEPTH)] if top.type == "directory" else [top]
        if special := next((entry for entry in entries if entry.type == "other"), None):
            raise ValueError(f"{special.path} is not a file, a directory or a symlink")
        offload = self._client.transport.offload
        symlinks = {}
        for entry in entries:
            local = Path(destination, posixpath.relpath(entry.path, top.path))
            if entry.type == "directory":
                await offload(functools.partial(_make_directory, local, entry.mode, entry is top))
            elif entry.type == "symlink" and entry is not top:
                symlinks[entry.path] = local
            else:
                response = await self._client.open(_routes.DOWNLOAD, self._id, query={"path": entry.path})
                await save(response, local, entry.mode & _PERMISSION_BITS if entry.type == "file" else 0o666)
        if symlinks:
            code = _each(command for path in symlinks for command in (["readlink", path], ["printf", r"\0"]))
            targets = (await self._run(code)).stdout_bytes.split(b"\n\0")[:-1]
            await offload(lambda: _make_symlinks(zip(symlinks.values(), targets, strict=True)))

    async def info(self, path: StrPath) -> Entry:
        """Describes a symlink itself, not its target."""
        [entry] = (await self._client.call(_routes.FILE_INFO, self._id, query={"path": path})).values()
        return Entry.model_validate(entry)

    async def list(self, path: StrPath = ".", *, depth: int = 1) -> builtins.list[Entry]:
        entries = await self._client.call(
            _routes.LIST_DIRECTORY, self._id, query={"path": path, "depth": depth}
        )
        return [Entry.model_validate(entry) for entry in entries]

    async def search(self, pattern: str, path: StrPath = ".") -> builtins.list[Entry]:
        """Finds files by a glob. With no `/`, it matches names at any depth."""
        entries = await self._client.call(_routes.SEARCH, self._id, query={"path": path, "pattern": pattern})
        return [Entry.model_validate(entry) for entry in entries]

    async def replace(self, path: StrPath, old: str, new: str) -> int:
        """Replaces every `old` in a file, and returns how many there were."""
        body = {os.fspath(path): {"old": old, "new": new}}
        [count] = (
            await self._client.call(_routes.REPLACE, self._id, query={"verbose": True}, body=body)
        ).values()
        return int(count["replacedCount"])

    async def move(self, source: StrPath, destination: StrPath) -> None:
        body = [{"src": os.fspath(source), "dest": os.fspath(destination)}]
        await self._client.call(_routes.MOVE, self._id, body=body)

    async def set_permissions(
        self, path: StrPath, *, mode: int | None = None, owner: str | None = None, group: str | None = None
    ) -> None:
        body = {os.fspath(path): {"mode": _digits(mode), "owner": owner, "group": group}}
        await self._client.call(_routes.PERMISSIONS, self._id, body=body)

    async def make_directory(self, path: StrPath, *, mode: int | None = None) -> None:
        """Like `mkdir -p`."""
        await self._client.call(
            _routes.MAKE_DIRECTORIES, self._id, body={os.fspath(path): {"mode": _digits(mode)}}
        )

    async def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """Like `rm -f`, or with `recursive` like `rm -rf`."""
        route = _routes.DELETE_DIRECTORIES if recursive else _routes.DELETE_FILES
        await self._client.call(route, self._id, query={"path": path})

    async def _send(self, files: Iterable[tuple[str, int | None, Iterable[bytes]]]) -> None:
        boundary = secrets.token_hex(16)

        def parts() -> Iterator[bytes]:
            start = f"--{boundary}\r\nContent-Disposition: form-data; name="
            for path, mode, chunks in files:
                metadata = json.dumps({"path": path, "mode": mode})
                yield f'{start}"metadata"\r\n\r\n{metadata}\r\n'.encode()
                yield f'{start}"file"; filename="file"\r\n\r\n'.encode()
                yield from chunks
                yield b"\r\n"
            yield f"--{boundary}--\r\n".encode()

        content_type = f"multipart/form-data; boundary={boundary}"
        await self._client.upload(_routes.UPLOAD, self._id, chunks=parts(), content_type=content_type)


def _each(commands: Iterable[list[str]]) -> str:
    """Shell code that stops at the first failure, and leaves the session's shell as it was."""
    return "(set -e\n" + "\n".join(f"command {shlex.join(command)}" for command in commands) + ")"


def _make_directory(path: Path, mode: int, is_top: bool) -> None:
    # An earlier download may have left a symlink here, by which the session would choose where we write.
    if not is_top and path.is_symlink():
        path.unlink()
    path.mkdir(mode & _PERMISSION_BITS | 0o700, parents=True, exist_ok=True)


def _make_symlinks(links: Iterable[tuple[Path, bytes]]) -> None:
    for path, target in links:
        path.unlink(missing_ok=True)
        path.symlink_to(os.fsdecode(target))
