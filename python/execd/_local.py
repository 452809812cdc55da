"""Starts a daemon that belongs to this process, and ends with it."""

import collections
import contextlib
import importlib.metadata
import logging
import os
import re
import secrets
import shutil
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from .errors import DaemonStartError
from .options import StrPath

Setting = StrPath | int | float | bool | Sequence[StrPath] | None
"""One that is `None` counts as omitted."""

_logger = logging.getLogger("execd.daemon")
# These would configure the daemon as another one is, or have it report to someone.
_FOREIGN_VARIABLES = ("EXECD_", "OPENSANDBOX_", "OTEL_", "JUPYTER_")
# These say how isolation works on this host and how it reaches registries, so they pass.
_HOST_VARIABLES = (
    "EXECD_BWRAP_PATH",
    "EXECD_ISOLATOR",
    "EXECD_SHELL",
    "EXECD_ALLOWED_IMAGES",
    "EXECD_ALLOWED_REGISTRIES",
    "EXECD_INSECURE_REGISTRIES",
    "EXECD_REGISTRY_",
)
# The address is read from the log.
_FIXED_SETTINGS = {"log_file", "log_format", "log_level"}


def find_program(name: str) -> str:
    """The one that was installed with this package, or else the one on PATH."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("execd") or ():
            if file.parts[-2:] == ("bin", name) and os.access(path := str(file.locate()), os.X_OK):
                return os.path.abspath(path)
    if found := shutil.which(name):
        return os.path.abspath(found)
    raise DaemonStartError(f"`{name}` was not installed with this package, and is not on PATH")


def _new_directory() -> Path:
    """Layers cannot lie on an overlay, which a container's root is."""
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    overlays = {mount.split()[2] for mount in mounts if " - overlay " in mount}
    for place in filter(None, [os.getenv("TMPDIR"), "/var/tmp", "/tmp", os.getenv("HOME"), "/dev/shm"]):
        if os.path.isdir(place) and os.access(place, os.W_OK):
            device = os.stat(place).st_dev
            if f"{os.major(device)}:{os.minor(device)}" not in overlays:
                return Path(place).resolve() / f"execd-{secrets.token_hex(6)}"
    raise DaemonStartError(
        "there is nowhere to hold the state: set TMPDIR to a directory that is on no overlay"
    )


def _flag(name: str, value: Setting) -> str:
    if isinstance(value, Sequence) and not isinstance(value, str):
        value = ",".join(os.fspath(item) for item in value)
    elif name in ("upper_root", "config") and isinstance(value, str | os.PathLike):
        value = os.path.abspath(value)
    return f"--{name.replace('_', '-')}={value}"


class DaemonProcess:
    """Making one blocks until the daemon listens."""

    def __init__(self, settings: Mapping[str, Setting]) -> None:
        settings = {name: value for name, value in settings.items() if value is not None}
        if fixed := _FIXED_SETTINGS & settings.keys():
            raise ValueError(f"{fixed.pop()} cannot be set: the log goes to the Python logger {_logger.name}")
        directory = _new_directory()
        settings = {
            "host": "127.0.0.1",
            "port": 0,
            "upper_root": directory / "state",
            "graceful_shutdown_timeout": 0,
            "log_format": "text",
            "log_level": "info",
            # The hooks in the home directory are those of the container's own daemon.
            "lifecycle_config": os.devnull,
            **settings,
        }
        self.token = str(settings.pop("access_token", None) or secrets.token_urlsafe())
        environment = {
            name: value
            for name, value in os.environ.items()
            # Inside a session, only the usual temporary directories take writes.
            if name != "TMPDIR"
            and (name.startswith(_HOST_VARIABLES) or not name.startswith(_FOREIGN_VARIABLES))
        }
        # execctl's watchdog stops the daemon and removes the directory when its input closes, even after
        # SIGKILL. The shell stands between because Ray kills a worker's children.
        watchdog = [
            "/bin/sh",
            "-c",
            '"$@"; exit',
            "-",
            find_program("execctl"),
            "__keep-daemon",
            str(directory),
        ]
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [*watchdog, find_program("execd"), *(_flag(name, value) for name, value in settings.items())],
            env={**environment, "EXECD_ACCESS_TOKEN": self.token},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        log = self._process.stdout
        assert log
        try:
            self.url = f"http://{_await_address(log)}"
        except BaseException:
            log.close()
            self.stop()
            raise
        threading.Thread(target=_forward, args=[log], name="execd log", daemon=True).start()

    def wait(self) -> None:
        self._process.wait()

    def stop(self) -> None:
        """Returns when the sessions have ended and their files are gone."""
        pipe = self._process.stdin
        assert pipe
        if os.getpid() != self._owner or pipe.closed:
            return
        # Closing would not be enough while a forked child holds the pipe too.
        with contextlib.suppress(BrokenPipeError), pipe:
            pipe.write(b"\n")
        self.wait()


def _await_address(log: IO[bytes]) -> str:
    lines: collections.deque[str] = collections.deque(maxlen=20)
    for line in log:
        lines.append(line.decode(errors="replace"))
        _logger.debug("%s", lines[-1].rstrip())
        if listening := re.search(r"listening address=(\S+)", lines[-1]):
            return listening[1]
    cause = "".join(lines).partition("\nUsage:")[0].strip()
    raise DaemonStartError(f"the daemon did not start: {cause or 'it said nothing'}")


def _forward(log: IO[bytes]) -> None:
    with log:
        for line in log:
            _logger.debug("%s", line.decode(errors="replace").rstrip())
