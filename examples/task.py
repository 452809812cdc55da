"""A small coding task for the examples: a repository with three broken functions, and guesses at each."""

import argparse
import os

import execd

REPOSITORY = "/testbed"
# A model would propose these.
GUESSES = {
    "mean": ["sum(values) // len(values)", "sum(values) / len(values)"],
    "median": ["values[len(values) // 2]", "sorted(values)[len(values) // 2]"],
    "spread": ["max(values) - min(values)", "values[-1] - values[0]"],
}
SOURCE = "\n\n".join(f"def {name}(values):\n    raise NotImplementedError('{name}')\n" for name in GUESSES)
TESTS = """\
import stats

for name, expected in [("mean", 5.4), ("median", 5), ("spread", 8)]:
    try:
        print("pass" if getattr(stats, name)([9, 1, 8, 5, 4]) == expected else "fail", name)
    except NotImplementedError:
        print("fail", name)
"""


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--image", default="python:3.12", help="any image with python3 and git")
    parser.add_argument("--archive", help="load the image from this file, in place of pulling it")
    return parser.parse_args()


def open_daemon() -> execd.Daemon:
    """A running daemon keeps its images from one run of an example to the next."""
    return execd.connect() if os.getenv("EXECD_URL") else execd.local()


def prepare(session: execd.Session) -> None:
    """A real task's image has its repository already. The slow part, such as a build, would go here."""
    for name, text in [("stats.py", SOURCE), ("test_stats.py", TESTS), (".gitignore", "*.log\n")]:
        session.files.write(f"{REPOSITORY}/{name}", text)
    session.run(f"cd {REPOSITORY} && git init -q && git add -A", check=True)
    session.run("git -c user.name=task -c user.email=task@example.org commit -qm Start", check=True)


def edit(session: execd.Session, name: str, guess: str) -> None:
    session.files.replace(f"{REPOSITORY}/stats.py", f"raise NotImplementedError('{name}')", f"return {guess}")


def score(session: execd.Session) -> int:
    """How many tests pass."""
    return session.run("python3 -B test_stats.py | tee tests.log", timeout_seconds=60).stdout.count("pass")
