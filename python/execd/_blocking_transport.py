"""The transport of the sync API, on urllib3. All threads share one pool of connections to each daemon."""

import os
import ssl
import time
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, SSLError

from ._tls import context_for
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
# The daemon closes a connection after two idle minutes, and a run that was sent on it just then would be
# lost. urllib3 has no idle limit, so a pool is replaced before any of its connections can be that old.
_POOL_LIFETIME_SECONDS = 60


class _Pool:
    def __init__(self, url: str, authorities: str | None) -> None:
        tls = {"ssl_context": context_for(authorities)} if authorities else {}
        self.connections = urllib3.connection_from_url(
            url, maxsize=_MAX_IDLE_CONNECTIONS, socket_options=SOCKET_OPTIONS, **tls
        )
        self.prefix = urlsplit(url).path
        """The path that precedes every route, for a daemon behind a reverse proxy."""
        self.expires_at = time.monotonic() + _POOL_LIFETIME_SECONDS


_pools: dict[tuple[str, str | None], _Pool] = {}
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
        pool = _pools.get((url, self.authorities))
        if pool is None or time.monotonic() >= pool.expires_at:
            # The old one closes its connections once its last reply has been dropped.
            pool = _pools[url, self.authorities] = _Pool(url, self.authorities)
        try:
            response = pool.connections.urlopen(
                method,
                pool.prefix + target,
                body,
                headers,
                retries=False,
                redirect=False,
                timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=timeout),
                preload_content=False,
                decode_content=False,
            )
        except (ConnectTimeoutError, SSLError) as error:
            if isinstance(error.args[0], ssl.SSLEOFError):
                raise ConnectionLost(error.args[0]) from error
            raise ConnectFailed(error.__cause__ or error) from error
        except HTTPError as error:
            raise ConnectionLost(error.args[-1]) from error
        return _BlockingReply(response)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    def forget(self, url: str) -> None:
        _pools.pop((url, self.authorities), None)
