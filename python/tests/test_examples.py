"""The examples and the manual's programs, run as their readers would. test_ray.py has the one on Ray."""

import os
import re
import subprocess
import sys

from conftest import ROOT, git

REWARDS = "rewards: 1 0 2 1 2 1 3 2\n"
SCORES = "mean: best score 1\nmedian: best score 2\nspread: best score 3\n"
SOLUTION = ["sum(values) / len(values)", "sorted(values)[len(values) // 2]", "max(values) - min(values)"]


def run_example(name, *arguments):
    return subprocess.check_output([sys.executable, "-B", ROOT / "examples" / name, *arguments], text=True)


def check_patches(output, count):
    assert re.findall(r"^diff --git a/(\S+)", output, re.M) == ["stats.py"] * count
    assert re.findall(r"^\+    return (.*)", output, re.M) == SOLUTION * count


def test_rollouts(as_default_daemon, debian):
    output = run_example("rollouts.py", "--image", debian)
    assert output.startswith(REWARDS)
    check_patches(output, 1)


def test_tree_search(as_default_daemon, debian):
    output = run_example("tree_search.py", "--image", debian)
    assert output.startswith(SCORES)
    check_patches(output, 1)


def test_every_program_on_the_python_page(daemon, busybox, registry, tmp_path):
    """The local registry stands in for the page's two, and busybox with a `python` for its image."""
    with daemon.create(image=busybox) as session:
        session.files.write("/bin/python", '#!/bin/sh\nexec cat "$@"\n', mode=0o755)
        daemon.images.push(snapshot_id := session.snapshot(), f"{registry}/library/python:3.12")
    daemon.snapshots.delete(snapshot_id)
    git(tmp_path, "init", "-q", "repo")
    for name in ("pytest", "make"):
        (tmp_path / "repo" / name).symlink_to("/bin/true")
    program = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S))
    program = program.replace("/data/execd", f"{tmp_path}/state").replace("registry.example.org", registry)
    program += "print(len(results), len(patches), daemon.snapshots.get('prepared').id == snapshot_id)"
    environment = os.environ | {
        "EXECD_REGISTRY_MIRRORS": f"http://{registry}",
        "PATH": f"{tmp_path}/repo:{os.environ['PATH']}",
    }
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    )
    assert output.startswith("print('hello')\n") and output.endswith("100 8 True\n")


def test_the_readmes_program(tmp_path):
    """There is no index here, so a stand-in for `python3 -m venv` provides `pip` and `pytest`."""
    program = re.search(r"```python\n(import execd\n.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    (repository := tmp_path / "repo").mkdir()
    activate = "pip() { :; }; pytest() { grep fixed answer; }"
    scripts = {
        "try-a-fix": "echo fixed >answer",
        "tools/python3": f"mkdir -p .venv/bin; echo '{activate}' >.venv/bin/activate",
    }
    for name, text in scripts.items():
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text(f"#!/bin/sh\n{text}\n")
        (repository / name).chmod(0o755)
    (repository / ".gitignore").write_text(".venv\n")
    git(repository, "init", "-q")
    git(repository, "add", "-A")
    environment = os.environ | {"PATH": f"{repository}/tools:{os.environ['PATH']}"}
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    )
    assert re.findall(r"^diff --git a/(\S+)", output, re.M) == ["answer"]
    assert ((repository / "answer").read_text(), (repository / ".venv").exists()) == ("fixed\n", False)
