"""Prepares a repository once, tries 16 fixes in forks of it, and commits the one whose tests pass.

With the daemon running: python3 examples/rollouts.py
It works in a new temporary directory, or in the empty one that you name.
"""

import argparse
import itertools
import json
import os
import shlex
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SOURCE = "def median(values):\n    return values[0]\n"
TESTS = """\
import unittest
from stats import median

class Median(unittest.TestCase):
    def test_odd_counts(self):
        self.assertEqual(median([9, 1, 5]), 5)
        self.assertEqual(median([4, 8, 2, 16, 1]), 4)
        self.assertEqual(median([9, 1, 1, 5, 1]), 1)
"""
ORDERS = ["values", "values[::-1]", "sorted(values)", "sorted(set(values))"]
PLACES = ["0", "-1", "len(values) // 2", "len(values) // 3"]


@dataclass
class Daemon:
    url: str
    token: str

    def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        headers = {"X-EXECD-ACCESS-TOKEN": self.token}
        request = urllib.request.Request(f"{self.url}/v1/isolated{path}", data, headers, method=method)
        with urllib.request.urlopen(request) as reply:
            return bytes(reply.read()).decode()


@dataclass
class Session:
    daemon: Daemon
    id: str

    def call(self, method: str, route: str = "", body: dict[str, Any] | None = None) -> str:
        return self.daemon.call(method, f"/session/{self.id}{route}", body)

    def succeeds(self, code: str) -> bool:
        events = self.call("POST", "/run", {"code": code}).split("\n\n")
        return bool(json.loads(events[-2])["exit_code"] == 0)

    def fork(self, count: int) -> list["Session"]:
        reply = json.loads(self.call("POST", "/fork", {"count": count}))
        return [Session(self.daemon, fork["session_id"]) for fork in reply["sessions"]]


def attempt(fork: Session, fix: str) -> bool:
    source = shlex.quote(SOURCE.replace("values[0]", fix))
    return fork.succeeds(f"printf %s {source} >stats.py && check")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:44772")
    arguments = parser.parse_args()
    repository = (arguments.directory or Path(tempfile.mkdtemp(prefix="rollouts-"))).resolve()
    if any(repository.iterdir()):
        parser.error(f"{repository} is not empty")
    (repository / "stats.py").write_text(SOURCE)
    (repository / "test_stats.py").write_text(TESTS)

    daemon = Daemon(arguments.url, os.environ.get("EXECD_ACCESS_TOKEN", ""))
    created = json.loads(daemon.call("POST", "/session", {"workspace": {"path": str(repository)}}))
    parent = Session(daemon, created["session_id"])
    # The slow part of a real task goes here. Every fork gets its files, and the shell's functions too.
    prepared = parent.succeeds("git init -q && git add . && check() { python3 -Bm unittest; } && ! check")
    fixes = [f"{order}[{place}]" for order, place in itertools.product(ORDERS, PLACES)]
    forks = parent.fork(len(fixes)) if prepared else []
    parent.call("DELETE")
    try:
        with ThreadPoolExecutor() as threads:
            verdicts = list(threads.map(attempt, forks, fixes))
        for fix, passed in zip(fixes, verdicts, strict=False):
            print("pass" if passed else "fail", fix)
        if not any(verdicts):
            raise SystemExit("no fix passed")
        winner = forks[verdicts.index(True)]
        print(winner.call("GET", "/diff?format=patch"))
        winner.call("POST", "/commit", {"strategy": "fail-on-conflict"})
        print("committed to", repository)
    finally:
        for fork in forks:
            fork.call("DELETE")


if __name__ == "__main__":
    main()
