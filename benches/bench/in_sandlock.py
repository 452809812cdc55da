"""Runs `bash -c true` under Sandlock for each byte of input, and throws its changes to the workspace away."""

import os
import sys

from sandlock import BranchAction, Sandbox  # type: ignore[import-not-found]

workspace = sys.argv[1]
readable = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(path)]
while byte := os.read(0, 1):
    sandbox = Sandbox(
        workdir=workspace, on_exit=BranchAction.ABORT, fs_readable=readable, fs_writable=[workspace]
    )
    result = sandbox.run(["/bin/bash", "-c", "true"])
    assert result.success, result
    os.write(1, byte)
