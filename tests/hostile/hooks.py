"""Aims most generated requests at things that exist, so that they get past the first 404."""

import json
import zlib

import httpx
import schemathesis

WORKSPACE = {"workspace": {"path": "/workspace"}}
ISOLATED = "/v1/isolated/session"
http = httpx.Client(base_url="http://127.0.0.1:44772", trust_env=False, timeout=60)
live = {}
# The URLs of what was made for one request.
litter = []


def make(path, body, key):
    reply = http.post(path, json=body)
    reply.raise_for_status()
    return reply.json()[key]


def disposable(path):
    made = make(path, {}, "session_id")
    litter.append(f"{path}/{made}")
    return made


def session():
    if "session" not in live or http.get(f"{ISOLATED}/{live['session']}").json().get("status") != "active":
        live["session"] = make(ISOLATED, WORKSPACE, "session_id")
    return live["session"]


def command():
    events = http.post("/command", json={"command": "echo text", "background": True}).text
    return json.loads(events.splitlines()[0])["text"]


MAKERS = {
    "session_id": session,
    "run_id": lambda: make(f"{ISOLATED}/{session()}/run", {"code": "echo a", "background": True}, "run_id"),
    "checkpoint_id": lambda: make(f"{ISOLATED}/{session()}/checkpoints", {}, "checkpoint_id"),
    "command_id": command,
    "shell_id": lambda: disposable("/session"),
    "terminal_id": lambda: disposable("/pty"),
    "uid": lambda: 54321,
    "gid": lambda: 54321,
}


def aim_workspaces(body):
    if isinstance(body, dict):
        if isinstance(body.get("workspace"), dict):
            body["workspace"]["path"] = "/workspace"
        for key in ("session", "isolation"):
            aim_workspaces(body.get(key))


@schemathesis.hook
def before_call(context, case, kwargs):
    if zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode()) % 5 == 0:
        return
    for name in sorted(MAKERS.keys() & (case.path_parameters or {}).keys()):
        case.path_parameters[name] = MAKERS[name]()
    aim_workspaces(case.body)


@schemathesis.hook
def after_call(context, case, response):
    """Keeps a long run below the daemon's limits."""
    if case.method == "POST" and response.status_code == 201:
        for other in http.get(f"{ISOLATED}s").json()["sessions"]:
            if other["session_id"] != live.get("session"):
                http.delete(f"{ISOLATED}/{other['session_id']}?purge=true")
    while litter:
        http.delete(litter.pop())
