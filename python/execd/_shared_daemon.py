"""The daemon that an adapter uses when it is given none."""

import atexit
import functools
import os
import threading

from ._daemon import AsyncDaemon, connect
from ._local import DaemonProcess
from ._transport import Transport

_lock = threading.Lock()


@functools.cache
def _start() -> DaemonProcess:
    process = DaemonProcess({})
    atexit.register(process.stop)
    return process


def _process() -> DaemonProcess:
    with _lock:
        return _start()


async def shared_daemon(transport: Transport) -> AsyncDaemon:
    """The one at `EXECD_URL`, or else a private one that lasts as long as this process."""
    if os.getenv("EXECD_URL"):
        return await connect(transport, None, None)
    process = await transport.offload(_process)
    return await connect(transport, process.url, process.token)
