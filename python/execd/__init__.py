"""Isolated shell sessions for AI agents and RL trainers. `execd.aio` has the same API for asyncio.

with execd.local() as daemon, daemon.create(workspace="repo") as session:
    print(session.run("pytest -q").stdout)
"""

from . import _daemon, errors, models, options
from ._blocking_transport import BlockingTransport
from ._local import Setting
from ._sync import Daemon, Files, Forks, Images, Network, Run, Session, Snapshots, Watch
from ._tls import CaFile
from ._transport import finish
from .errors import ExecdError
from .models import RunResult

__all__ = [
    "Daemon",
    "ExecdError",
    "Files",
    "Forks",
    "Images",
    "Network",
    "Run",
    "RunResult",
    "Session",
    "Snapshots",
    "Watch",
    "connect",
    "errors",
    "local",
    "models",
    "options",
]


def connect(url: str | None = None, *, token: str | None = None, ca_file: CaFile | None = None) -> Daemon:
    """Reaches a running daemon. The defaults are `EXECD_URL` or its usual port, and `EXECD_ACCESS_TOKEN`.

    For an `https` URL, `ca_file` or `EXECD_CA_FILE` names authorities to trust besides the system's.
    """
    return Daemon(finish(_daemon.connect(BlockingTransport(), url, token, ca_file)))


def local(**settings: Setting) -> Daemon:
    """Starts a private daemon with these settings. It ends when it is closed, or when this process does."""
    return Daemon(finish(_daemon.local(BlockingTransport(), settings)))
