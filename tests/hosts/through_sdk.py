"""Runs in the guest: the official SDK asks OpenSandbox's server for a sandbox, and works in it."""

from datetime import timedelta

from opensandbox import SandboxSync
from opensandbox.config import ConnectionConfigSync
from opensandbox.models.isolated import CreateIsolatedSessionRequest, IsolatedWorkspaceSpec

PATIENCE = timedelta(minutes=8)

config = ConnectionConfigSync(domain="127.0.0.1:8080", api_key="sesame", request_timeout=PATIENCE)
sandbox = SandboxSync.create(
    "base",
    connection_config=config,
    ready_timeout=PATIENCE,
    extensions={"bootstrap.execd.isolation": "enable"},
)
print(sandbox.commands.run("mkdir -p /work/d; cat /proc/1/comm").logs.stdout[0].text.strip())
sandbox.files.write_file("/work/d/a", "old")
session = sandbox.isolation.create(
    CreateIsolatedSessionRequest(workspace=IsolatedWorkspaceSpec(path="/work"))
)
print(session.run("cat d/a; rm -r d; mkdir d; echo new >d/a").text, session.run("cat d/a").text)
print(sandbox.files.read_file("/work/d/a"))
session.delete()
sandbox.kill()
