"""The examples, run as their readers would."""

import subprocess
import sys
from pathlib import Path

from conftest import TOKEN

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_rollouts_commits_the_one_fix_that_passes(address, workspace):
    command = [sys.executable, EXAMPLES / "rollouts.py", workspace, "--url", f"http://{address}"]
    output = subprocess.check_output(command, env={"EXECD_ACCESS_TOKEN": TOKEN}, text=True)
    verdicts = [line.split()[0] for line in output.splitlines()[:16]]
    assert (verdicts.count("pass"), verdicts.count("fail")) == (1, 15)
    assert "+    return sorted(values)[len(values) // 2]\n" in output
    subprocess.run([sys.executable, "-Bm", "unittest"], cwd=workspace, check=True)
    assert (workspace / ".git").is_dir()
