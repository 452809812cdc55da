"""One real daemon for all the tests that need no other settings."""

import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest

import execd

ROOT = Path(__file__).parents[2]
BINARIES = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "debug"
IMAGES = ROOT / "target/test-images"


def pytest_configure():
    if [name for _, name in socket.if_nameindex() if name != "lo" and _is_up(name)]:
        pytest.exit("THESE TESTS NEED A PRIVATE NETWORK: run them through python/tests/run.sh")
    for needed in (BINARIES / "execd", BINARIES / "execctl", IMAGES / "built"):
        if not needed.exists():
            pytest.exit(f"{needed} IS MISSING: run these tests with `make test`")
    for name in [name for name in os.environ if name.startswith("EXECD_")]:
        del os.environ[name]
    os.environ["PATH"] = f"{BINARIES}:{os.environ['PATH']}"
    os.environ["EXECD_ISOLATOR"] = os.environ.get("TEST_EXECD_ISOLATOR", "native")
    # A short name such as `missing` must not send a test to Docker Hub.
    os.environ["EXECD_ALLOWED_REGISTRIES"] = "127.0.0.1"


def _is_up(interface):
    """Some kernels put unused tunnel devices in every namespace."""
    return bool(subprocess.check_output(["ip", "link", "show", "up", "dev", interface]))


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def is_listening(url):
    host, port = url.removeprefix("http://").split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def git(directory, *arguments, **options):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.run(["git", "-C", directory, *identity, *arguments], check=True, **options)


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    with execd.local(allowed_writable=[tmp_path_factory.getbasetemp()], pool_size=1) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def busybox(daemon):
    return daemon.images.load(IMAGES / "busybox.tar", "busybox")[0].uri


@pytest.fixture(scope="session")
def debian(daemon):
    return daemon.images.load(IMAGES / "debian.tar", "debian")[0].uri


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """The address of a real registry."""
    directory = tmp_path_factory.mktemp("registry")
    storage = {"filesystem": {"rootdirectory": str(directory)}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:0"}}
    (directory / "config.yml").write_text(json.dumps(config))
    command = ["docker-registry", "serve", directory / "config.yml"]
    with (
        open(log := directory / "log", "w") as file,
        subprocess.Popen(command, stdout=file, stderr=file) as server,
    ):
        try:
            yield eventually(lambda: re.search(r"listening on ([\d.:]+)", log.read_text()))[1]
        finally:
            server.terminate()


@pytest.fixture
def as_default_daemon(daemon, monkeypatch):
    monkeypatch.setenv("EXECD_URL", daemon.url)
    monkeypatch.setenv("EXECD_ACCESS_TOKEN", daemon.token)


@pytest.fixture
def workspace(tmp_path):
    path = tmp_path / "workspace"
    path.mkdir()
    return path


@pytest.fixture
def session(daemon, workspace):
    with daemon.create(workspace=workspace) as session:
        yield session


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
