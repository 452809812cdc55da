"""The official Python SDK's commands and shell sessions, unchanged."""

import asyncio
import time
from datetime import timedelta

import pytest
from conftest import TOKEN
from opensandbox import Sandbox
from opensandbox.config import ConnectionConfig
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.execd import ExecutionHandlers, RunCommandOpts


def test_output_and_exit_codes(sandbox):
    run = sandbox.commands.run("printf 'a\\n\\nb\\n'; echo oops >&2")
    assert (run.exit_code, run.text, run.logs.stderr[0].text) == (0, "a\n\nb", "oops\n")
    failed = sandbox.commands.run("exit 3")
    assert (failed.exit_code, failed.error.name) == (3, "CommandExecError")
    assert sandbox.commands.run(["printf", "%s", "$HOME *"]).text == "$HOME *"
    assert sandbox.commands.run(["no-such-tool"]).exit_code is None


def test_options(sandbox):
    opts = RunCommandOpts(working_directory="/usr", envs={"A": "1"}, uid=4321, gid=4322)
    assert sandbox.commands.run("echo $PWD $A $(id -u; id -g)", opts=opts).text == "/usr 1 4321 4322"
    brief = RunCommandOpts(timeout=timedelta(milliseconds=100))
    assert sandbox.commands.run("sleep 300", opts=brief).exit_code == -1
    with pytest.raises(SandboxApiException) as error:
        sandbox.commands.run("true", opts=RunCommandOpts(working_directory="/no/such"))
    assert error.value.status_code == 400


def test_background_commands(sandbox):
    commands = sandbox.commands
    run = commands.run("echo one; echo two >&2; sleep 300", opts=RunCommandOpts(background=True))
    deadline = time.monotonic() + 60
    while commands.get_background_command_logs(run.id).cursor < 8 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert commands.get_command_status(run.id).running
    commands.interrupt(run.id)
    status = commands.get_command_status(run.id)
    assert (status.running, status.exit_code) == (False, -1)
    assert status.finished_at > status.started_at
    logs = commands.get_background_command_logs(run.id, cursor=4)
    assert (logs.content, logs.cursor) == ("two\n", 8)


@pytest.mark.parametrize("value", ["plain", 'two\n#lines $HOME \\n "', 'it\'s\t"so"\r\n\\n'])
def test_set_env_reaches_later_commands_and_sessions(sandbox, value):
    commands = sandbox.commands
    commands.set_env("A", "replaced")
    commands.set_env("A", value)
    code = 'printf %s "$A"'
    for run in commands.run(code), commands.run_in_session(commands.create_session(), code):
        assert "".join(line.text for line in run.logs.stdout) == value


def test_a_session_from_create_to_delete(sandbox, workspace):
    commands = sandbox.commands
    session = commands.create_session(working_directory=str(workspace))
    assert commands.run_in_session(session, "export A=1; exit 3").exit_code == 3
    assert commands.run_in_session(session, "sleep 300", timeout=timedelta(milliseconds=100)).exit_code == -1
    assert commands.run_in_session(session, "echo $A $PWD").text == f"1 {workspace}"
    assert commands.run_in_session(session, "pwd", working_directory="/usr").text == "/usr"
    commands.delete_session(session)
    with pytest.raises(SandboxApiException) as error:
        commands.delete_session(session)
    assert error.value.status_code == 404


def test_the_async_client(address):
    async def main():
        sandbox = await Sandbox.connect(
            "local", connection_config=ConnectionConfig(domain=address, api_key=TOKEN)
        )
        commands = sandbox.commands
        runs = await asyncio.gather(*(commands.run(f"echo {number}") for number in range(20)))
        assert [run.text for run in runs] == [str(number) for number in range(20)]

        handlers = ExecutionHandlers(on_init=lambda init: commands.interrupt(init.id))
        interrupted = await commands.run("sleep 300", handlers=handlers)
        assert (interrupted.exit_code, interrupted.error.traceback) == (-1, ["signal: terminated"])
        assert not (await commands.get_command_status(interrupted.id)).running

        session = await commands.create_session()
        await commands.run_in_session(session, "export A=1")
        assert (await commands.run_in_session(session, "echo $A")).text == "1"
        await commands.delete_session(session)
        await sandbox.close()

    asyncio.run(main())
