"""The rollouts and the tree search, as tasks on a Ray cluster. RAY_ADDRESS names one that is running."""

import ray
import rollouts
import task
import tree_search
from ray.cloudpickle import register_pickle_by_value

import execd.ray
from execd.errors import SessionEndedError


@ray.remote
def rollout(fleet: execd.ray.Fleet, snapshot_id: str, guesses: tuple[str, ...]) -> tuple[int, str]:
    with fleet.create(snapshot_id=snapshot_id, share_net=False) as session:
        return rollouts.rollout(session, guesses)


def main() -> None:
    arguments = task.parse_arguments(__doc__)
    # The workers get the other examples with the tasks, so other machines need no copy of these files.
    for module in (rollouts, task, tree_search):
        register_pickle_by_value(module)  # type: ignore[no-untyped-call]
    ray.init()
    with execd.ray.start(max_sessions=16) as fleet:
        if arguments.archive:
            fleet.load(arguments.archive, arguments.image)
        with fleet.create(image=arguments.image) as prepared:
            task.prepare(prepared)
            # Forks stay on their parent's node, and tasks anywhere can drive them.
            try_step = ray.remote(tree_search.try_step)
            tree_search.search(prepared, lambda steps: ray.get([try_step.remote(step) for step in steps]))
            # A snapshot starts on any node.
            snapshot_id = prepared.snapshot()
        # If a session's node is lost, Ray runs its task again.
        retried = rollout.options(max_retries=3, retry_exceptions=[SessionEndedError])
        attempts = [retried.remote(fleet, snapshot_id, guesses) for guesses in rollouts.ATTEMPTS]
        rollouts.report(ray.get(attempts))


if __name__ == "__main__":
    main()
