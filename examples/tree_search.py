"""Solves a task step by step. Each step forks the best states so far, and tries a guess in each fork."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import task

import execd

BEAM_WIDTH = 2
Step = tuple[execd.Session, str, str]


def try_step(step: Step) -> int:
    session, name, guess = step
    task.edit(session, name, guess)
    return task.score(session)


def search(root: execd.Session, try_steps: Callable[[list[Step]], Iterable[int]]) -> None:
    beam = list(root.fork())
    for name, guesses in task.GUESSES.items():
        children = [child for parent in beam for child in parent.fork(len(guesses))]
        steps = [(child, name, guess) for child, guess in zip(children, itertools.cycle(guesses))]
        ranked = sorted(zip(try_steps(steps), children, strict=True), key=lambda pair: -pair[0])
        print(f"{name}: best score {ranked[0][0]}")
        # A fork outlives its parent.
        for session in beam + [child for _, child in ranked[BEAM_WIDTH:]]:
            session.delete()
        beam = [child for _, child in ranked[:BEAM_WIDTH]]
    print(beam[0].run("git diff", check=True).stdout)
    for session in beam:
        session.delete()


def main() -> None:
    arguments = task.parse_arguments(__doc__)
    with task.open_daemon() as daemon, ThreadPoolExecutor() as threads:
        if arguments.archive:
            daemon.images.load(arguments.archive, arguments.image)
        with daemon.create(image=arguments.image) as root:
            task.prepare(root)
            search(root, lambda steps: threads.map(try_step, steps))


if __name__ == "__main__":
    main()
