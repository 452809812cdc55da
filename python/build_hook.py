"""Puts `execd` and `execctl` in the wheel.

WHEEL_BINARIES names a directory that holds static ones, as `make dist` leaves it. Otherwise cargo builds
them for this host. An editable install has none, and uses those on PATH.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def build_with_cargo(root: Path) -> Path:
    cargo = shutil.which("cargo") or shutil.which("cargo", path=Path.home() / ".cargo/bin")
    if not cargo:
        raise SystemExit(
            "Building execd from source needs Rust's `cargo`. A wheel from `make wheel` does not."
        )
    profile = os.getenv("DIST_PROFILE", "release")
    target = root / os.getenv("CARGO_TARGET_DIR", "target")
    command = [cargo, "build", "--locked", "--bins", "--profile", profile, "--target-dir", str(target)]
    subprocess.run(command, cwd=root, check=True)
    return target / ("debug" if profile == "dev" else profile)


class BinariesHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        programs = ["execd", "execctl"]
        if static := os.getenv("WHEEL_BINARIES"):
            binaries = Path(static).resolve()
            machine = os.getenv("DIST_ARCH") or platform.machine()
            platforms = f"manylinux_2_17_{machine}.musllinux_1_1_{machine}"
            build_data["extra_metadata"][str(binaries / "licenses")] = "licenses"
        else:
            binaries = build_with_cargo(Path(self.root))
            platforms = f"linux_{platform.machine()}"
            # A static execd has it inside.
            programs.append("execd-init")
        build_data["shared_scripts"].update({str(binaries / program): program for program in programs})
        build_data.update(pure_python=False, tag=f"py3-none-{platforms}")
