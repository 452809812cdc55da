"""What goes wrong between the daemon, Jupyter and a kernel, and the call that follows."""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from code_support import (
    SLEEP,
    Jupyter,
    Relay,
    assert_failed,
    assert_refused,
    eventually,
    execd_for,
    kinds,
    read_to,
    results,
    text,
)

IDLE, OK = ["status", {"execution_state": "idle"}], ["execute_reply", {"status": "ok"}]


def printed(words, *stray):
    return ["stream", {"name": "stdout", "text": words}, *stray]


@pytest.fixture(scope="module")
def jupyter(tmp_path_factory):
    with Jupyter(tmp_path_factory.mktemp("jupyter")) as jupyter:
        jupyter.install("scripted", "scripted", Path(__file__).with_name("scripted_kernel.py"))
        jupyter.install("broken", "broken", "-c", "raise SystemExit(1)")
        yield jupyter.start()


@pytest.fixture(scope="module")
def execd(tmp_path_factory, jupyter):
    limits = "--max-result-bytes", "1MiB", "--stall-timeout", "2s"
    with execd_for(tmp_path_factory.mktemp("execd"), *limits, jupyter_url=jupyter.url) as execd:
        yield execd


@pytest.mark.parametrize(
    "script",
    [
        pytest.param([printed("a"), printed("b"), IDLE, OK], id="idle first"),
        pytest.param([printed("a"), OK, printed("b"), IDLE], id="output after the reply"),
        pytest.param([printed("ab"), IDLE], id="no reply"),
        pytest.param([printed("ab"), OK], id="no idle"),
        pytest.param([[*IDLE, 1], [*OK, 1], printed("x", 1), printed("ab"), OK, IDLE], id="strays"),
    ],
)
def test_any_order_of_messages_ends_in_one_completion(execd, script):
    events = execd.events(json.dumps(script), "scripted")
    assert text(events) == "ab"
    assert [kind for kind in kinds(events) if kind != "stdout"] == ["init", "execution_complete"]


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ([IDLE, ["execute_reply", {"status": "error", "ename": "Late", "evalue": ""}]], "Late"),
        ([["execute_reply", {"status": "aborted"}], IDLE], "ExecutionAborted"),
        ([["stream", {"text": 5}], OK, IDLE], "JupyterError"),
    ],
)
def test_a_failure_with_no_error_message_is_reported(execd, script, name):
    _, error, completion = execd.events(json.dumps(script), "scripted")
    assert (error["error"]["ename"], completion["type"]) == (name, "execution_complete")


def test_a_kernel_that_dies_in_a_cell(execd, tmp_path):
    context = execd.http.post("/code/context", json={"language": "python", "cwd": str(tmp_path)}).json()["id"]
    assert_failed(execd.events("import os; os._exit(1)", id=context), "KernelDied", "state is lost")
    assert text(execd.events("import os; print(os.getcwd())", id=context)) == f"{tmp_path}\n"


def test_a_kernel_that_dies_between_cells(execd, jupyter):
    first = execd.codes.run("import os; os.getpid()")
    os.kill(int(first.result[0].text), signal.SIGKILL)
    eventually("the daemon lets go", lambda: jupyter.sessions()[first.id]["connections"] == 0)
    events = execd.events("'os' in dir()")
    assert "state is lost" in text(events, "stderr") and results(events)[0]["text"] == "False"
    assert text(execd.events("1"), "stderr") == ""


def test_a_kernel_that_someone_else_shuts_down(execd, jupyter):
    ignore_interrupts = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
    with execd.stream(f"{ignore_interrupts}; {SLEEP}") as events:
        context = next(events)["text"]
        read_to(events, "stdout")
        jupyter.api("DELETE", f"sessions/{context}")
        assert_failed(events, "KernelDied", "died")
    assert results(execd.events("1 + 1", id=context))[0]["text"] == "2"


def test_a_kernel_that_never_starts(execd, jupyter):
    before = jupyter.sessions().keys()
    assert_refused(execd.post("1", "broken"), 500, "RUNTIME_ERROR", "died as it started")
    assert jupyter.sessions().keys() == before
    assert execd.codes.list_contexts("broken") == []


def test_a_result_over_the_limit_is_an_error_and_the_cell_goes_on(execd):
    events = execd.events("display('x' * 2_000_000); print('after')")
    assert read_to(events, "error")["error"]["ename"] == "ResultTooLarge"
    assert (text(events), kinds(events)[-1]) == ("after\n", "execution_complete")
    assert len(results(execd.events("for _ in range(9): display('x' * 400_000)"))) == 9
    assert execd.value(f"len('{'x' * 2_000_000}')") == "2000000"


