"""The clients that are programs of their own: the JavaScript SDK, opensandbox-cli and opensandbox-mcp."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from code_support import PATIENCE
from conftest import TOKEN

BIN = Path(sys.executable).parent
JS = Path(__file__).parents[1] / "js"


@pytest.fixture
def env(server, tmp_path):
    server.image("busybox")
    return server.environment(tmp_path, OPEN_SANDBOX_DOMAIN=server.address, OPEN_SANDBOX_API_KEY=TOKEN)


def test_the_javascript_sdk(env):
    assert (JS / "node_modules").exists(), "THE JAVASCRIPT SDK IS MISSING: run `make test`"
    subprocess.run(["node", "--test", JS / "lifecycle.js"], env=env, check=True, timeout=PATIENCE)


def test_the_command_line_client(server, env, tmp_path):
    def osb(*words):
        return subprocess.check_output([BIN / "osb", *words], env=env, text=True, timeout=PATIENCE)

    def parsed(*words):
        return json.loads(osb(*words, "-o", "json"))

    sandbox = parsed("sandbox", "create", "--image=busybox", "--env=A=b", "--metadata=by=cli")["id"]
    (tmp_path / "local").write_text("uploaded\n")
    osb("file", "upload", sandbox, tmp_path / "local", "/tmp/remote")
    assert osb("command", "run", sandbox, "--", "sh", "-c", "cat /tmp/remote; echo $A") == "uploaded\nb\n"
    assert [each["id"] for each in parsed("sandbox", "list", "--metadata=by=cli")["items"]] == [sandbox]
    osb("sandbox", "kill", sandbox)
    assert server.sandboxes() == []


def test_the_mcp_server(server, env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["timeout", str(PATIENCE), BIN / "opensandbox-mcp"], env=env, **pipes) as mcp:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=mcp.stdin, flush=True)

        def request(method, **params):
            send(id=1, method=method, params=params)
            return next(reply for reply in map(json.loads, mcp.stdout) if "id" in reply)["result"]

        def call(name, **arguments):
            result = request("tools/call", name=name, arguments=arguments)
            assert not result.get("isError"), result
            return result["structuredContent"]

        client = {"name": "test", "version": "1"}
        request("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        send(method="notifications/initialized")
        sandbox = {"sandbox_id": call("sandbox_create", image="busybox")["sandbox_id"]}
        assert call("sandbox_healthcheck", **sandbox)["healthy"]
        call("file_write", **sandbox, path="/tmp/a", content="written\n")
        execution = call("command_run", **sandbox, command="tr a-z A-Z </tmp/a | tee /tmp/b")
        assert [line["text"] for line in execution["logs"]["stdout"]] == ["WRITTEN\n"]
        assert call("file_read", **sandbox, path="/tmp/b")["content"] == "WRITTEN\n"
        assert [info["id"] for info in call("sandbox_list")["sandbox_infos"]] == [sandbox["sandbox_id"]]
        call("sandbox_kill", **sandbox)
    assert server.sandboxes() == []
