"""The only code that differs between sync and asyncio: sending, reading, sleeping and file I/O.

All the rest is written once, as coroutines over a `Transport`. With the blocking transport they never
suspend, so `finish` runs them with no event loop.
"""

import socket
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

CHUNK_BYTES = 256 << 10
CONNECT_TIMEOUT_SECONDS = 10
# A create may pull an image for minutes, so a reply has no time limit. The kernel notices a lost host.
SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000),
]

Body = bytes | Iterable[bytes] | None
"""An iterable may block as it reads a file."""


class ConnectFailed(Exception):
    """Nothing was sent."""


class ConnectionLost(Exception):
    """The request may have arrived."""


class Reply(Protocol):
    status: int
    headers: Mapping[str, str]

    async def read(self) -> bytes:
        """The next piece of the body, as soon as it arrives. Empty at the end."""

    def close(self) -> None:
        """Hangs up, unless the body has been read to its end."""


class Transport(Protocol):
    authorities: str | None
    """PEM certificates that are trusted besides the system's."""

    async def send(
        self,
        url: str,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Body,
        timeout: float | None,
    ) -> Reply: ...

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """Calls `work`, which may block."""

    def forget(self, url: str) -> None:
        """Lets go of idle connections to `url`."""


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    coroutine.close()
    raise AssertionError("a coroutine waited for something other than the blocking transport")
