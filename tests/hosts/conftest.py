import pytest
from guest import Guest, make_payload


def pytest_configure(config):
    config.addinivalue_line("markers", "short: the part that `make test` runs")


@pytest.fixture(scope="session")
def payload(tmp_path_factory):
    disk = make_payload(tmp_path_factory.mktemp("payload"))
    yield disk
    disk.unlink()


@pytest.fixture(scope="session")
def guests(payload, tmp_path_factory):
    """Gives the running guest with a kernel. Only one runs at a time."""
    running = []

    def stop():
        while running:
            guest = running.pop()
            guest.cut_power()
            for disk in guest.disks:
                disk.unlink()

    def with_kernel(kernel):
        if not running or running[0].kernel != kernel:
            stop()
            guest = Guest(kernel, payload, tmp_path_factory.mktemp("guest"))
            guest.boot()
            running.append(guest)
        return running[0]

    yield with_kernel
    stop()
