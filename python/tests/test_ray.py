"""A Ray cluster of three nodes on loopback. The test of 300 rollouts kills one, and adds another."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from conftest import IMAGES, eventually, is_listening
from ray.cluster_utils import Cluster
from test_examples import REWARDS, SCORES, check_patches, run_example

import execd
import execd.ray
from execd import errors
from execd.ray._fleet import whole_reference

ROOM = 2


def add_node(cluster):
    with pytest.MonkeyPatch.context() as patch:
        # At Ray's default of 15, other work on a busy machine starves the workers and their daemons.
        patch.setenv("RAY_worker_niceness", "0")
        cluster.add_node(wait=False, num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)


@pytest.fixture(scope="module")
def cluster():
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    cluster = Cluster()
    try:
        for _ in range(3):
            add_node(cluster)
        ray.init(address=cluster.address)
        eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 3)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def fleet(cluster):
    with execd.ray.start(max_sessions=ROOM, pool_size=0) as fleet:
        fleet.load(IMAGES / "busybox.tar", "busybox")
        urls = [daemon.url for daemon in fleet.daemons().values()]
        yield fleet
    assert not any(map(is_listening, urls))


def holders(fleet):
    return {daemon.url for daemon in fleet.daemons().values() if daemon.images.list()}


def check_on_every_node(fleet, code, output, **options):
    with execd.Forks(fleet.create(**options) for _ in range(3 * ROOM)) as sessions:
        assert len({session.url for session in sessions}) == 3
        assert {session.run(code).stdout for session in sessions} == {output}


def test_each_node_has_a_daemon_with_a_token(fleet):
    daemons = fleet.daemons()
    assert daemons.keys() == {node["NodeID"] for node in ray.nodes()} and len(daemons) == 3
    for daemon in daemons.values():
        with pytest.raises(errors.UnauthorizedError):
            execd.connect(daemon.url)


def test_creates_prefer_the_images_holder_then_spread_and_then_wait(fleet):
    [holder] = holders(fleet)
    sessions = [fleet.create(image="busybox") for _ in range(3 * ROOM)]
    assert [session.url for session in sessions[:ROOM]] == [holder] * ROOM
    assert len(holders(fleet)) == 3
    with pytest.raises(errors.FleetFullError, match="max_sessions"):
        fleet.create(image="busybox", wait_seconds=0.1)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(fleet.create, image="busybox")
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        (freed := sessions.pop()).delete()
        assert waiting.result().url == freed.url
    for session in [*sessions, waiting.result()]:
        session.delete()
    fleet.load(IMAGES / "busybox.tar", "busybox")
    assert len(holders(fleet)) == 1


def test_a_snapshot_starts_on_every_node(fleet, registry):
    with fleet.create(image="busybox") as session:
        session.run("echo saved >/file; state=kept")
        session.snapshot("prepared")
    check_on_every_node(fleet, "cat /file; echo $state", "saved\nkept\n", snapshot_id="prepared")

    fleet.push("prepared", f"{registry}/prepared")
    fleet.delete_snapshot("prepared")
    with pytest.raises(errors.SnapshotNotFoundError, match="no node holds"):
        fleet.create(snapshot_id="prepared")
    check_on_every_node(fleet, "cat /file", "saved\n", image=f"{registry}/prepared")


def test_a_snapshot_of_a_workspace_starts_on_every_node_from_a_registry(fleet, registry, workspace):
    with fleet.create(workspace=workspace) as session:
        session.run("echo saved >file")
        snapshot_id = session.snapshot()
    fleet.push(snapshot_id, uri := f"{registry}/workspace")
    fleet.delete_snapshot(snapshot_id)
    check_on_every_node(fleet, "cat file", "saved\n", snapshot_id=uri)


def test_a_session_can_be_passed_to_tasks_and_actors(fleet):
    @ray.remote
    class Agent:
        def step(self, session):
            return session.run("echo $step; exit 3", check=True)

    with fleet.create(image="busybox") as session:
        ray.get(ray.remote(lambda session: session.run("step=one")).remote(session))
        with pytest.raises(errors.RunFailedError, match="one"):
            ray.get(Agent.remote().step.remote(session))


def test_ray_restarts_a_daemon_that_is_killed(fleet, workspace):
    node_id, daemon = next(iter(fleet.daemons().items()))
    session = daemon.create(workspace=workspace)
    port = daemon.url.rpartition(":")[2]
    listener = subprocess.check_output(["ss", "-Hltnp", f"sport = :{port}"], text=True)
    os.kill(int(listener.partition("pid=")[2].partition(",")[0]), signal.SIGKILL)
    eventually(lambda: not is_listening(daemon.url))
    with pytest.raises(errors.NodeLostError, match=node_id):
        session.run("true")
    eventually(lambda: fleet.daemons().get(node_id, daemon).url != daemon.url)
    assert fleet.daemons()[node_id].sessions() == []


DRIVER = """
import asyncio, sys, ray, execd.ray

