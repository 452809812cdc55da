"""The official SDK's create, command and kill, for lifecycle.rs.

Each line of input starts a round, after which it prints the milliseconds of CPU time that it used itself.
"""

import sys
import time

from opensandbox import SandboxSync

for _ in sys.stdin:
    before = time.process_time()
    with SandboxSync.create(sys.argv[1]) as sandbox:
        assert sandbox.commands.run("true").exit_code == 0
        sandbox.kill()
    print((time.process_time() - before) * 1e3, flush=True)
