"""The official Python SDK's isolated sessions, unchanged."""

import asyncio
import time

import pytest
from conftest import ISOLATOR, TOKEN
from opensandbox import Sandbox
from opensandbox.config import ConnectionConfig
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.isolated import (
    BindMount,
    CreateIsolatedSessionRequest,
    EnvPassthroughSpec,
    IsolatedOverlaySpec,
    IsolatedRunOpts,
    IsolatedWorkspaceSpec,
)


def request_for(workspace, **fields):
    return CreateIsolatedSessionRequest(workspace=IsolatedWorkspaceSpec(path=str(workspace)), **fields)


def test_capabilities(sandbox):
    found = sandbox.isolation.capabilities()
    assert (found.available, found.isolator) == (True, ISOLATOR)
    assert found.diff_supported and found.commit_supported and found.userns_available
    assert found.hardening.init_mode == "none"


def test_a_session_from_create_to_delete(sandbox, workspace):
    session = sandbox.isolation.create(request_for(workspace, idle_timeout_seconds=60))
    assert session.run("export A=1; echo x >file").exit_code == 0
    assert session.run("echo $A$B; echo; cat file", opts=IsolatedRunOpts(envs={"B": "2"})).text == "12\n\nx"
    assert not (workspace / "file").exists()
    assert session.run("exit 3").exit_code == 3
    timed_out = session.run("sleep 300", opts=IsolatedRunOpts(timeout_seconds=1))
    assert (timed_out.error.name, timed_out.exit_code) == ("RuntimeError", -1)

    assert session.get().idle_remaining_seconds > 0
    assert [listed.session_id for listed in sandbox.isolation.list()] == [session.session_id]
    session.delete()
    with pytest.raises(SandboxApiException) as error:
        session.get()
    assert error.value.status_code == 404


def test_attach_sees_the_creation_fields(sandbox, workspace, tmp_path):
    (tmp_path / "data").mkdir()
    request = CreateIsolatedSessionRequest(
        overlays=[IsolatedOverlaySpec(path=str(workspace), mode="overlay", persist=False)],
        binds=[BindMount(source=str(tmp_path / "data"), dest="/tmp/data", readonly=True)],
        env_passthrough=EnvPassthroughSpec(mode="allow", keys=["PATH"]),
        share_net=False,
        uid=1000,
        gid=1000,
        uid_mode="userns",
    )
    session = sandbox.isolation.attach(sandbox.isolation.create(request).session_id)
    for field in request.model_fields_set:
        assert getattr(session.info, field) == getattr(request, field)
    assert session.run("id -u").text == "1000"


def test_background_runs(sandbox, workspace):
    session = sandbox.isolation.create(request_for(workspace))
    run = session.run_background("echo one; echo two >&2; exit 7")
    deadline = time.monotonic() + 60
    while (status := session.run_status(run.run_id)).running and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (status.exit_code, status.error) == (7, None)
    logs = session.run_logs(run.run_id, cursor=4)
    assert (logs.text, logs.cursor) == ("two\n", 8)


def test_the_async_client(address, workspace):
    async def main():
        sandbox = await Sandbox.connect(
            "local", connection_config=ConnectionConfig(domain=address, api_key=TOKEN)
        )
        async with sandbox.isolation.session(request_for(workspace)) as session:
            runs = await asyncio.gather(*(session.run(f"echo {number}") for number in range(4)))
        await sandbox.close()
        return [run.text for run in runs]

    assert asyncio.run(main()) == ["0", "1", "2", "3"]
