"""The code-interpreter SDK, against an image that runs Jupyter as OpenSandbox's does."""

from datetime import timedelta

from code_interpreter import CodeInterpreterSync
from code_support import PATIENCE

from .conftest import output


def test_cells_run_in_the_sandboxs_own_jupyter(server):
    with server.create("jupyter", entrypoint=["/opt/jupyter/start"]) as sandbox:
        interpreter = CodeInterpreterSync.create(sandbox, ready_timeout=timedelta(seconds=PATIENCE))
        codes = interpreter.codes
        context = codes.create_context("python")
        sandbox.files.write_file("/tmp/number", "21")
        first = codes.run("n = int(open('/tmp/number').read()); print('read')", context=context)
        assert (first.error, [line.text for line in first.logs.stdout]) == (None, ["read\n"])
        second = codes.run(
            "open('/tmp/twice', 'w', buffering=1).write(f'{2 * n}\\n'); 2 * n", context=context
        )
        assert second.result[0].text == "42"
        assert output(sandbox.commands.run("cat /tmp/twice")) == "42\n"
        assert codes.run("1 / 0", context=context).error.name == "ZeroDivisionError"
        assert [each.id for each in codes.list_contexts("python")] == [context.id]

        with server.create() as other:
            assert (
                CodeInterpreterSync.create(other, skip_health_check=True).codes.list_contexts("python") == []
            )
        codes.delete_context(context.id)
        assert codes.list_contexts("python") == []
