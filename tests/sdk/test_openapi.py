"""The OpenAPI description is valid, and real replies fit it."""

import json

import httpx
import pytest
from conftest import TOKEN
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

SESSION = "/v1/isolated/session/{session_id}"


class Api:
    """Makes requests by their path templates, and checks both directions against the description."""

    def __init__(self, client):
        self.client = client
        self.document = client.get("/openapi.json").json()
        self.ids = {}

    def check(self, value, schema):
        # A field that the description leaves out is a fault too.
        closed = {"allOf": [schema], "unevaluatedProperties": False} if self.has_fields(schema) else schema
        Draft202012Validator({**closed, "components": self.document["components"]}).validate(value)

    def has_fields(self, schema):
        return "properties" in self.resolve(schema)

    def resolve(self, part):
        if "$ref" not in part:
            return part
        kind, name = part["$ref"].split("/")[-2:]
        return self.document["components"][kind][name]

    def __call__(self, method, template, status=200, body=None, **options):
        operation = self.document["paths"][template][method.lower()]
        if body is not None and status < 400:
            self.check(body, operation["requestBody"]["content"]["application/json"]["schema"])
        with self.client.stream(method, template.format(**self.ids), json=body, **options) as reply:
            assert reply.status_code == status, reply.read()
            described = self.resolve(operation["responses"][str(status)])
            for name, header in described.get("headers", {}).items():
                assert name in reply.headers or not header.get("required")
            if "content" not in described:
                assert reply.read() == b""
                return None
            media = described["content"][reply.headers["content-type"].split(";")[0]]
            if reply.headers["content-type"] == "text/event-stream":
                schema = media["schema"]["properties"]["data"]["contentSchema"]
                return self.events(reply, schema, only_first=template.endswith("watch"))
            reply.read()
            if reply.headers["content-type"] != "application/json":
                return reply.content
            self.check(reply.json(), media["schema"])
            return reply.json()

    def events(self, reply, schema, only_first):
        events = []
        for line in filter(None, reply.iter_lines()):
            events.append(json.loads(line))
            self.check(events[-1], schema)
            if only_first:
                break
        return events


@pytest.fixture
def api(address):
    headers = {"X-EXECD-ACCESS-TOKEN": TOKEN}
    with httpx.Client(base_url=f"http://{address}", headers=headers, timeout=60, trust_env=False) as client:
        yield Api(client)


@pytest.fixture
def session(api, workspace):
    body = {"workspace": {"path": str(workspace), "persist": {"retain_seconds": 60}}, "hide": ["/srv"]}
    api.ids["session_id"] = api("POST", "/v1/isolated/session", 201, body)["session_id"]


def test_the_description_is_valid(api):
    OpenAPIV31SpecValidator(api.document).validate()
    for schema in api.document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)

    # A null would be a field that the daemon looked up and never filled in.
    def refuse_nulls(fields):
        assert None not in fields.values(), fields
        return fields

    json.loads(json.dumps(api.document), object_hook=refuse_nulls)


def test_the_daemon(api):
    api.ids.update(sandbox_id="local", port=44772)
    for path in ["/ping", "/metrics", "/metrics/prometheus", "/metrics/watch", "/v1/isolated/capabilities"]:
        api("GET", path)
    api("GET", "/v1/sandboxes/{sandbox_id}/endpoints/{port}")
    api("GET", "/ready")
    api("POST", "/internal/init", body={"sandboxId": "a", "generation": 1, "entrypointPolicy": "restart"})
    api("POST", "/internal/init", 400, {"sandboxId": "a", "generation": 0})
    assert api("GET", "/ready")["sandboxId"] == "a"
    api("GET", "/ping", 401, headers={"X-EXECD-ACCESS-TOKEN": "wrong"})


def test_sessions_and_runs(api, session, workspace):
    api("POST", f"{SESSION}/run", body={"code": "echo out; echo err >&2", "separate_stderr": True})
    api("POST", f"{SESSION}/run", body={"code": "echo out; exit 3", "encoding": "base64"})
    api("POST", f"{SESSION}/run", 400, {"code": ""})
    started = api("POST", f"{SESSION}/run", 202, {"code": "sleep 600", "background": True})
    api.ids["run_id"] = started["run_id"]
    api("GET", SESSION + "/runs/{run_id}/logs")
    api("DELETE", SESSION + "/runs/{run_id}")
    assert api("GET", SESSION + "/runs/{run_id}")["reason"] == "interrupted"
    nested = {"isolation": {"workspace": {"path": str(workspace)}}}
    api("POST", "/v1/isolated/session", 201, nested)
    api("POST", "/v1/isolated/run", body={"code": "echo once", "session": nested})
    api("DELETE", SESSION)
    api("GET", SESSION)
    api("POST", f"{SESSION}/run", 409, {"code": "true"})
    assert len(api("GET", "/v1/isolated/sessions", params={"all": True})["sessions"]) == 2


