"""Streams of events, as runs, watches and image transfers send them."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Generic, Self

from ._client import Response
from ._transport import T
from .errors import SessionEndedError
from .models import WatchEvent

_LAST_EVENTS = ("execution_complete", "error")


class Events:
    def __init__(self, response: Response) -> None:
        self._response = response
        self._lines: deque[bytes] = deque()
        self._unfinished = b""

    async def first(self) -> dict[str, Any]:
        """Hangs up if it fails, because the caller has no stream to close yet."""
        try:
            return await self.next()
        except BaseException:
            self.close()
            raise

    async def next(self) -> dict[str, Any]:
        """Must not be called after the last event."""
        while not self._lines:
            chunk = await self._response.read()
            if not chunk:
                raise self._response.client.unreachable("the stream ended before its last event")
            *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
            self._lines.extend(filter(None, lines))
        event: dict[str, Any] = self._response.client.parse(self._lines.popleft())
        if event["type"] in _LAST_EVENTS:
            # Only a connection whose reply was read to its end can be used again.
            await self._response.read_all()
        return event

    def close(self) -> None:
        self._response.close()


class AsyncStream(ABC, Generic[T]):
    """Iterate over it inside `async with`, which hangs up however the block ends."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._is_open = True

    @abstractmethod
    def _item(self, event: dict[str, Any]) -> T | None:
        """What the caller gets for `event`, if anything."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while self._is_open:
            event = await self._events.next()
            self._is_open = event["type"] not in _LAST_EVENTS
            if (item := self._item(event)) is not None:
                return item
        raise StopAsyncIteration

    async def close(self) -> None:
        self._is_open = False
        self._events.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncWatch(AsyncStream[WatchEvent]):
    def _item(self, event: dict[str, Any]) -> WatchEvent | None:
        if event["type"] == "error":
            raise SessionEndedError(event["error"]["evalue"])
        return WatchEvent.model_validate(event) if event["type"] in ("change", "missed") else None