async def main():
    fleet = await execd.ray.start_async(pool_size=0)
    session = await fleet.create(workspace=sys.argv[2])
    await session.start("sleep 98765")
    print(*(daemon.url for daemon in (await fleet.daemons()).values()), flush=True)
    input()

ray.init(address=sys.argv[1], log_to_driver=False)
asyncio.run(main())
"""


def test_the_sessions_of_a_killed_driver_end(cluster, workspace):
    def is_sleeping():
        return subprocess.run(["pgrep", "-fx", "sleep 98765"], capture_output=True).returncode == 0

    command = [sys.executable, "-c", DRIVER, cluster.address, workspace]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        urls = driver.stdout.readline().split()
        assert len(urls) == 3 and eventually(is_sleeping)
        driver.kill()
    eventually(lambda: not any(map(is_listening, urls)) and not is_sleeping())


def test_the_example(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    output = run_example("on_ray.py", "--image=task", "--archive", IMAGES / "debian.tar")
    assert SCORES in output and REWARDS in output
    check_patches(output, 2)


def test_no_rollout_of_300_is_wrong_when_a_node_is_killed(cluster, fleet):
    @ray.remote(max_retries=-1)
    def rollout(fleet, snapshot_id, number):
        while True:
            try:
                with fleet.create(snapshot_id=snapshot_id) as session:
                    session.run(f"echo $(($(cat /number) + {number})) >/number")
                    result = session.run("cat /number")
                    return result.exit_code, result.stdout, session.url
            except errors.SessionEndedError:
                continue

    # The daemon that an earlier test killed may have held the only copy.
    fleet.load(IMAGES / "busybox.tar", "busybox")
    with fleet.create(image="busybox") as prepared:
        prepared.run("echo 1000 >/number")
        snapshot_id = prepared.snapshot()
    # Filling the fleet puts the snapshot on every node. One session stays on each.
    sessions = [fleet.create(snapshot_id=snapshot_id) for _ in range(3 * ROOM)]
    witnesses = {session.url: session for session in sessions}
    for session in sessions:
        if session not in witnesses.values():
            session.delete()
    own_node = ray.get_runtime_context().get_node_id()
    victim = next(node for node in cluster.worker_nodes if node.node_id != own_node)
    victim_url = fleet.daemons()[victim.node_id].url
    lost = witnesses.pop(victim_url)

    rollouts = [rollout.remote(fleet, snapshot_id, number) for number in range(300)]
    with lost.stream("sleep 987") as cut_short:
        assert len(ray.wait(rollouts, num_returns=100, timeout=600)[0]) == 100
        cluster.remove_node(victim, allow_graceful=False)
        with pytest.raises(errors.SessionEndedError):
            list(cut_short)

    results = ray.get(rollouts, timeout=600)
    assert [result[:2] for result in results] == [(0, f"{1000 + number}\n") for number in range(300)]
    assert victim_url in [url for *_, url in results]
    eventually(lambda: not is_listening(victim_url))
    with pytest.raises(errors.NodeLostError, match=victim.node_id):
        lost.run("true")
    assert [session.run("cat /number").stdout for session in witnesses.values()] == ["1000\n"] * 2

    # A node that takes its place gets a daemon, and then the snapshot.
    add_node(cluster)
    eventually(lambda: len(fleet.daemons().keys() - {victim.node_id}) == 3)
    for session in witnesses.values():
        session.delete()
    check_on_every_node(fleet, "cat /number", "1000\n", snapshot_id=snapshot_id)


@pytest.mark.parametrize("name", ["a", "a:1", "a/b", "docker.io/a", "localhost/a", "127.0.0.1:5000/a/b"])
def test_references_are_completed_as_the_daemon_does(daemon, name):
    [image] = daemon.images.load(IMAGES / "busybox.tar", name)
    daemon.images.delete(name)
    assert whole_reference(name) == image.uri
