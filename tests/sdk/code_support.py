"""Real Jupyter and MariaDB servers on loopback, and a daemon that is pointed at them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
from code_interpreter import CodeInterpreterSync
from conftest import TOKEN, running_daemon
from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync

JUPYTER_TOKEN = "jupyter-test-token"
PREFIX = "/under/a/prefix"
# Generous, because it bounds a hang and measures nothing.
PATIENCE = 90
SLEEP = "import time; print('asleep', flush=True); time.sleep(600)"


def eventually(what, holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"it never came true that {what}"
        time.sleep(0.02)


def certify(directory, authority="ca"):
    """Writes tls.crt and tls.key for 127.0.0.1, from a new authority. Returns the authority's file."""
    script = f"""
        new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN={authority} -keyout ca.key -out {authority}.pem -addext keyUsage=keyCertSign
        $new -subj /CN=server -keyout tls.key -out tls.crt -CA {authority}.pem -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
    """
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True, capture_output=True)
    return directory / f"{authority}.pem"


class Server:
    """A process that can be stopped and started again on its port."""

    def __init__(self, directory):
        self.directory, self.process = directory, None
        # Bound but not listening, this keeps the port ours while the server is down.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]

    def launch(self, command, **variables):
        log = self.directory / "server.log"
        env = {"PATH": os.environ["PATH"], "HOME": str(self.directory), **variables}
        with log.open("a") as output:
            self.process = subprocess.Popen(
                command, env=env, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

        def listens():
            assert self.process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        eventually("the server listens", listens)
        return self

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.reservation.close()


class Jupyter(Server):
    """Has the stock `python3` kernel, and those that `install` adds."""

    def __init__(self, directory, prefix=""):
        super().__init__(directory)
        self.prefix = prefix
        self.url = f"http://127.0.0.1:{self.port}{prefix}"

    def install(self, name, language, *arguments, **fields):
        spec = self.directory / "data" / "kernels" / name
        spec.mkdir(parents=True)
        argv = [sys.executable, *map(str, arguments), "-f", "{connection_file}"]
        fields = {"argv": argv, "language": language, "display_name": name, **fields}
        (spec / "new").write_text(json.dumps(fields))
        (spec / "new").rename(spec / "kernel.json")

    def start(self, *flags):
        return self.launch(
            [
                *(sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1"),
                *(f"--port={self.port}", "--ServerApp.port_retries=0"),
                f"--ServerApp.base_url={self.prefix}/",
                f"--IdentityProvider.token={JUPYTER_TOKEN}",
                "--ZMQChannelsWebsocketConnection.limit_rate=False",
                "--KernelRestarter.time_to_dead=0.3",
                *flags,
            ],
            JUPYTER_DATA_DIR=str(self.directory / "data"),
        )

    def api(self, method, path):
        headers = {"Authorization": f"Token {JUPYTER_TOKEN}"}
        reply = httpx.request(
            method, f"{self.url}/api/{path}", headers=headers, timeout=PATIENCE, trust_env=False
        )
        return reply.raise_for_status().json() if reply.content else None

    def sessions(self):
        return {session["id"]: session["kernel"] for session in self.api("GET", "sessions")}


class MariaDB(Server):
    def __init__(self, directory):
        assert Path("/usr/sbin/mariadbd").exists(), "MARIADB IS MISSING: run these tests with `make test`"
        super().__init__(directory)
        (directory / "data").mkdir()
        self.socket = directory / "socket"
        self.url = f"mysql://root@127.0.0.1:{self.port}/sandbox"

    def start(self):
        return self.launch(
            [
                *("/usr/sbin/mariadbd", "--no-defaults", "--user=root", "--skip-grant-tables"),
                *(
                    f"--datadir={self.directory}/data",
                    f"--tmpdir={self.directory}",
                    f"--socket={self.socket}",
                ),
                *("--bind-address=127.0.0.1", f"--port={self.port}", "--innodb-log-file-size=8M"),
            ]
        )


class Relay:
    """Forwards a loopback port to another, until `cut` drops the connections that it has."""

    def __init__(self, port):
        self.listener, self.sockets = socket.create_server(("127.0.0.1", 0)), []
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, args=[port], daemon=True).start()

    def accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                pair = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.sockets += pair
                for ends in pair, pair[::-1]:
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        while self.sockets:
            with contextlib.suppress(OSError), self.sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()


class Execd:
    """`codes` is the official SDK. The rest shows what the SDK hides of the wire."""

    def __init__(self, directory, sandbox, http):
        self.directory, self.sandbox, self.http = directory, sandbox, http
        self.codes = CodeInterpreterSync.create(sandbox, skip_health_check=True).codes

    def post(self, code, language="python", **context):
        return self.http.post("/code", json={"code": code, "context": {"language": language, **context}})

    @contextlib.contextmanager
    def stream(self, code, language="python", **context):
        body = {"code": code, "context": {"language": language, **context}}
        with self.http.stream("POST", "/code", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            events = (json.loads(line) for line in reply.iter_lines() if line)
            yield (event for event in events if event["type"] != "ping")

    def events(self, code, language="python", **context):
        with self.stream(code, language, **context) as events:
            return list(events)

    def value(self, code, **target):
        execution = self.codes.run(code, **target)
        assert execution.error is None and execution.complete, execution
        return execution.result[0].text

    def peak_memory(self):
        """The daemon's, in bytes."""
        for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            if str(self.directory / "state") in Path(f"/proc/{child}/cmdline").read_text():
                return int(Path(f"/proc/{child}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        raise AssertionError("the daemon is gone")


@contextlib.contextmanager
def execd_for(directory, *args, jupyter_url="", sql_url=None, **variables):
    variables = {
        "JUPYTER_HOST": jupyter_url,
        "JUPYTER_TOKEN": JUPYTER_TOKEN,
        # Never the default, where this machine may have a database of its own.
        "EXECD_SQL_URL": sql_url or f"mysql://root@localhost/sandbox?socket={directory}/no-database",
        **variables,
    }
    with running_daemon(directory, "--pool-size", "0", *args, **variables) as address:
        config = ConnectionConfigSync(domain=address, api_key=TOKEN)
        options = {"headers": {"X-EXECD-ACCESS-TOKEN": TOKEN}, "timeout": PATIENCE, "trust_env": False}
        with (
            contextlib.closing(SandboxSync.connect("local", connection_config=config)) as sandbox,
            httpx.Client(base_url=f"http://{address}", **options) as http,
        ):
            yield Execd(directory, sandbox, http)


def kinds(events):
    return [event["type"] for event in events]


def text(events, kind="stdout"):
    return "".join(event["text"] for event in events if event["type"] == kind)


def results(events):
    return [event["results"] for event in events if event["type"] == "result"]


def read_to(events, kind):
    return next(event for event in events if event["type"] == kind)


def assert_failed(events, name, cause):
    error = list(events)[-1]["error"]
    assert error["ename"] == name and cause in error["evalue"], error


def assert_refused(reply, status, code, cause):
    assert reply.status_code == status, reply.text
    assert reply.json()["code"] == code and cause in reply.json()["message"], reply.text
