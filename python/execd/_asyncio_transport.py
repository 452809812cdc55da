"""The transport of the asyncio API, on aiohttp. Each event loop has one pool of connections."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Mapping

import aiohttp
from yarl import URL

from ._tls import context_for
from ._transport import CONNECT_TIMEOUT_SECONDS, SOCKET_OPTIONS, Body, ConnectFailed, ConnectionLost, Reply, T

_pools: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncIterator[None]]] = {}


class _AsyncioReply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers

    async def read(self) -> bytes:
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, OSError) as error:
            raise ConnectionLost(error) from error

    def close(self) -> None:
        self._response.close()


class AsyncioTransport:
    authorities: str | None = None

    async def send(
        self,
        url: str,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Body,
        timeout: float | None,
    ) -> Reply:
        pool = await _pool()
        try:
            response = await pool.request(
                method,
                URL(url + target, encoded=True),
                headers=headers,
                data=body if body is None or isinstance(body, bytes) else _read_in_thread(body),
                allow_redirects=False,
                ssl=context_for(self.authorities) if self.authorities else True,
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=timeout),
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise ConnectFailed(error) from error
        except (aiohttp.ClientError, OSError) as error:
            raise ConnectionLost(error) from error
        return _AsyncioReply(response)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    def forget(self, url: str) -> None:
        """aiohttp closes idle connections by itself."""


async def _read_in_thread(body: Iterable[bytes]) -> AsyncIterator[bytes]:
    chunks = iter(body)
    while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
        yield chunk


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, _, _ = address
    new = socket.socket(family, kind, protocol)
    for option in SOCKET_OPTIONS:
        new.setsockopt(*option)
    return new


async def _pool() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        # Each run holds a connection, so a limit here would make runs wait for each other.
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_new_socket)
        pool = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        closer = _close_with_loop(loop, pool)
        _pools[loop] = pool, closer
        await anext(closer)
    return _pools[loop][0]


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, pool: aiohttp.ClientSession
) -> AsyncIterator[None]:
    """A loop that shuts down closes its unfinished generators, which is the only hook that it offers."""
    try:
        yield
    finally:
        del _pools[loop]
        await pool.close()
