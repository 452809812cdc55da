"""The Python half of the benchmark's sections `python` and `fleet`. `make bench` runs it."""

import asyncio
import copy
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import execd
import execd.aio
from execd.options import CreateOptions

CROWD = 1000
CLIENTS = 4
TURNS = 4
TURN_SECONDS = 2


def live_runs(url: str, session_id: str) -> None:
    """For each count on standard input, prints the nanoseconds of that many runs."""
    session = execd.connect(url).session(session_id)
    for line in sys.stdin:
        times = []
        for _ in range(int(line)):
            began = time.perf_counter_ns()
            session.run("true", check=True)
            times.append(time.perf_counter_ns() - began)
        print(*times, flush=True)


async def crowd(url: str, workspace: str) -> None:
    daemon = await execd.aio.connect(url)
    print("| From one asyncio loop, all at once | Seconds | The client's CPU for each, ms |\n|---|---|---|")
    began = time.perf_counter(), time.process_time()

    def row(work: str) -> None:
        nonlocal began
        now = time.perf_counter(), time.process_time()
        print(f"| {work} | {now[0] - began[0]:.2f} | {(now[1] - began[1]) / CROWD * 1e3:.2f} |")
        began = now

    sessions = await asyncio.gather(*(daemon.create(workspace=workspace) for _ in range(CROWD)))
    row(f"Create {CROWD} sessions")
    results = await asyncio.gather(*(session.run(f"echo {session.id}") for session in sessions))
    assert [result.stdout.strip() for result in results] == [session.id for session in sessions]
    row("`echo` in each")
    await asyncio.gather(*(session.run("sleep 5", check=True) for session in sessions))
    row("`sleep 5` in each")
    await asyncio.gather(*(session.delete() for session in sessions))
    row("Delete them")


def cycles_a_second(create: Callable[[], execd.Session]) -> float:
    began = time.perf_counter()

    def client(_: int) -> int:
        count = 0
        while time.perf_counter() < began + TURN_SECONDS:
            with create() as session:
                session.run("true", check=True)
            count += 1
        return count

    with ThreadPoolExecutor(CLIENTS) as threads:
        return sum(threads.map(client, range(CLIENTS))) / (time.perf_counter() - began)


def fleet(workspace: str) -> None:
    import ray

    import execd.ray

    options: CreateOptions = {"workspace": {"path": workspace, "persist": False}}
    # The baseline's turns come before and after Ray's, so that it pays for none of Ray's processes.
    with execd.local(isolator="native") as daemon:
        direct = [cycles_a_second(lambda: daemon.create(**options)) for _ in range(TURNS // 2)]
        ray.init(address="local", include_dashboard=False, log_to_driver=False)
        with execd.ray.start(isolator="native") as nodes:
            through_fleet = [cycles_a_second(lambda: nodes.create(**options)) for _ in range(TURNS)]
            unpickled = [
                cycles_a_second(lambda: copy.deepcopy(nodes).create(**options)) for _ in range(TURNS)
            ]
        ray.shutdown()
        direct += [cycles_a_second(lambda: daemon.create(**options)) for _ in range(TURNS // 2)]

    print(f"| Create, `true`, delete; {CLIENTS} threads | Cycles a second | Against the baseline |")
    print("|---|---|---|")
    for work, rates in [
        ("Direct calls to a daemon (baseline)", direct),
        ("Through a fleet of one node", through_fleet),
        ("The same with a new handle for each cycle, as a Ray task has", unpickled),
    ]:
        rate = statistics.mean(rates)
        print(f"| {work} | {rate:.0f} | {rate / statistics.mean(direct):.2f} times its rate |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["live-runs", url, session_id]:
            live_runs(url, session_id)
        case ["crowd", url, workspace]:
            # Each request in progress holds a connection.
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            asyncio.run(crowd(url, workspace))
        case ["fleet", workspace]:
            fleet(workspace)
        case _:
            raise SystemExit(__doc__)
