import asyncio
import contextlib
import json
import pickle
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import urllib3

import execd
import execd.aio
from execd import errors


def connect_with_asyncio(url, token=None):
    return asyncio.run(execd.aio.connect(url, token=token))


both = pytest.mark.parametrize("connect", [execd.connect, connect_with_asyncio])


@contextlib.contextmanager
def serving(answer):
    """`answer` gives a request's status, body and headers, or `None` to hang up."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def handle_one(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(f"{self.command} {self.path}")
            if reply := answer(self.path):
                status, body, headers = reply
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_GET = do_POST = do_DELETE = handle_one

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def description(daemon):
    return urllib3.request("GET", f"{daemon.url}/openapi.json", headers=daemon.session("x").proxy(1)[1]).data


@contextlib.contextmanager
def daemon_that(description, answer):
    """Gives a daemon with this OpenAPI document, and the requests that it gets after the connect."""
    fixed = {"/v1/isolated/capabilities": {"available": True}, "/openapi.json": description}
    with serving(lambda path: (200, fixed[path], {}) if path in fixed else answer(path)) as (url, requests):
        daemon = execd.connect(url)
        requests.clear()
        yield daemon, requests


@both
def test_an_unreachable_daemon_is_named(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(errors.UnreachableError, match=f"cannot reach execd at http://{url}"):
            connect(url)
    with pytest.raises(ValueError, match="must be like http://host"):
        connect("unix:///run/execd")


@both
def test_a_wrong_or_missing_token_is_named(connect, daemon):
    with pytest.raises(errors.UnauthorizedError, match="refused the token"):
        connect(daemon.url, token="wrong")
    with pytest.raises(errors.UnauthorizedError, match="needs a token"):
        connect(daemon.url)
    assert connect(daemon.url + "/", token=daemon.token + "\r\n").url == daemon.url


@both
@pytest.mark.parametrize("status", [200, 404])
def test_another_kind_of_server_is_named(connect, status):
    with serving(lambda _: (status, b"<html>", {})) as (url, _):
        with pytest.raises(errors.ProtocolError, match="does not answer as execd does.*<html>"):
            connect(url)


def test_an_older_daemon_is_sent_nothing_that_it_would_ignore(description):
    for name in (b'"git"', b'"network"', b'"label"', b'"stdin"', b'"purge"'):
        description = description.replace(name, b'"other"')
    description = description.replace(b'"/v1/images"', b'"/other"')
    with daemon_that(description, lambda _: (200, b"", {})) as (old, requests):
        for call, lacking in [
            (lambda: old.session("s").commit(git=True), "know git"),
            (lambda: old.create(workspace="/repo", network={}), "know network"),
            (lambda: old.sessions(labels={"a": "b"}), "know label"),
            (lambda: old.session("s").run("cat", stdin="text"), "know stdin"),
            (lambda: old.session("s").delete(purge=True), "know purge"),
            (lambda: old.images.list(), "have GET /v1/images"),
        ]:
            with pytest.raises(errors.UnsupportedError, match=f"too old to {lacking}"):
                call()
        old.session("s").delete()
        assert requests == ["DELETE /v1/isolated/session/s"]


@both
def test_a_daemon_that_cannot_describe_its_api_is_named(connect):
    def answer(path):
        return (200, {"available": True}, {}) if "capabilities" in path else (404, b"404 page not found", {})

    with serving(answer) as (url, _), pytest.raises(errors.UnsupportedError, match="too old to describe"):
        connect(url)


def test_what_a_daemon_says_it_ignored_is_a_warning(description):
    with daemon_that(description, lambda _: (200, b"", {"Execd-Ignored-Fields": "?purge"})) as (daemon, _):
        with pytest.warns(errors.IgnoredFieldsWarning, match="purge"):
            daemon.session("s").reset()


def test_only_reads_are_tried_again(description):
    replies = [
        None,
        (429, {"code": "LIMIT_EXCEEDED", "message": "busy"}, {}),
        (200, {"images": []}, {}),
        None,
    ]
    with daemon_that(description, lambda _: replies.pop(0)) as (flaky, requests):
        assert flaky.images.list() == []
        with pytest.raises(errors.UnreachableError, match="no reply came"):
            flaky.session("s").run("echo once >>log")
        assert [request.split()[0] for request in requests] == ["GET", "GET", "GET", "POST"]


def test_a_stream_that_is_cut_short_gives_no_result(description):
    with daemon_that(description, lambda _: (200, b'{"type":"init","text":"r"}\n\n', {})) as (daemon, _):
        with pytest.raises(errors.UnreachableError, match="ended before its last event"):
            daemon.session("s").run("true")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shared_net": False}, TypeError, "unknown argument shared_net; did you mean share_net"),
        ({"limits": {"memory": 1}}, TypeError, "limits.memory; did you mean memory_bytes"),
        (
            {"binds": [{"source": "/", "read_only": True}]},
            TypeError,
            "binds.0.read_only; did you mean readonly",
        ),
        ({"workspace": {"paht": "/"}}, TypeError, "workspace.paht; did you mean path"),
        ({"workspace": {"path": "/", "persist": {"retain": 5}}}, TypeError, "did you mean retain_seconds"),
        ({"workspace": "no-such-directory"}, ValueError, "there is no 'no-such-directory' in"),
        ({"hide": "/etc"}, ValueError, "invalid argument hide"),
        ({"profile": "strikt"}, ValueError, "profile: Input should be 'strict'"),
    ],
)
def test_a_bad_argument_to_create_is_named(daemon, options, error, message):
    with pytest.raises(error, match=message):
        daemon.create(**options)


def test_a_bad_argument_elsewhere_is_named(daemon, session):
    with pytest.raises(TypeError, match="did you mean timeout_seconds"):
        session.run("true", timeout=5)
    with pytest.raises(TypeError, match="code must be a string, or a list"):
        session.run(b"true")
    with pytest.raises(ValueError, match="max_output_bytes must be at least 0"):
        session.run("true", max_output_bytes=-1)
    with pytest.raises(TypeError, match="content must be str or bytes"):
        session.files.write("file", 5)
    with pytest.raises(TypeError, match="unknown argument since"):
        session.commit(since="fork")
    with pytest.raises(ValueError, match="invalid argument exclude"):
        session.patch(exclude="*.pyc")
    with pytest.raises(ValueError, match="is not an id"):
        session.delete_checkpoint("..")
    with pytest.raises(errors.SessionNotFoundError):
        daemon.session(f"{session.id}/changes").info()
    with pytest.raises(errors.DaemonStartError, match="(?s)--pool-sise.*--pool-size"):
        execd.local(pool_sise=1)


def test_errors_cross_processes_whole():
    for kind in [*errors.ApiError.by_code.values(), errors.NodeLostError]:
        copy = pickle.loads(pickle.dumps(kind("why", 409, ["path"])))
        assert (type(copy), str(copy), copy.status, copy.conflicts) == (kind, "why", 409, ["path"])
    assert errors.ApiError.of("FROM_THE_FUTURE", "why").code == "FROM_THE_FUTURE"
