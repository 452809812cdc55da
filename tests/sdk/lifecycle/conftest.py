"""One daemon for all of these tests, in a network namespace that has no route out."""

import contextlib
import ctypes
import os
import subprocess
from datetime import timedelta
from pathlib import Path

import httpx
import pytest
from code_support import PATIENCE
from conftest import TOKEN, running_daemon
from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfig, ConnectionConfigSync

IMAGES = Path(__file__).parents[3] / "target" / "test-images"
CLONE_NEWNET = 0x40000000
NO_TELEMETRY = {"OPENSANDBOX_DISABLE_METRICS": "1", "HARBOR_TELEMETRY": "off"}


@contextlib.contextmanager
def network_namespace():
    """Yields the pid of a process that holds a new one."""
    command = ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "THESE TESTS NEED ROOT: run them with `make test`"
        yield holder.pid


@contextlib.contextmanager
def inside(pid):
    """Moves this thread, and so the threads and processes that it starts, to the network of `pid`."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outer, open(f"/proc/{pid}/ns/net") as inner:
        assert libc.setns(inner.fileno(), CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNET) == 0


class Server:
    def __init__(self, address, http, directory):
        self.address, self.http, self.directory = address, http, directory
        self.loaded = set()

    def image(self, name):
        """Loads one of the tests' images, once, and returns its reference."""
        if name not in self.loaded:
            archive = IMAGES / f"{name}-docker.tar"
            assert archive.exists(), f"{archive} IS MISSING: run these tests with `make test`"
            with archive.open("rb") as body:
                reply = self.http.post("/v1/images/load", content=body)
            assert reply.is_success, reply.text
            self.loaded.add(name)
        return name

    def options(self):
        return {"domain": self.address, "api_key": TOKEN, "request_timeout": timedelta(seconds=PATIENCE)}

    def config(self, **options):
        return ConnectionConfigSync(**self.options() | options)

    def async_config(self):
        return ConnectionConfig(**self.options())

    def create(self, image="busybox", **options):
        options.setdefault("connection_config", self.config())
        return SandboxSync.create(image and self.image(image), **options)

    def sandboxes(self):
        return self.http.get("/v1/sandboxes?pageSize=200").raise_for_status().json()["items"]

    def environment(self, home, **variables):
        """For a client that is a program of its own."""
        return {"PATH": os.environ["PATH"], "HOME": str(home), **NO_TELEMETRY, **variables}


@pytest.fixture(scope="package")
def namespace():
    with network_namespace() as pid:
        yield pid


@pytest.fixture(scope="package")
def shared_server(namespace, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lifecycle")
    volumes = directory / "volumes"
    volumes.mkdir()
    with contextlib.ExitStack() as stack:
        with inside(namespace):
            address = stack.enter_context(running_daemon(directory, "--allowed-writable", volumes))
        options = {"headers": {"OPEN-SANDBOX-API-KEY": TOKEN}, "timeout": PATIENCE, "trust_env": False}
        yield Server(
            address, stack.enter_context(httpx.Client(base_url=f"http://{address}", **options)), volumes
        )


@pytest.fixture
def server(namespace, shared_server, monkeypatch):
    """The test runs in the daemon's network namespace. The sandboxes that it leaves are deleted."""
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with inside(namespace):
        yield shared_server
        for sandbox in shared_server.sandboxes():
            shared_server.http.delete(f"/v1/sandboxes/{sandbox['id']}")


def output(execution):
    assert execution.error is None and execution.exit_code == 0, execution
    return "".join(message.text for message in execution.logs.stdout)
