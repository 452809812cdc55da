import pytest
import yaml

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff"
PREPARE = """
mkdir /testbed && cd /testbed && git init -q
echo 'def add(a, b): return a - b' >calc.py && git add calc.py
"""


@pytest.fixture(autouse=True)
def private_settings(tmp_path, monkeypatch):
    """mini-swe-agent makes and reads this directory as it is imported."""
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))


def test_a_scripted_model_solves_a_task_under_the_stock_swe_bench_settings(as_default_daemon, daemon, debian):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_path
    from minisweagent.environments import get_environment
    from minisweagent.models.test_models import DeterministicModel, make_output

    config = yaml.safe_load(get_config_path("swebench.yaml").read_text())
    chosen = {"environment_class": "execd.mini_swe_agent.ExecdEnvironment", "image": debian}
    environment = get_environment(config["environment"] | chosen)
    environment.session.run(PREPARE, check=True)
    test = "python3 -Bc 'import calc; assert calc.add(2, 3) == 5'"
    commands = [test, "sed -i 's/a - b/a + b/' calc.py", test, SUBMIT]
    model = DeterministicModel(outputs=[make_output("", [{"command": command}], 0) for command in commands])
    agent = DefaultAgent(model, environment, **config["agent"])

    outcome = agent.run("add subtracts")
    assert outcome["exit_status"] == "Submitted"
    assert "+def add(a, b): return a + b\n" in outcome["submission"]
    observations = [message["content"] for message in agent.messages[3::2]]
    assert "AssertionError" in observations[0] and "<returncode>0" in observations[2]
    assert agent.serialize()["info"]["config"]["environment"]["image"] == debian
    environment.cleanup()
    assert environment.session.id not in [session.session_id for session in daemon.sessions()]


def test_a_timeout_is_an_observation_and_a_misspelt_setting_an_error(daemon, busybox):
    from execd.mini_swe_agent import ExecdEnvironment

    environment = ExecdEnvironment(daemon=daemon, image=busybox, interpreter=["sh", "-c"], timeout=1)
    output = environment.execute({"command": "sleep 987"})
    assert (output["returncode"], output["exception_info"]) == (-1, "The command timed out after 1 seconds")
    with pytest.raises(ValueError, match="time_out"):
        ExecdEnvironment(daemon=daemon, image=busybox, time_out=1)
