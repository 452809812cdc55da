"""Cells and contexts, in real kernels."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from code_interpreter import CodeInterpreter, CodeInterpreterSync
from code_support import (
    PREFIX,
    SLEEP,
    Jupyter,
    assert_failed,
    assert_refused,
    eventually,
    execd_for,
    kinds,
    read_to,
    results,
    text,
)
from conftest import TOKEN
from opensandbox import Sandbox
from opensandbox.config import ConnectionConfig


@pytest.fixture(scope="module")
def jupyter(tmp_path_factory):
    with Jupyter(tmp_path_factory.mktemp("jupyter"), PREFIX) as jupyter:
        jupyter.install("bash", "bash", "-m", "bash_kernel")
        yield jupyter.start()


@pytest.fixture(scope="module")
def execd(tmp_path_factory, jupyter):
    directory = tmp_path_factory.mktemp("execd")
    with execd_for(directory, jupyter_url=jupyter.url, JUPYTER_PORT=str(jupyter.port)) as execd:
        yield execd


def test_the_default_context_keeps_its_state(execd):
    first = execd.codes.run("import sys; x = 6; print('a\\n\\nb'); print('e', file=sys.stderr, end='')")
    assert "".join(message.text for message in first.logs.stdout) == "a\n\nb\n"
    assert [message.text for message in first.logs.stderr] == ["e"]
    assert (first.result, first.execution_count) == ([], None)
    second = execd.codes.run("x * 7")
    assert (second.id, second.result[0].text) == (first.id, "42")
    assert execd.codes.run("x").execution_count == second.execution_count + 1
    assert first.id in [context.id for context in execd.codes.list_contexts("python")]


def test_the_async_sdk(execd):
    async def run():
        config = ConnectionConfig(domain=execd.http.base_url.netloc.decode(), api_key=TOKEN)
        async with await Sandbox.connect("local", connection_config=config) as sandbox:
            interpreter = await CodeInterpreter.create(sandbox, skip_health_check=True)
            return await interpreter.codes.run("print('a\\u2028b\\x85€😀', end='')")

    assert asyncio.run(run()).logs.stdout[0].text == "a\u2028b\x85€😀"


def test_the_order_of_events(execd):
    events = execd.events("print(1); 2")
    assert kinds(events)[-3:] == ["execution_count", "result", "execution_complete"]
    assert (kinds(events)[0], text(events)) == ("init", "1\n")
    assert results(events) == [{"text": "2", "text/plain": "2"}]
    events = execd.events("1 / 0")
    assert kinds(events) == ["init", "error", "execution_complete"]
    assert events[1]["error"]["ename"] == "ZeroDivisionError" and events[1]["error"]["traceback"]


def test_a_cell_right_after_a_failure_runs(execd):
    for number in range(20):
        assert execd.codes.run("missing").error.name == "NameError"
        assert execd.value(f"{number}") == f"{number}"


def test_input_fails_at_once(execd):
    assert execd.codes.run("input()").error.name == "StdinNotImplementedError"


def test_help_for_a_pager_is_a_result(execd):
    assert "number of items" in execd.value("len?")


def test_a_figure_arrives_as_a_png_after_the_value(execd):
    value, figure = results(execd.events("import matplotlib.pyplot as plt; plt.plot([1, 4]); plt.show(); 7"))
    assert value["text"] == "7"
    assert base64.b64decode(figure["image/png"]).startswith(b"\x89PNG")
    assert execd.value("display('shown'); 'value'") == "'value'"


def test_displays_pass_through_whole_and_updated(execd):
    bundle = {"application/json": {"z": 10**30, "a": [None]}, "text/html": "<b>€</b>" * 100_000}
    code = f"display({bundle!r}, raw=True); display('old', display_id=True).update('new'); 1 / 0"
    shown, updated = results(execd.events(code))
    assert json.dumps(shown) == json.dumps(bundle)
    assert updated["text"] == "'new'"


def test_contexts_are_separate_and_end_with_their_kernels(execd, jupyter):
    one, two = execd.codes.create_context("python"), execd.codes.create_context("python")
    execd.codes.run("mine = 1", context=one)
    assert execd.codes.run("mine", context=two).error.name == "NameError"
    assert execd.value("mine", context=one) == "1"
    assert execd.codes.get_context(one.id) == one
    assert jupyter.sessions()[one.id]["connections"] == 1

    execd.codes.delete_context(one.id)
    assert one.id not in jupyter.sessions()
    for method in "GET", "DELETE":
        assert_refused(
            execd.http.request(method, f"/code/contexts/{one.id}"), 404, "CONTEXT_NOT_FOUND", one.id
        )
    assert_refused(execd.post("1", id=one.id), 500, "RUNTIME_ERROR", f"{one.id} not found")

    with execd.stream(SLEEP, id=two.id) as events:
        read_to(events, "stdout")
        execd.codes.delete_context(two.id)
        assert_failed(events, "ContextDeleted", "deleted")


def test_bash_and_deleting_by_language(execd, jupyter):
    python = execd.codes.run("1").id
    with ThreadPoolExecutor() as pool:
        ids = {events[0]["text"] for events in pool.map(lambda _: execd.events("A=1", "bash"), range(3))}
    assert [context.id for context in execd.codes.list_contexts("bash")] == list(ids)
    assert text(execd.events("echo ${A-unset}", "bash")).strip() == "1"
    assert execd.codes.run("(exit 3)", language="bash").error.value == "3"
    with execd.stream("echo asleep; sleep 600", "bash") as events:
        read_to(events, "stdout")
        execd.codes.interrupt(*ids)
        assert read_to(events, "error")["error"]["ename"] == "KeyboardInterrupt"

    execd.codes.delete_contexts("bash")
    assert not ids & jupyter.sessions().keys()
    assert execd.http.get("/code/contexts").json() == [{"id": python, "language": "python"}]
    assert text(execd.events("echo ${A-unset}", "bash")).strip() == "unset"


@pytest.mark.parametrize(("language", "code"), [("python", "import os; print(os.getcwd())"), ("bash", "pwd")])
def test_cwd_is_expanded_created_and_stays_text(execd, language, code):
    name = 'new/it\'s "a"\t`touch x` € \\'
    context = execd.http.post("/code/context", json={"language": language, "cwd": f"~/{name}"}).json()
    assert context["cwd"] == str(execd.directory / name)
    assert text(execd.events(code, language, id=context["id"])).strip() == context["cwd"]


def test_a_busy_context_refuses_and_an_interrupt_keeps_its_state(execd):
    with execd.stream(f"kept = 5; {SLEEP}") as events:
        context = next(events)["text"]
        read_to(events, "stdout")
        error = execd.codes.run("kept = 0").error
        assert error.name == "ContextBusy" and "session is busy" in error.value
        execd.codes.interrupt(context)
        rest = list(events)
    assert kinds(rest)[-2:] == ["error", "execution_complete"]
    assert rest[-2]["error"]["ename"] == "KeyboardInterrupt"
    execd.codes.interrupt(context)
    assert execd.value("kept") == "5"


def test_an_interrupt_right_after_init_works(execd):
    for _ in range(10):
        with execd.stream(SLEEP) as events:
            execd.codes.interrupt(next(events)["text"])
            assert read_to(events, "error")["error"]["ename"] == "KeyboardInterrupt"
            assert kinds(events)[-1] == "execution_complete"


def test_a_cell_outlives_its_client(execd, tmp_path):
    code = (
        f"import os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(.01)\nprint('old'); done = 1"
    )
    with execd.stream(code) as events:
        next(events)
    assert_failed(execd.events("1"), "ContextBusy", "session is busy")
    (tmp_path / "go").touch()
    eventually("the cell ends", lambda: execd.codes.run("1").error is None)
    events = execd.events("done")
    assert (text(events), results(events)[0]["text"]) == ("", "1")


def test_one_huge_print_arrives_whole_in_bounded_memory(execd):
    line, before = "x" * 997 + '"€\n', execd.peak_memory()
    events = execd.events(f"print({line!r} * 30_000, end='')")
    assert text(events) == line * 30_000
    assert all(event["text"].endswith("\n") for event in events if event["type"] == "stdout")
    assert execd.peak_memory() - before < 15e6


def test_a_long_cell(execd):
    assert execd.value(f"len('{'x' * 1_000_000}')") == "1000000"


def test_bad_requests(execd):
    def create(**body):
        return execd.http.post("/code/context", json=body)

    assert_refused(execd.post(""), 400, "INVALID_REQUEST_BODY", "code is empty")
    assert_refused(execd.post("1", language=3), 400, "INVALID_REQUEST_BODY", "context.language")
    for reply in execd.post("1", "Python"), create(language="Python"):
        assert_refused(reply, 500, "RUNTIME_ERROR", '"Python": Jupyter has kernels for {"bash", "python"}')
    assert_refused(create(), 400, "INVALID_REQUEST_BODY", "language")
    assert_refused(create(language="sql"), 400, "INVALID_REQUEST_BODY", "has no contexts")
    for variable in "$NO_SUCH", "$JUPYTER_TOKEN":
        assert_refused(create(language="python", cwd=f"~/{variable}"), 400, "INVALID_REQUEST_BODY", variable)
    (execd.directory / "file").touch()
    assert_refused(create(language="python", cwd="~/file/d"), 400, "INVALID_REQUEST_BODY", "Not a directory")
    assert_refused(execd.http.delete("/code"), 400, "MISSING_QUERY", "id")
    assert_refused(execd.http.delete("/code/contexts"), 400, "MISSING_QUERY", "language")
    assert_refused(execd.http.delete("/code?id=nothing"), 500, "RUNTIME_ERROR", "nothing")


def test_shell_command_languages(execd):
    assert text(execd.events("echo hi", "command", id="ignored")) == "hi\n"
    assert execd.events("exit 3", "command")[-1]["error"]["evalue"] == "3"
    assert '"hi\\n"' in execd.http.post("/code", json={"code": "echo hi"}).text
    with execd.stream("sleep 600", "command") as events:
        execd.codes.interrupt(next(events)["text"])
        assert_failed(events, "CommandExecError", "-1")


def test_shell_command_in_the_background(execd):
    events = execd.events("echo hi", "background-command")
    assert kinds(events) == ["init", "execution_complete"]
    logs = f"/command/{events[0]['text']}/logs"
    eventually("the output is logged", lambda: execd.http.get(logs).text == "hi\n")


def test_shell_command_route_interrupts_a_context(execd):
    with execd.stream(SLEEP) as events:
        assert execd.http.delete("/command", params={"id": next(events)["text"]}).status_code == 200
        assert read_to(events, "error")["error"]["ename"] == "KeyboardInterrupt"


def test_shell_command_health_check_of_the_sdk(execd):
    assert CodeInterpreterSync.create(execd.sandbox).codes.run("'ready'", language="python").id


def test_cleared_displays_are_not_results(execd):
    start = "from IPython.display import clear_output\n"
    for code, shown in [
        ("for frame in range(5): clear_output(wait=True); display(frame)", ["4"]),
        ("display(1); clear_output(); display(2); display(3)", ["2", "3"]),
        ("display(1); clear_output(wait=True)", ["1"]),
    ]:
        assert [result["text"] for result in results(execd.events(start + code))] == shown
