"""TLS on the daemon's port, in execctl and to Jupyter, with OpenSSL at the other end where it can be."""

import contextlib
import os
import pty
import select
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from code_support import PATIENCE, Jupyter, assert_refused, certify, eventually, execd_for, results, text
from conftest import BINARY, TOKEN, running_daemon
from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync

EXECCTL = BINARY.with_name("execctl")


class Secure:
    def __init__(self, address, ca_file):
        self.address, self.ca_file = address, ca_file
        self.url = f"https://{address}"
        self.env = {"EXECD_URL": self.url, "EXECD_ACCESS_TOKEN": TOKEN, "EXECD_CA_FILE": str(ca_file)}

    def call(self, method, path, **options):
        trust = ssl.create_default_context(cafile=self.ca_file)
        options = {"headers": {"X-EXECD-ACCESS-TOKEN": TOKEN}, "timeout": PATIENCE, **options}
        return httpx.request(method, self.url + path, verify=trust, trust_env=False, **options)

    def tcp(self):
        return socket.create_connection(self.address.split(":"), PATIENCE)

    def tls(self):
        return ssl.create_default_context(cafile=self.ca_file).wrap_socket(
            self.tcp(), server_hostname="127.0.0.1"
        )

    def execctl(self, *args, **variables):
        env = {**self.env, **variables}
        return subprocess.run([EXECCTL, *args], env=env, capture_output=True, text=True, timeout=PATIENCE)


@contextlib.contextmanager
def secure_daemon(directory, files, *args):
    ca_file = certify(files)
    flags = [f"--tls-cert-file={files}/tls.crt", f"--tls-key-file={files}/tls.key", "--pool-size=0"]
    with running_daemon(directory, *flags, *args) as address:
        yield Secure(address, ca_file)


@pytest.fixture
def secure(tmp_path, workspace):
    with secure_daemon(tmp_path, workspace) as daemon:
        yield daemon


def test_the_official_sdk_follows_its_endpoints_over_tls(secure, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.ca_file))
    config = ConnectionConfigSync(domain=secure.address, protocol="https", api_key=TOKEN)
    with contextlib.closing(SandboxSync.connect("local", connection_config=config)) as sandbox:
        assert sandbox.commands.run("echo secret").text == "secret"
        content = os.urandom(8 << 20)
        sandbox.files.write_file(str(tmp_path / "big"), content)
        assert sandbox.files.read_bytes(str(tmp_path / "big")) == content


def test_stalled_handshakes_hold_up_nobody_and_plain_http_is_told_why(secure):
    with secure.tcp(), secure.tcp() as halfway:
        halfway.sendall(b"\x16\x03\x01\x02\x00\x01")
        assert secure.call("GET", "/ping").status_code == 200
        plain = httpx.post(f"http://{secure.address}/command", content=bytes(1 << 20), trust_env=False)
        assert_refused(plain, 400, "INVALID_REQUEST_BODY", "use https://")


