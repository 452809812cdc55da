import asyncio
import os
import signal
import threading

import pytest
from conftest import eventually

import execd.aio
from execd import errors

SLEEPER = "sleep 987 & echo started; wait"


def test_a_run_gives_its_output_and_keeps_the_shells_state(session):
    session.run("mkdir sub; cd sub; greet() { echo hello $1; }")
    result = session.run("greet ${PWD##*/}; echo oops >&2; (exit 3)")
    assert (result.stdout, result.stderr, result.exit_code, result.error) == (
        "hello sub\noops\n",
        "",
        3,
        None,
    )
    assert result.started_at <= result.finished_at


def test_options_apply_and_arguments_stay_text(session, workspace):
    session.files.make_directory("sub")
    result = session.run(
        'cat; echo "$A $PWD" >&2', stdin="in", envs={"A": "é"}, cwd="sub", separate_stderr=True
    )
    assert (result.stdout, result.stderr) == ("in", f"é {workspace}/sub\n")
    assert session.run(["printf", "%s|", "$HOME", "a b", "'; exit 1"]).stdout == "$HOME|a b|'; exit 1|"
    assert session.run(["ls", workspace]).stdout == "sub\n"


def test_output_is_exact_and_keeps_its_end_when_capped(session):
    assert session.run(r"printf '\377\0\r'").stdout_bytes == b"\xff\0\r"
    whole = "".join(f"{number}\n" for number in range(1, 200_001))
    result = session.run("seq 200000", max_output_bytes=1000)
    assert (result.stdout, result.truncated_bytes) == (whole[-1000:], len(whole) - 1000)


def test_a_timeout_is_a_result_and_check_makes_failures_errors(session):
    result = session.run("echo early; sleep 987", timeout_seconds=1)
    assert (result.exit_code, result.reason) == (-1, "timeout")
    with pytest.raises(errors.RunFailedError, match="exit code 7.*\nthe cause") as raised:
        session.run("echo the cause; exit 7", check=True)
    assert raised.value.exit_code == 7


def test_a_stream_comes_as_it_is_written_and_keeps_characters_whole(session):
    with session.stream(r"printf 'a\303'; until [ -e go ]; do sleep 0.01; done; printf '\251'") as run:
        first = next(run)
        assert (first.data, first.text) == (b"a\xc3", "a")
        session.files.write("go", "")
        assert [output.text for output in run] == ["é"]
    assert run.result.exit_code == 0


def test_closing_a_stream_stops_its_run(session):
    with session.stream(SLEEPER) as run:
        next(run)
    assert session.run("pgrep sleep; kept=yes").stdout == ""
    assert session.run("echo $kept").stdout == "yes\n"


def test_ctrl_c_stops_a_run(session):
    def interrupt():
        eventually(lambda: session.run("pgrep sleep").stdout)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(SLEEPER)
    finally:
        signal.signal(signal.SIGINT, previous)
    eventually(lambda: not session.run("pgrep sleep").stdout)


@pytest.mark.anyio
async def test_cancelling_a_task_stops_its_run(daemon, session):
    same = (await execd.aio.connect(daemon.url, token=daemon.token)).session(session.id)
    task = asyncio.create_task(same.run(SLEEPER))
    while not (await same.run("pgrep sleep")).stdout:
        pass
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    eventually(lambda: not session.run("pgrep sleep").stdout)


def test_a_session_that_ends_during_a_run_gives_an_error_and_no_exit_code(session):
    with session.stream(SLEEPER) as run, pytest.raises(errors.SessionEndedError, match=session.id):
        next(run)
        session.delete()
        list(run)


def test_background_runs(session):
    run_id = session.start("echo one; until [ -e go ]; do sleep 0.01; done; echo two; exit 4")
    eventually(lambda: session.logs(run_id).data)
    first = session.logs(run_id)
    assert (first.text, session.status(run_id).running) == ("one\n", True)
    session.files.write("go", "")
    assert session.wait(run_id).exit_code == 4
    assert session.logs(run_id, first.cursor).text == "two\n"

    session.stop(run_id := session.start(SLEEPER))
    assert session.status(run_id).reason == "interrupted"
    with pytest.raises(ValueError, match="no timeout_seconds"):
        session.start("true", timeout_seconds=5)


def test_run_once_leaves_no_session(daemon, workspace):
    options = {"workspace": workspace, "labels": {"kind": "once"}}
    assert daemon.run_once("touch new; ls", options).stdout == "new\n"
    assert (daemon.sessions(labels={"kind": None}), os.listdir(workspace)) == ([], [])
