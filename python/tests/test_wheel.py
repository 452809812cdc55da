"""The wheel, around the debug binaries. `make check-installed` tries the real one."""

import os
import site
import subprocess
import sys
import venv

from conftest import BINARIES, ROOT

PROGRAM = """
import sys, execd
assert execd.__file__.startswith(sys.prefix), execd.__file__
with execd.local(pool_size=0) as daemon:
    print(daemon.run_once("echo hello", {"workspace": "."}).stdout, end="")
"""


def test_an_installed_wheel_runs_its_own_daemon_with_nothing_on_path(tmp_path, workspace):
    (content := tmp_path / "content/licenses").mkdir(parents=True)
    (content / "notice.txt").write_text("A notice")
    for program in ("execd", "execctl"):
        subprocess.run(["strip", "-o", content.parent / program, BINARIES / program], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    build = [*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT]
    subprocess.run(build, env=os.environ | {"WHEEL_BINARIES": str(content.parent)}, check=True)
    [wheel] = tmp_path.glob("execd-*-py3-none-manylinux*.whl")

    venv.create(installed := tmp_path / "venv")
    python = installed / "bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", "--no-index", wheel], check=True)
    [packages] = installed.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])

    environment = {"PATH": "/usr/bin:/bin", "EXECD_ALLOWED_REGISTRIES": "127.0.0.1"}
    assert subprocess.check_output([python, "-c", PROGRAM], cwd=workspace, env=environment) == b"hello\n"
    assert subprocess.check_output([installed / "bin/execctl", "--version"]).split()[1].decode() in wheel.name
    assert (packages / "execd/py.typed").exists() and list(packages.glob("execd-*/**/notice.txt"))
