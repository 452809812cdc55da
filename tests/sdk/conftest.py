"""Starts the real binary for the official SDK to drive."""

import contextlib
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest
from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync

BINARY = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")) / "debug" / "execd"
TOKEN = "sdk-test-token"
ISOLATOR = os.environ.get("TEST_EXECD_ISOLATOR", "bwrap")


@contextlib.contextmanager
def running_daemon(directory, *args, **variables):
    """Yields the host and port of a daemon whose state lies in `directory`."""
    assert BINARY.exists(), f"{BINARY} IS MISSING: run these tests with `make test`"
    command = [BINARY, "--port=0", "--log-format=text", "--upper-root", directory / "state", *args]
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), "EXECD_ACCESS_TOKEN": TOKEN, **variables}
    env["EXECD_ISOLATOR"] = ISOLATOR
    # A short name such as `missing` must not send a test to Docker Hub.
    env["EXECD_ALLOWED_REGISTRIES"] = "127.0.0.1"
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            matches = (re.search(r"listening address=(\S+)", line) for line in daemon.stdout)
            address = next(match for match in matches if match)[1]
            threading.Thread(target=daemon.stdout.read, daemon=True).start()
            yield address
        finally:
            daemon.terminate()
            daemon.wait()


@pytest.fixture
def address(tmp_path):
    with running_daemon(tmp_path, "--allowed-writable", tmp_path) as address:
        yield address


@pytest.fixture
def sandbox(address):
    sandbox = SandboxSync.connect(
        "local", connection_config=ConnectionConfigSync(domain=address, api_key=TOKEN)
    )
    yield sandbox
    sandbox.close()


@pytest.fixture
def workspace(tmp_path):
    path = tmp_path / "workspace"
    path.mkdir()
    return path
