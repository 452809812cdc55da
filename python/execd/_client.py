"""Requests to one daemon: the token, retries, and turning failures into errors."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from . import _routes
from ._routes import Route
from ._schema import accepted_names, field_names
from ._transport import Body, ConnectFailed, ConnectionLost, Reply, Transport
from .errors import (
    ApiError,
    IgnoredFieldsWarning,
    NotFoundError,
    ProtocolError,
    UnauthorizedError,
    UnreachableError,
    UnsupportedError,
)

TOKEN_HEADER = "X-EXECD-ACCESS-TOKEN"
_RETRY_DELAYS_SECONDS = (0.05, 0.2, 0.8)

Query = Mapping[str, object]


class Response:
    """A successful reply whose body is still to be read."""

    def __init__(self, client: "Client", reply: Reply) -> None:
        self.client = client
        self.headers = reply.headers
        self._reply = reply

    async def read(self) -> bytes:
        try:
            return await self._reply.read()
        except ConnectionLost as error:
            raise self.client.unreachable(f"the reply was broken off: {error}") from error

    async def read_all(self) -> bytes:
        chunks = []
        try:
            while chunk := await self.read():
                chunks.append(chunk)
        finally:
            self.close()
        return b"".join(chunks)

    def close(self) -> None:
        self._reply.close()


class Client:
    """It holds no connection of its own, so it can be pickled and used in any process."""

    def __init__(self, transport: Transport, url: str, token: str | None) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"the daemon's URL must be like http://host:44772, not {url!r}")
        token = token.strip() if token else None
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("the token must be printable ASCII")
        self.transport = transport
        self.url = url
        self.token = token
        self.headers = {TOKEN_HEADER: token} if token else {}
        self._accepted: dict[tuple[str, str], frozenset[str]] | None = None

    def unreachable(self, cause: str) -> UnreachableError:
        return UnreachableError(f"cannot reach execd at {self.url}: {cause}")

    async def read_api(self) -> None:
        """From now on, a request is sent only if the daemon knows all of it."""
        try:
            self._accepted = accepted_names(await self.call(_routes.OPENAPI))
        except (UnsupportedError, ProtocolError) as error:
            raise UnsupportedError(
                f"the daemon at {self.url} is too old to describe its API: upgrade it"
            ) from error

    async def call(
        self,
        route: Route,
        *ids: str,
        query: Query | None = None,
        body: object = None,
        timeout: float | None = None,
    ) -> Any:
        """Returns the reply's JSON, or `None` if it is empty."""
        response = await self.open(route, *ids, query=query, body=body, timeout=timeout)
        return self.parse(await response.read_all())

    async def open(
        self,
        route: Route,
        *ids: str,
        query: Query | None = None,
        body: object = None,
        timeout: float | None = None,
    ) -> Response:
        self._require(route, query, body)
        content = None if body is None else json.dumps(body).encode()
        target = _target(route, ids, query)
        # Any other request may have taken effect, and its caller knows best what to do then.
        for delay in _RETRY_DELAYS_SECONDS if route.method == "GET" else ():
            try:
                return await self._send(route, target, content, "application/json", timeout)
            except UnreachableError as error:
                if timeout is not None or not isinstance(error.__cause__, ConnectionLost):
                    raise
            except ApiError as error:
                if error.status != 429:
                    raise
            await self.transport.sleep(delay)
        return await self._send(route, target, content, "application/json", timeout)

    async def upload(
        self, route: Route, *ids: str, chunks: Iterable[bytes], content_type: str, query: Query | None = None
    ) -> Any:
        self._require(route, query, None)
        failures: list[Exception] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from filter(None, chunks)
            except Exception as error:
                failures.append(error)
                raise

        try:
            response = await self._send(route, _target(route, ids, query), watched(), content_type, None)
        except (UnreachableError, ApiError):
            # The HTTP libraries report a file that cannot be read as a lost connection.
            if failures:
                raise failures[0] from None
            raise
        return self.parse(await response.read_all())

    def parse(self, text: bytes) -> Any:
        try:
            return json.loads(text) if text else None
        except ValueError:
            raise ProtocolError(f"{self.url} does not answer as execd does: {text[:200]!r}") from None

    def _require(self, route: Route, query: Query | None, body: object) -> None:
        """An older daemon ignores what it does not know, so that `git=True` would commit everything."""
        if self._accepted is None:
            return
        accepted = self._accepted.get((route.method, route.path))
        if accepted is None:
            raise self._lacks_route(route)
        if route.is_keyed_by_path and isinstance(body, dict):
            body = list(body.values())
        if missing := sorted({*field_names(query), *field_names(body)} - accepted):
            raise UnsupportedError(
                f"the daemon at {self.url} is too old to know {', '.join(missing)}: upgrade it"
            )

    async def _send(
        self, route: Route, target: str, body: Body, content_type: str, timeout: float | None
    ) -> Response:
        headers = self.headers if body is None else {**self.headers, "Content-Type": content_type}
        try:
            reply = await self.transport.send(self.url, route.method, target, headers, body, timeout)
        except ConnectFailed as error:
            raise self.unreachable(str(error)) from error
        except ConnectionLost as error:
            raise self.unreachable(f"no reply came: {error}") from error
        response = Response(self, reply)
        if reply.status >= 300:
            raise self._refusal(route, reply.status, await response.read_all())
        if ignored := reply.headers.get("Execd-Ignored-Fields"):
            warnings.warn(f"the daemon ignored {ignored}", IgnoredFieldsWarning, stacklevel=2)
        return response

    def _lacks_route(self, route: Route) -> UnsupportedError:
        return UnsupportedError(f"the daemon at {self.url} is too old to have {route.method} {route.path}")

    def _refusal(self, route: Route, status: int, text: bytes) -> Exception:
        if status == 401:
            fault = "refused the token" if self.token else "needs a token"
            message = f"the daemon at {self.url} {fault}: pass its own as `token`, or in EXECD_ACCESS_TOKEN"
            return UnauthorizedError(message, status)
        try:
            body = json.loads(text)
            error = ApiError.of(body["code"], body["message"], status, body.get("conflicts", ()))
        except (ValueError, KeyError, TypeError):
            return ProtocolError(f"{self.url} does not answer as execd does: status {status}, {text[:200]!r}")
        return self._lacks_route(route) if isinstance(error, NotFoundError) else error


def _target(route: Route, ids: tuple[str, ...], query: Query | None) -> str:
    if any(segment in ("", ".", "..") for segment in ids):
        raise ValueError(f"{ids[-1]!r} is not an id")
    path = route.path.format(*(quote(segment, safe="") for segment in ids))
    if not query:
        return path
    assert query.keys() <= set(route.parameters), f"{route} lacks one of {list(query)}"
    pairs = [
        (name, _query_text(item))
        for name, value in query.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if item is not None
    ]
    return f"{path}?{urlencode(pairs, quote_via=quote)}" if pairs else path


def _query_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