def test_timeouts_cut_a_stalled_handshake_request_or_download(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(1 << 30)
    with secure_daemon(tmp_path, tmp_path, "--header-timeout=2s", "--stall-timeout=300ms") as secure:
        with secure.tcp() as silent, secure.tls() as slow:
            slow.sendall(b"GET /ping HT")
            assert silent.recv(1) == b""
            assert slow.recv(12) == b"HTTP/1.1 408"
        with secure.tls() as stalled:
            request = (
                f"GET /files/download?path={tmp_path}/big HTTP/1.1\r\nX-EXECD-ACCESS-TOKEN: {TOKEN}\r\n\r\n"
            )
            stalled.sendall(request.encode())
            assert stalled.recv(12) == b"HTTP/1.1 200"
            alone = 'execd_budget_used{setting="max_connections"} 1\n'
            eventually("all are cut", lambda: alone in secure.call("GET", "/metrics/prometheus").text)


def test_a_missing_token_gets_a_challenge(secure):
    reply = secure.call("GET", "/metrics", headers={})
    assert reply.status_code == 401 and "X-EXECD-ACCESS-TOKEN" in reply.headers["WWW-Authenticate"]


def test_a_proxied_server_learns_the_scheme(secure):
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        server.settimeout(PATIENCE)
        reply = pool.submit(secure.call, "GET", f"/proxy/{server.getsockname()[1]}/")
        with server.accept()[0] as connection:
            head = connection.recv(4096)
            connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        assert b"x-forwarded-proto: https\r\n" in head and reply.result().status_code == 204


def test_sessions_cannot_read_the_key_and_a_renewal_needs_no_restart(secure, workspace):
    session = secure.execctl("create", workspace).stdout.strip()
    seen = secure.execctl("run", session, "-c", "cat tls.crt tls.key").stdout
    assert "CERTIFICATE" in seen and "PRIVATE KEY" not in seen
    renewed = certify(workspace, "renewed")
    eventually("the new one is served", lambda: not secure.execctl("ls", "--ca-file", renewed).returncode)
    assert "no trusted authority" in secure.execctl("ls").stderr


@pytest.mark.parametrize(
    "chain, key, cause",
    [
        ("missing", "tls.key", 'tls_cert_file "missing": No such file'),
        ("tls.key", "tls.key", "holds no certificate"),
        ("tls.crt", "tls.crt", "holds no unencrypted private key"),
        ("tls.crt", "ca.key", "not the key of the first certificate"),
    ],
)
def test_unusable_files_stop_the_start(tmp_path, chain, key, cause):
    certify(tmp_path)
    for mode in "--check-config", "--port=0":
        command = [
            BINARY,
            f"--tls-cert-file={chain}",
            f"--tls-key-file={key}",
            f"--upper-root={tmp_path}/s",
            mode,
        ]
        ended = subprocess.run(
            command, cwd=tmp_path, env={}, capture_output=True, text=True, timeout=PATIENCE
        )
        assert ended.returncode == 1 and cause in ended.stderr, ended


def test_execctl_checks_the_certificate(secure, workspace):
    for variables, cause in [
        ({"EXECD_CA_FILE": ""}, "no trusted authority; name the authority's file in --ca-file"),
        ({"EXECD_CA_FILE": str(workspace / "tls.key")}, "holds no certificate"),
        ({"EXECD_URL": secure.url.replace("127.0.0.1", "localhost")}, "not valid for name"),
        ({"EXECD_URL": secure.address}, "use https://"),
    ]:
        ended = secure.execctl("ls", **variables)
        assert ended.returncode != 0 and cause in ended.stderr, ended


def test_execctl_opens_a_terminal(secure, workspace):
    session = secure.execctl("create", workspace).stdout.strip()
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen([EXECCTL, "shell", session], env=secure.env, **streams) as shell:
        os.close(terminal)
        screen = b""
        for keys, awaited in [(b"seq 100000; echo $((6 * 7))-done\n", b"42-done"), (b"exit 3\n", b"exit")]:
            os.write(keyboard, keys)
            while awaited not in screen:
                assert select.select([keyboard], [], [], PATIENCE)[0], screen[-200:]
                screen += os.read(keyboard, 1 << 16)
        assert shell.wait(PATIENCE) == 3
    os.close(keyboard)
    assert b"".join(b"%d\r\n" % number for number in range(1, 100001)) in screen


def test_execctl_forwards_both_ways_at_once_and_passes_on_a_half_close(secure, workspace):
    session = secure.execctl("create", workspace).stdout.strip()
    content = os.urandom(16 << 20)

    def echo(server):
        with server.accept()[0] as connection:
            while data := connection.recv(1 << 16):
                connection.sendall(data)
            connection.sendall(b"the end")

    def send(client):
        client.sendall(content)
        client.shutdown(socket.SHUT_WR)

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        server.settimeout(PATIENCE)
        command = [EXECCTL, "forward", session, f"0:{server.getsockname()[1]}"]
        with subprocess.Popen(command, env=secure.env, stdout=subprocess.PIPE, text=True) as forward:
            try:
                with socket.create_connection(
                    forward.stdout.readline().strip().split(":"), PATIENCE
                ) as client:
                    pool.submit(echo, server)
                    pool.submit(send, client)
                    is_whole = client.makefile("rb").read() == content + b"the end"
                    assert is_whole
            finally:
                forward.terminate()


def test_cells_run_on_a_jupyter_that_takes_tls(tmp_path):
    ca_file = certify(tmp_path)
    with Jupyter(tmp_path).start("--certfile=tls.crt", "--keyfile=tls.key") as jupyter:
        url = jupyter.url.replace("http", "https")
        with execd_for(tmp_path, f"--jupyter-ca-file={ca_file}", jupyter_url=url) as execd:
            events = execd.events(f"big = '{'x' * 2_000_000}'; print(big); len(big)")
            assert (len(text(events)), results(events)[0]["text"]) == (2_000_001, "2000000")
        with execd_for(tmp_path, "--jupyter-wait=0", jupyter_url=url) as execd:
            assert_refused(execd.post("1"), 500, "RUNTIME_ERROR", "jupyter_ca_file")