def test_a_client_that_stops_reading_does_not_hold_the_context(execd):
    with execd.stream("print('x' * 30_000_000)") as events:
        next(events)
        eventually("the cell ends", lambda: execd.codes.run("1").error is None)
        assert_failed(events, "OutputDiscarded", "stall_timeout")


def test_a_dropped_socket(jupyter, tmp_path):
    with (
        contextlib.closing(Relay(jupyter.port)) as relay,
        execd_for(tmp_path, jupyter_url=f"http://127.0.0.1:{relay.port}") as execd,
    ):
        with execd.stream(f"kept = 5; {SLEEP}") as events:
            context = next(events)["text"]
            read_to(events, "stdout")
            relay.cut()
            assert_failed(events, "ConnectionLost", "connection to the kernel")
        assert_failed(execd.events("kept = 0"), "ContextBusy", "session is busy")
        execd.codes.interrupt(context)
        assert execd.value("kept") == "5"

        relay.cut()
        eventually("Jupyter sees it", lambda: jupyter.sessions()[context]["connections"] == 0)
        assert execd.value("kept") == "5"


def test_the_limit_on_contexts_and_shutdown(jupyter, tmp_path):
    with execd_for(tmp_path, "--max-contexts", "1", jupyter_url=jupyter.url) as execd:
        first = execd.codes.create_context("scripted")
        assert_refused(execd.post("1"), 429, "LIMIT_EXCEEDED", "max_contexts (1)")
        execd.codes.delete_context(first.id)
        second = execd.codes.create_context("scripted")
    eventually("its kernel ends with the daemon", lambda: second.id not in jupyter.sessions())


def test_jupyter_and_its_kernel_come_late_then_go_and_return(tmp_path):
    with (
        Jupyter(tmp_path) as jupyter,
        execd_for(tmp_path, "--jupyter-wait", "80s", jupyter_url=jupyter.url) as execd,
        ThreadPoolExecutor() as pool,
    ):
        early = pool.submit(execd.events, json.dumps([printed("up"), OK, IDLE]), "go")
        jupyter.start()
        jupyter.install("late", "go", Path(__file__).with_name("scripted_kernel.py"))
        assert text(early.result()) == "up"

        jupyter.install("the-users", "python", "-m", "ipykernel_launcher")
        context = execd.codes.run("1").id
        assert jupyter.sessions()[context]["name"] == "the-users"

        jupyter.stop()
        assert_failed(execd.events("1"), "JupyterError", "Connection refused")
        assert_refused(execd.post("1", "bash"), 500, "RUNTIME_ERROR", "Connection refused")
        jupyter.start()
        events = execd.events("2", id=context)
        assert "state is lost" in text(events, "stderr") and results(events)[0]["text"] == "2"


def test_wrong_settings_are_named(jupyter, tmp_path):
    with Jupyter(tmp_path) as never_started:
        for url, token, cause in [
            ("", {}, "jupyter_host is not set"),
            (jupyter.url, {"JUPYTER_TOKEN": ""}, "jupyter_token is not set"),
            (jupyter.url, {"JUPYTER_TOKEN": "wrong"}, "403 Forbidden: check jupyter_token"),
            (f"{jupyter.url}/wrong", {}, "check the path in jupyter_host"),
            # The resolver takes this for loopback, and Jupyter for a foreign name.
            (jupyter.url.replace("127.0.0.1", "127.1"), {}, "that Jupyter takes this host name"),
            (jupyter.url.replace("http", "ftp"), {}, "jupyter_host is not a URL such as http://"),
            (never_started.url, {}, f"{never_started.url} cannot be reached"),
        ]:
            with execd_for(tmp_path, "--jupyter-wait", "300ms", jupyter_url=url, **token) as execd:
                assert_refused(execd.post("1"), 500, "RUNTIME_ERROR", cause)
                assert execd.http.get("/code/contexts").json() == []


def test_a_panic_in_a_contexts_actor_ends_only_that_context(jupyter, tmp_path):
    with execd_for(tmp_path, jupyter_url=jupyter.url, EXECD_FAILPOINTS=str(tmp_path)) as execd:
        doomed, bystander = (execd.codes.create_context("python").id for _ in range(2))
        (tmp_path / "Admitter").touch()
        assert execd.events("1", id=doomed)[-1]["type"] == "error"
        eventually("its kernel is gone", lambda: doomed not in jupyter.sessions())
        assert execd.http.get(f"/code/contexts/{doomed}").status_code == 404
        assert results(execd.events("1 + 1", id=bystander))[0]["text"] == "2"
