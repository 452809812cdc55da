"""A daemon whose port takes TLS, with a certificate from a private authority."""

import asyncio
import pickle
import re
import subprocess

import pytest
from conftest import eventually

import execd
import execd.aio

CERTIFICATES = """
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    $new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
    $new -subj /CN=execd -keyout tls.key -out tls.crt -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
"""


@pytest.fixture
def url(tmp_path):
    subprocess.run(["sh", "-ec", CERTIFICATES], cwd=tmp_path, check=True, capture_output=True)
    log = tmp_path / "log"
    log.touch()
    flags = ["--port=0", "--access-token=t", "--tls-cert-file=tls.crt", "--tls-key-file=tls.key"]
    flags += [f"--log-file={log}", "--log-format=text", f"--upper-root={tmp_path}/state", "--pool-size=0"]
    with subprocess.Popen(["execd", *flags], cwd=tmp_path) as daemon:
        try:
            yield "https://" + eventually(lambda: re.search(r"listening address=(\S+) ", log.read_text()))[1]
        finally:
            daemon.terminate()


def test_both_apis_trust_only_the_authority_that_they_are_given(url, tmp_path, monkeypatch):
    ca_file, workspace = tmp_path / "ca.pem", tmp_path / "workspace"
    workspace.mkdir()
    ca_file.write_text(ca_file.read_text(), encoding="utf-16", newline="\r\n")
    session = execd.connect(url, token="t", ca_file=ca_file).create(workspace=workspace)
    assert pickle.loads(pickle.dumps(session)).run("echo secret").stdout == "secret\n"

    async def run():
        daemon = await execd.aio.connect(url, token="t")
        return (await (await daemon.create(workspace=workspace)).run("echo secret")).stdout

    for untrusting in (lambda: execd.connect(url, token="t"), lambda: asyncio.run(run())):
        with pytest.raises(execd.errors.UnreachableError, match="certificate verify failed"):
            untrusting()
    monkeypatch.setenv("EXECD_CA_FILE", str(ca_file))
    assert asyncio.run(run()) == "secret\n"
    with pytest.raises(ValueError, match="holds no certificate"):
        execd.connect(url, token="t", ca_file=tmp_path / "tls.key")