def test_layers(api, session, workspace):
    api("GET", f"{SESSION}/watch")
    api("POST", f"{SESSION}/run", body={"code": "echo a >a; chmod u+s a; mkdir d; ln -s a l; mkfifo p"})
    assert len(api("GET", f"{SESSION}/changes")["changes"]) == 4
    for form in ["tar", "patch"]:
        api("GET", f"{SESSION}/diff", params={"format": form})
    api.ids["checkpoint_id"] = checkpoint = api("POST", f"{SESSION}/checkpoints", 201)["checkpoint_id"]
    api("GET", f"{SESSION}/checkpoints")
    api("POST", f"{SESSION}/fork", 201, {"checkpoint_id": checkpoint, "count": 2})
    api("POST", f"{SESSION}/rollback", body={"checkpoint_id": checkpoint})
    api("DELETE", SESSION + "/checkpoints/{checkpoint_id}")
    api("POST", f"{SESSION}/rollback", 404, {"checkpoint_id": checkpoint})
    (workspace / "a").write_text("theirs")
    assert api("POST", f"{SESSION}/commit", 409, {"strategy": "fail-on-conflict"})["conflicts"] == ["a"]
    assert api("POST", f"{SESSION}/commit", body={"paths": ["a"]})["dropped"]
    api("POST", f"{SESSION}/reset")


@pytest.mark.parametrize("prefix", ["", "/v1/filesystem/{uid}/{gid}", SESSION])
def test_files(api, session, workspace, prefix):
    api.ids.update(uid=0, gid=0)
    directory, old, new = (str(workspace / name) for name in ["d", "d/old", "d/new"])
    api("POST", f"{prefix}/directories", body={directory: {"mode": 755}})
    api("POST", f"{prefix}/files/upload", files={"metadata": json.dumps({"path": old}), "file": "text"})
    api("POST", f"{prefix}/files/mv", body=[{"src": old, "dest": new}])
    api("POST", f"{prefix}/files/permissions", body={new: {"mode": 600}})
    api("POST", f"{prefix}/files/replace", body={new: {"old": "x", "new": "s"}}, params={"verbose": False})
    for route in ["files/info", "files/search", "directories/list"]:
        assert api("GET", f"{prefix}/{route}", params={"path": directory})
    download = f"{prefix}/files/download"
    assert api("GET", download, params={"path": new}) == b"test"
    api("GET", download, params={"path": new, "limit": 1})
    api("GET", download, 206, params={"path": new}, headers={"Range": "bytes=1-"})
    api("GET", download, 416, params={"path": new}, headers={"Range": "bytes=9-"})
    api("GET", download, 404, params={"path": old})
    api("DELETE", f"{prefix}/files", params={"path": new})
    api("DELETE", f"{prefix}/directories", params={"path": directory})


def test_commands_shells_and_terminals(api):
    api.ids["command_id"] = api("POST", "/command", body={"command": "echo hi; exit 3"})[0]["text"]
    api("GET", "/command/{command_id}/events")
    api("GET", "/command/{command_id}/events", 204, params={"after": "end"})
    api.ids["command_id"] = api("POST", "/command", body={"argv": ["sleep", "600"], "background": True})[0][
        "text"
    ]
    api("GET", "/command/{command_id}/logs")
    api("DELETE", "/command", params={"id": api.ids["command_id"]})
    api("GET", "/command/status/{command_id}")
    assert len(api("GET", "/command")["commands"]) == 2
    api.ids["shell_id"] = api("POST", "/session", body={})["session_id"]
    api("POST", "/session/{shell_id}/run", body={"command": "echo hi"})
    api("DELETE", "/session/{shell_id}")
    api("POST", "/code", body={"code": "echo hi"})
    api("GET", "/code/contexts")
    api.ids["terminal_id"] = api("POST", "/pty", 201, {"command": "true"})["session_id"]
    api("GET", "/pty/{terminal_id}")
    api("GET", "/pty/{terminal_id}/ws", 400)
    api("DELETE", "/pty/{terminal_id}")
