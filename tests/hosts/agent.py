"""Runs in the guest, and does what the tests ask over a serial port: one line of JSON each way."""

import http.client
import json
import os
import subprocess
import tempfile
import time
from typing import Any

# Below that of the tests, so that they can still ask for the daemon's log.
REPLY_TIMEOUT = 240
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}


def shell(script: str) -> dict[str, Any]:
    # A pipe would stay open for as long as the script's background jobs run.
    with tempfile.TemporaryFile() as output:
        command = ["bash", "-ec", script]
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=ENVIRONMENT
        )
        output.seek(0)
        return {"status": ended.returncode, "text": output.read().decode(errors="replace")}


def request(
    address: str, method: str, path: str, body: str | None, headers: dict[str, str]
) -> dict[str, Any]:
    connection = http.client.HTTPConnection(address, timeout=REPLY_TIMEOUT)
    try:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return {"status": reply.status, "text": reply.read().decode(errors="replace")}
    except (OSError, http.client.HTTPException) as error:
        return {"status": 0, "text": repr(error)}
    finally:
        connection.close()


def find_port() -> str:
    """The driver adds the port some time after it has loaded, and there is no udev to wait for."""
    while not (ports := [name for name in os.listdir("/dev") if name.startswith("vport")]):
        time.sleep(0.05)
    return f"/dev/{ports[0]}"


def main() -> None:
    port = os.open(find_port(), os.O_RDWR)
    with open(port, closefd=False) as lines, open(port, "w", closefd=False) as replies:
        print(json.dumps({"status": 0, "text": "ready"}), file=replies, flush=True)
        for line in lines:
            call = json.loads(line)
            reply = shell(**call) if "script" in call else request(**call)
            print(json.dumps(reply), file=replies, flush=True)


main()
