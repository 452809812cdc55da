"""Runs the JavaScript SDK's tests against the real binary."""

import os
import subprocess
from pathlib import Path

from conftest import TOKEN

DIRECTORY = Path(__file__).parent / "js"


def test_the_javascript_sdk(address):
    assert (DIRECTORY / "node_modules").exists(), "THE JAVASCRIPT SDK IS MISSING: run `make test`"
    env = {"PATH": os.environ["PATH"], "DAEMON_ADDRESS": address, "DAEMON_TOKEN": TOKEN}
    files = sorted(DIRECTORY.glob("*.test.js"))
    assert files
    subprocess.run(["node", "--test", *files], env=env, check=True, timeout=120)
