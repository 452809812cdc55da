"""The API for asyncio. It is that of `execd`, with `await` before each call that reaches the daemon.

async with await execd.aio.local() as daemon, await daemon.create(workspace="repo") as session:
    print((await session.run("pytest -q")).stdout)
"""

from . import _daemon
from ._asyncio_transport import AsyncioTransport
from ._daemon import AsyncDaemon
from ._files import AsyncFiles
from ._images import AsyncImages, AsyncSnapshots
from ._local import Setting
from ._network import AsyncNetwork
from ._runs import AsyncRun
from ._session import AsyncForks, AsyncSession
from ._streams import AsyncWatch
from ._tls import CaFile

__all__ = [
    "AsyncDaemon",
    "AsyncFiles",
    "AsyncForks",
    "AsyncImages",
    "AsyncNetwork",
    "AsyncRun",
    "AsyncSession",
    "AsyncSnapshots",
    "AsyncWatch",
    "connect",
    "local",
]


async def connect(
    url: str | None = None, *, token: str | None = None, ca_file: CaFile | None = None
) -> AsyncDaemon:
    """Like `execd.connect`."""
    return await _daemon.connect(AsyncioTransport(), url, token, ca_file)


async def local(**settings: Setting) -> AsyncDaemon:
    """Like `execd.local`."""
    return await _daemon.local(AsyncioTransport(), settings)
