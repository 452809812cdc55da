"""Inspect's own checks of a sandbox provider, and a whole evaluation."""

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from execd.inspect_ai import ExecdConfig, ExecdSandbox

pytestmark = pytest.mark.anyio
# File modes do not bind root, which the checks that add a user need.
AS_A_USER = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
}


@pytest.fixture
async def sandbox_env(request, as_default_daemon, debian, tmp_path):
    config = ExecdConfig(image=debian)
    if request.node.originalname in AS_A_USER:
        config = ExecdConfig(image=debian, uid=1000, workspace={"path": str(tmp_path), "map_owner": True})
    environments = await ExecdSandbox.sample_init("self-check", config, {})
    yield environments["default"]
    await ExecdSandbox.sample_cleanup("self-check", config, environments, False)


def test_an_evaluation_finds_the_provider_by_name(as_default_daemon, daemon, debian, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def answer(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        else:
            output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat secret"})
        # Without it the mock model would download a tokenizer.
        output.usage = ModelUsage()
        return output

    sample = Sample(
        "What is the secret?", target="swordfish!", files={"secret": "swordfish"}, setup="printf ! >>secret"
    )
    task = inspect_ai.Task(
        [sample], solver=[use_tools(bash()), generate()], scorer=includes(), sandbox=("execd", debian)
    )
    before = daemon.sessions()
    [log] = inspect_ai.eval(
        task, get_model("mockllm/model", custom_outputs=answer), log_dir=str(tmp_path), display="none"
    )
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert len(daemon.sessions()) == len(before)


async def test_with_no_url_a_private_daemon_serves_a_config_read_from_a_log(workspace):
    (workspace / "file").write_text("content")
    spec = SandboxEnvironmentSpec("execd", ExecdConfig(workspace=str(workspace), uid=1000))
    config = SandboxEnvironmentSpec.model_validate_json(spec.model_dump_json()).config
    assert {config} == {spec.config}
    environments = await ExecdSandbox.sample_init("task", config, {})
    assert (await environments["default"].exec(["cat", "file"], user="1000")).stdout == "content"
    with pytest.raises(SandboxUserUnsupportedError, match="only a session with uid 0"):
        await environments["default"].exec(["true"], user="root")
    await ExecdSandbox.sample_cleanup("task", config, environments, False)
    with pytest.raises(SandboxUnavailableError):
        await environments["default"].exec(["true"])
