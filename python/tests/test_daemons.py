"""Starting and reaching daemons, from threads, processes and event loops."""

import asyncio
import fcntl
import multiprocessing
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import eventually, is_listening

import execd
import execd.aio
from execd import _blocking_transport, errors


def test_create_sends_every_kind_of_option(daemon, workspace, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    options = {
        "workspace": {"path": "workspace", "persist": {"retain_seconds": 600}},
        "binds": [{"source": Path("data"), "dest": Path("/tmp/data"), "readonly": True}],
        "hide": (Path("/usr/share"),),
        "env_passthrough": {"mode": "allow", "keys": ["PATH"]},
        "labels": {"test": "a=b&c"},
        "uid": 1234,
        "share_net": False,
        "image": None,
    }
    with daemon.create(**options) as session:
        assert session.run("id -u; ls /usr/share; pwd").stdout == f"1234\n{workspace}\n"
        info = session.info()
        assert (info.workspace.path, info.binds[0].source) == (str(workspace), str(tmp_path / "data"))
        assert [each.session_id for each in daemon.sessions(labels=options["labels"])] == [session.id]
    assert [each.status for each in daemon.sessions(labels=options["labels"], all=True)] == ["destroyed"]
    session.delete(purge=True)
    assert daemon.sessions(labels=options["labels"], all=True) == []


def test_a_local_daemon_takes_settings_and_leaves_nothing(tmp_path, workspace, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("EXECD_ALLOW_COMMIT", "false")
    with execd.local(max_sessions=1, pool_size=0, retain=None) as daemon:
        assert daemon.capabilities().commit_supported
        daemon.create(workspace=workspace).run("touch file")
        with pytest.raises(errors.LimitExceededError, match="max_sessions"):
            daemon.create(workspace=workspace)
        assert len(list(tmp_path.iterdir())) == 2
    assert (list(tmp_path.iterdir()), is_listening(daemon.url)) == ([workspace], False)


def test_a_local_daemon_ends_with_a_killed_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = "import execd; daemon = execd.local(pool_size=0); print(daemon.url, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        url = owner.stdout.readline().decode().strip()
        assert is_listening(url)
        owner.kill()
    eventually(lambda: not is_listening(url) and not list(tmp_path.iterdir()))


def echo(session, number):
    return int(session.run(f"echo {number}").stdout)


def test_a_session_serves_threads_and_forked_processes(session):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(echo, [session] * 32, range(32))) == list(range(32))
    with multiprocessing.get_context("fork").Pool(3) as processes:
        assert processes.starmap(echo, [(session, number) for number in range(32)]) == list(range(32))


def test_a_connection_is_reused_but_not_until_the_daemon_would_close_it(monkeypatch):
    def client_ports():
        command = ["ss", "-Htn", "state", "established", f"dport = :{daemon.url.rpartition(':')[2]}"]
        return {line.split()[2] for line in subprocess.check_output(command, text=True).splitlines()}

    now = time.monotonic()
    monkeypatch.setattr(_blocking_transport, "time", clock := SimpleNamespace(monotonic=lambda: now))
    with execd.local(pool_size=0) as daemon:
        [first] = client_ports()
        daemon.sessions()
        assert client_ports() == {first}
        clock.monotonic = lambda: now + 100
        daemon.sessions()
        [second] = client_ports()
        assert second != first


def test_a_pickled_daemon_cannot_stop_the_original(daemon):
    with pickle.loads(pickle.dumps(daemon)) as copy:
        assert copy.capabilities().available
    assert daemon.capabilities().available
    assert daemon.token not in repr(daemon)


def test_connect_reads_the_environment(as_default_daemon, session):
    assert execd.connect().session(session.id).run("echo hello").stdout == "hello\n"


def test_more_runs_than_a_usual_pool_has_connections_overlap_in_one_loop(workspace):
    """Each run waits for all the others to have started."""
    count = 120
    code = f"touch started/$N; flock --shared {workspace}/gate true; echo $N"

    async def main():
        async with await execd.aio.local(max_runs_per_session=count, pool_size=0) as daemon:
            session = await daemon.create(workspace={"path": workspace, "mode": "rw"})
            await session.run("mkdir started", check=True)
            with open(workspace / "gate", "w") as gate:
                fcntl.flock(gate, fcntl.LOCK_EX)
                runs = asyncio.gather(
                    *(session.run(code, envs={"N": str(number)}) for number in range(count))
                )
                while len(list((workspace / "started").iterdir())) < count and not runs.done():
                    await asyncio.sleep(0.05)
            return [int(result.stdout) for result in await runs]

    assert asyncio.run(main()) == list(range(count))


def test_the_sync_api_works_inside_a_running_loop(session):
    async def main():
        return session.run("echo hello").stdout

    assert asyncio.run(main()) == "hello\n"
