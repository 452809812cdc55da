"""Harbor, unmodified, runs the tasks in `harbor_tasks` with its oracle agent."""

import json
import subprocess
import sys
from pathlib import Path

from conftest import TOKEN

HARBOR = Path(sys.prefix) / "harbor" / "bin" / "harbor"
TASKS = Path(__file__).parent / "harbor_tasks"


def test_each_task_gets_its_reward(server, tmp_path):
    assert HARBOR.exists(), "HARBOR IS MISSING: run these tests with `make test`"
    server.image("debian")
    env = server.environment(
        tmp_path,
        OPENSANDBOX_DOMAIN=server.address,
        OPENSANDBOX_API_KEY=TOKEN,
        # Otherwise a library of Harbor's asks GitHub for a list of prices.
        LITELLM_LOCAL_MODEL_COST_MAP="true",
    )
    command = [HARBOR, "run", "--path", TASKS, "--agent=oracle", "--env=opensandbox", "--ek=protocol=http"]
    subprocess.run(command, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, check=True, timeout=300)

    outcomes = {}
    for path in tmp_path.glob("jobs/*/*/result.json"):
        result = json.loads(path.read_text())
        assert result["exception_info"] is None, result["exception_info"]
        verdict = (path.parent / "verifier" / "test-stdout.txt").read_text()
        outcomes[result["task_name"]] = (result["verifier_result"]["rewards"], verdict)
    assert outcomes == {
        "solved": ({"reward": 1}, "the server said 6\n"),
        "unsolved": ({"reward": 0}, "the sum is 123\n"),
    }
    assert server.sandboxes() == []
