"""Prepares a task once on its image, makes eight attempts in forks, and gets a clean patch of each."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import task

import execd

ATTEMPTS = list(itertools.product(*task.GUESSES.values()))


def rollout(session: execd.Session, guesses: tuple[str, ...]) -> tuple[int, str]:
    """Returns the reward, and a patch with nothing of the preparation, of `.git` or of ignored files."""
    for name, guess in zip(task.GUESSES, guesses, strict=True):
        task.edit(session, name, guess)
    return task.score(session), session.patch(since="fork", path=task.REPOSITORY, git=True)


def report(results: list[tuple[int, str]]) -> None:
    print("rewards:", *(reward for reward, _ in results))
    print(max(results)[1])


def main() -> None:
    arguments = task.parse_arguments(__doc__)
    with task.open_daemon() as daemon:
        if arguments.archive:
            daemon.images.load(arguments.archive, arguments.image)
        with daemon.create(image=arguments.image) as prepared:
            task.prepare(prepared)
            # The attempts are offline, whatever the preparation needed.
            with prepared.fork(len(ATTEMPTS), share_net=False) as forks, ThreadPoolExecutor() as threads:
                report(list(threads.map(rollout, forks, ATTEMPTS)))


if __name__ == "__main__":
    main()
