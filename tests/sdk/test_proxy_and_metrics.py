"""The official Python SDK's metrics and endpoints, and its calls as they arrive under Docker."""

import asyncio
import contextlib
import functools
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from conftest import TOKEN
from opensandbox import Sandbox, SandboxSync
from opensandbox.config import ConnectionConfig, ConnectionConfigSync
from test_isolated import request_for


@contextlib.contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


def check_metrics(metrics):
    assert metrics.cpu_count == os.cpu_count()
    assert 0 <= metrics.cpu_used_percentage <= 100
    total_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
    assert 0 < metrics.memory_used_in_mib < metrics.memory_total_in_mib == pytest.approx(total_mib)
    assert metrics.timestamp / 1000 == pytest.approx(time.time(), abs=60)


def test_metrics(sandbox):
    check_metrics(sandbox.get_metrics())


def test_metrics_async(address):
    async def fetch():
        config = ConnectionConfig(domain=address, api_key=TOKEN)
        sandbox = await Sandbox.connect("local", connection_config=config)
        try:
            return await sandbox.get_metrics()
        finally:
            await sandbox.close()

    check_metrics(asyncio.run(fetch()))


def test_an_endpoint_reaches_a_web_server(sandbox, workspace):
    (workspace / "a b.txt").write_text("served")
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=workspace)) as port:
        endpoint = sandbox.get_endpoint(port)
        reply = httpx.get(f"http://{endpoint.endpoint}/a%20b.txt", headers=endpoint.headers, trust_env=False)
    assert (reply.status_code, reply.text) == (200, "served")


def test_every_call_can_arrive_through_the_proxy(address, workspace):
    class ControlPlane(BaseHTTPRequestHandler):
        """Hands out the kind of endpoint that a Docker bridge network has."""

        def do_GET(self):
            endpoint = f"{address}/proxy/{address.split(':')[1]}"
            body = json.dumps({"endpoint": endpoint, "headers": {"X-EXECD-ACCESS-TOKEN": TOKEN}}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

    with serving(ControlPlane) as port:
        config = ConnectionConfigSync(domain=f"127.0.0.1:{port}")
        with contextlib.closing(SandboxSync.connect("docker", connection_config=config)) as sandbox:
            check_metrics(sandbox.get_metrics())
            session = sandbox.isolation.create(request_for(workspace))
            assert session.run("echo through").text.strip() == "through"
            session.delete()
