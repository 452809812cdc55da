"""The transport of the sync API, on urllib3. All threads share one pool of connections to each daemon."""

import os
import time
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, SSLError

from ._transport import (
    CHUNK_BYTES,
    CONNECT_TIMEOUT_SECONDS,
    SOCKET_OPTIONS,
    Body,
    ConnectFailed,
    ConnectionLost,
    Reply,
    T,
)

_MAX_IDLE_CONNECTIONS = 1024
# With the path that precedes every route, for a daemon behind a reverse proxy.
_pools: dict[str, tuple[urllib3.HTTPConnectionPool, str]] = {}
# A child that used its parent's connections would read the parent's replies.
os.register_at_fork(after_in_child=_pools.clear)


class _BlockingReply:
    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self._response = response
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers

    async def read(self) -> bytes:
        try:
            return self._response.read1(CHUNK_BYTES)
        except HTTPError as error:
            raise ConnectionLost(error.args[-1]) from error

    def close(self) -> None:
        self._response.close()
        self._response.release_conn()


class BlockingTransport:
    async def send(
        self,
        url: str,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Body,
        timeout: float | None,
    ) -> Reply:
        pool, prefix = _pools.get(url) or _pools.setdefault(url, _new_pool(url))
        try:
            response = pool.urlopen(
                method,
                prefix + target,
                body,
                headers,
                retries=False,
                redirect=False,
                timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=timeout),
                preload_content=False,
                decode_content=False,
            )
        except (ConnectTimeoutError, SSLError) as error:
            raise ConnectFailed(error.__cause__ or error) from error
        except HTTPError as error:
            raise ConnectionLost(error.args[-1]) from error
        return _BlockingReply(response)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def forget(self, url: str) -> None:
        _pools.pop(url, None)


def _new_pool(url: str) -> tuple[urllib3.HTTPConnectionPool, str]:
    pool = urllib3.connection_from_url(url, maxsize=_MAX_IDLE_CONNECTIONS, socket_options=SOCKET_OPTIONS)
    return pool, urlsplit(url).path
