"""A fleet: one daemon on each node of a Ray cluster. It needs the `ray` extra on every node.

with execd.ray.start() as fleet, fleet.create(image="python:3.12") as session:
    ray.get(some_task.remote(session))
"""

from typing import Self

from .._asyncio_transport import AsyncioTransport
from .._blocking_transport import BlockingTransport
from .._daemon import AsyncDaemon
from .._local import Setting
from .._sync import Daemon, Session, Wrapper, blocking, blocking_as
from .._transport import finish
from ._fleet import AsyncFleet

__all__ = ["AsyncFleet", "Fleet", "start", "start_async"]


def _blocking_daemons(daemons: dict[str, AsyncDaemon]) -> dict[str, Daemon]:
    return {node_id: Daemon(daemon) for node_id, daemon in daemons.items()}


class Fleet(Wrapper[AsyncFleet]):
    __doc__ = AsyncFleet.__doc__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    create = blocking_as(Session, AsyncFleet.create)
    daemons = blocking_as(_blocking_daemons, AsyncFleet.daemons)
    load = blocking(AsyncFleet.load)
    push = blocking(AsyncFleet.push)
    delete_snapshot = blocking(AsyncFleet.delete_snapshot)
    close = blocking(AsyncFleet.close)


def start(**settings: Setting) -> Fleet:
    """Starts a daemon with these settings on each node that has processors, now or later.

    They end when the fleet is closed, or when this process does.
    """
    return Fleet(finish(AsyncFleet.start(BlockingTransport(), settings)))


async def start_async(**settings: Setting) -> AsyncFleet:
    """Like `start`, for asyncio."""
    return await AsyncFleet.start(AsyncioTransport(), settings)
