"""Runs bootstrap.sh as PID 1 with the real daemon, in a private network under a read-only root."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("CARGO_TARGET_DIR", CHECKOUT / "target")) / "debug" / "execd"
HOME = "/opt/opensandbox"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# Only a daemon that listens on every address answers at this one.
API = "http://127.0.0.2:44772"
AWAIT_DAEMON = f"until busybox nc 127.0.0.2 44772 </dev/null 2>/dev/null; do sleep 0.05; done; API={API}"
# Empty in the sandbox, so that its certificate stores are the test's own.
EMPTIED = [
    "/etc/ssl/certs",
    "/etc/ca-certificates/update.d",
    "/usr/share/ca-certificates",
    "/usr/local/share/ca-certificates",
    "/usr/lib/jvm",
]


class Sandbox:
    def __init__(self, directory, shell):
        assert BINARY.exists(), f"{BINARY} IS MISSING: run these tests with `make test`"
        self.directory, self.shell, self.path = directory, shell, SYSTEM_PATH
        if shell == "busybox":
            (directory / "bin").mkdir()
            subprocess.run(["busybox", "--install", "-s", directory / "bin"], check=True)
            if not (directory / "bin/busybox").exists():
                (directory / "bin/busybox").symlink_to(shutil.which("busybox"))
            self.shell, self.path = f"{HOME}/bin/sh", f"{HOME}/bin"

    def start(self, *arguments, **variables):
        # A background job, such as `make test &`, ignores SIGINT, and a shell cannot trap it then.
        command = [shutil.which("env"), "--default-signal=INT", shutil.which("bwrap")]
        command += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
        command += ["--unshare-pid", "--unshare-net", "--as-pid-1", "--die-with-parent"]
        for path in ["/sys", "/tmp", "/opt", *filter(os.path.isdir, EMPTIED)]:
            command += ["--tmpfs", path]
        command += ["--bind", self.directory, HOME, "--ro-bind", BINARY, f"{HOME}/execd", "--chdir", HOME]
        command += ["--ro-bind", CHECKOUT / "deploy/bootstrap.sh", f"{HOME}/bootstrap.sh"]
        env = {
            "PATH": self.path,
            "HOME": HOME,
            "EXECD_LOG_FILE": f"{HOME}/log",
            "EXECD_UPPER_ROOT": "/tmp/state",
            "EXECD_POOL_SIZE": "0",
            **variables,
        }
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            [*command, self.shell, f"{HOME}/bootstrap.sh", *arguments], env=env, text=True, **pipes
        )

    def run(self, *arguments, stdin="", **variables):
        return finish(self.start(*arguments, **variables), stdin)


def finish(process, stdin=""):
    try:
        stdout, stderr = process.communicate(stdin, timeout=120)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@pytest.fixture(params=["dash", "busybox"])
def box(request, tmp_path):
    return Sandbox(tmp_path, request.param)


both_modes = pytest.mark.parametrize("init", ["", "True"], ids=["siblings", "init"])


@both_modes
def test_the_workload_gets_its_arguments_and_input_and_sets_the_status(box, init):
    code = 'printf "[%s]" "$@"; cat; exit 7'
    result = box.run("sh", "-c", code, "-", "a b", "", "*", "-port", stdin="typed", EXECD_INIT=init)
    assert (result.returncode, result.stdout, result.stderr) == (7, "[a b][][*][-port]typed", "")


@both_modes
def test_the_daemon_has_the_token_and_the_workload_does_not(box, init):
    code = f"""{AWAIT_DAEMON}; echo "[$EXECD_ACCESS_TOKEN]"
        busybox wget -qO- $API/ping 2>&1 | grep -o 401
        busybox wget -qO- --header 'X-EXECD-ACCESS-TOKEN: secret' $API/v1/isolated/capabilities |
            grep -o '"init_mode":"[a-z0-9]*"'"""
    result = box.run("-c", code, EXECD_ACCESS_TOKEN="secret", EXECD_INIT=init)
    assert result.stdout.split() == ["[]", "401", f'"init_mode":"{"pid1" if init else "none"}"']
    assert "shutting down" in (box.directory / "log").read_text()


def test_the_workload_is_the_variable_or_the_text_or_a_shell(box):
    assert box.run("-c", "echo text", BOOTSTRAP_CMD="echo variable").stdout == "variable\n"
    assert box.run("-c", "echo", "several", "words").stdout == "several words\n"
    assert box.run("-c", 'echo "[$1]"', "sh", "a b").stdout == "[a b]\n"
    assert box.run(stdin="echo typed").stdout == "typed\n"
    which_shell = 'echo "${BASH_VERSION:+bash}"'
    assert box.run("-c", which_shell).stdout == ("bash\n" if box.shell == "dash" else "\n")
    assert box.run("-c", which_shell, BOOTSTRAP_SHELL="sh").stdout == "\n"


@pytest.mark.parametrize("signal", ["TERM", "INT"])
def test_a_signal_stops_the_workload_and_then_the_daemon(box, signal):
    code = f"""{AWAIT_DAEMON}
        trap 'busybox wget -qO- $API/ping && echo still served; exit 9' TERM
        kill -{signal} 1
        while :; do sleep 0.05; done"""
    result = box.run("-c", code)
    assert (result.returncode, result.stdout) == (0, "still served\n")
    assert "shutting down" in (box.directory / "log").read_text()


def test_a_missing_daemon_or_workload_is_named(box):
    for result in [box.run("true", EXECD="/absent"), box.run("/absent")]:
        assert result.returncode == 127
        assert "/absent" in result.stderr


def test_the_variables_file_is_made_but_never_emptied_or_required(box):
    assert box.run("-c", 'echo A=1 >>"$EXECD_ENVS"').returncode == 0
    assert box.run("-c", "cat .env").stdout == "A=1\n"
    assert box.run("test", "-f", "new/envs", EXECD_ENVS=f"{HOME}/new/envs").returncode == 0
    result = box.run("echo", "ran", EXECD_ENVS="/read-only/envs")
    assert (result.stdout, result.stderr) == ("ran\n", "bootstrap: cannot create /read-only/envs\n")


def test_the_pre_script_sets_variables_for_the_daemon_and_the_workload(box):
    (box.directory / "pre.sh").write_text("set -eu\nexport WORD=sourced EXECD_LOG_FILE=$HOME/other-log\n")
    result = box.run("-c", f"{AWAIT_DAEMON}; echo $WORD; exit 3", EXECD_BOOTSTRAP_PRE_SCRIPT="pre.sh")
    assert (result.returncode, result.stdout) == (3, "sourced\n")
    assert "listening" in (box.directory / "other-log").read_text()
    result = box.run("echo", "ran", EXECD_BOOTSTRAP_PRE_SCRIPT="/absent")
    assert result.stdout == "ran\n"
    assert "/absent" in result.stderr


def pre_start(code):
    return json.dumps({"preStart": {"command": ["sh", "-c", code]}})


@both_modes
def test_the_workload_waits_for_pre_start_at_every_start(box, init):
    hooks = pre_start("sleep 0.2; echo hook")
    code = 'echo "workload[$OPENSANDBOX_LIFECYCLE]"; exit 4'
    # The second start has only the saved copy.
    for variables in [{"OPENSANDBOX_LIFECYCLE": hooks}, {}]:
        result = box.run("-c", code, EXECD_INIT=init, **variables)
        assert (result.returncode, result.stdout, result.stderr) == (4, "hook\nworkload[]\n", "")


@both_modes
def test_a_failed_or_bad_hook_keeps_the_workload_from_starting(box, init):
    for hooks, cause in [
        (pre_start("exit 3"), "preStart exited with status 3"),
        ("{", "OPENSANDBOX_LIFECYCLE"),
    ]:
        result = box.run("echo", "ran", EXECD_INIT=init, OPENSANDBOX_LIFECYCLE=hooks)
        assert (result.returncode, result.stdout) == (1, "")
        assert cause in result.stderr


@both_modes
def test_a_signal_during_pre_start_is_a_clean_exit(box, init):
    hooks = pre_start("trap 'echo cancelled; exit' TERM; kill -TERM 1; while :; do sleep 0.05; done")
    result = box.run("echo", "ran", EXECD_INIT=init, OPENSANDBOX_LIFECYCLE=hooks)
    assert (result.returncode, result.stdout) == (0, "cancelled\n")


def test_the_egress_certificate_reaches_the_jdk_on_the_path(box):
    (box.directory / "mitmproxy-ca-cert.pem").write_text("END CERTIFICATE")
    # Each keytool only notes its arguments.
    for path in ["tools/bin/java", "tools/bin/keytool", "tools/lib/security/cacerts"]:
        file = box.directory / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f'#!/bin/sh\necho "$@" >>{HOME}/calls\n')
        file.chmod(0o755)
    (box.directory / "links").mkdir()
    (box.directory / "links/java").symlink_to(f"{HOME}/tools/bin/java")
    box.run("true", OPENSANDBOX_EGRESS_MITMPROXY_TRANSPARENT="1", PATH=f"{HOME}/links:{box.path}")
    imported = (box.directory / "calls").read_text().splitlines()[-1]
    assert imported.startswith(f"-keystore {HOME}/tools/lib/security/cacerts") and "-importcert" in imported


def test_the_egress_certificate_is_awaited_and_trusted(box):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -subj /CN=egress"
    certificate = subprocess.check_output(make.split(), cwd=box.directory, text=True)
    (box.directory / "roots").write_text("public roots")
    late = box.directory / "mitmproxy-ca-cert.pem"
    # The script's first look finds this empty pipe, and then the certificate takes its place.
    os.mkfifo(late)
    (box.directory / "whole").write_text(certificate)
    code = """echo $NODE_EXTRA_CA_CERTS $REQUESTS_CA_BUNDLE $SSL_CERT_FILE
        cp /etc/ssl/certs/ca-certificates.crt system
        certutil -d sql:.pki/nssdb -L -n opensandbox-egress -a >nss"""
    process = box.start(
        "-c", code, OPENSANDBOX_EGRESS_MITMPROXY_TRANSPARENT="yes", SSL_CERT_FILE=f"{HOME}/roots"
    )
    subprocess.run(["sh", "-c", f"mv whole {late.name} 3>{late.name}"], cwd=box.directory, timeout=120)
    result = finish(process)

    merged = "merged-ca-certificates.pem"
    assert result.stdout.split() == [f"{HOME}/{name}" for name in [late.name, merged, merged]]
    assert (box.directory / merged).read_text() == f"public roots\n{certificate}"
    if box.shell == "dash":
        for store in ["system", "nss"]:
            assert certificate in (box.directory / store).read_text(), result.stderr
    else:
        assert "cannot add" in result.stderr
