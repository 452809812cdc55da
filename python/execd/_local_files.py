"""Moves bodies to and from this machine's files."""

import functools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ._client import Response
from ._transport import CHUNK_BYTES
from .options import StrPath


def read_chunks(source: StrPath | BinaryIO) -> Iterator[bytes]:
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            yield from read_chunks(file)
    else:
        yield from iter(functools.partial(source.read, CHUNK_BYTES), b"")


async def save(response: Response, destination: StrPath | BinaryIO, mode: int = 0o666) -> None:
    """A path gets its new content only once that has arrived whole."""
    offload = response.client.transport.offload
    try:
        if not isinstance(destination, str | os.PathLike):
            while chunk := await response.read():
                await offload(functools.partial(destination.write, chunk))
            return
        partial = Path(destination).parent / f".execd-{secrets.token_hex(8)}"
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                await save(response, file)
            await offload(lambda: partial.replace(destination))
        finally:
            partial.unlink(missing_ok=True)
    finally:
        response.close()
