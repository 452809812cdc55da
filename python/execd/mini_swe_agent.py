"""An environment for mini-swe-agent: `environment_class: execd.mini_swe_agent.ExecdEnvironment`."""

import contextlib
import os
import platform
import shlex
from typing import Any, Protocol, Unpack

from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from ._blocking_transport import BlockingTransport
from ._shared_daemon import shared_daemon
from ._sync import Daemon, Session
from ._transport import finish
from .errors import ExecdError
from .options import CreateOptions

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class DaemonOrFleet(Protocol):
    def create(self, **options: Unpack[CreateOptions]) -> Session: ...


class ExecdEnvironmentConfig(BaseModel, extra="forbid"):
    """Apart from `session`, these mean what they do for the Docker environment."""

    image: str
    cwd: str = ""
    """By default the image's own."""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: int = 30
    interpreter: list[str] = ["bash", "-lc"]
    session: dict[str, Any] = {}
    """More arguments for `Daemon.create`."""


class ExecdEnvironment:
    """One session on a task's image. `session` gives its patch, checkpoints and forks."""

    def __init__(self, *, daemon: DaemonOrFleet | None = None, **config: Any) -> None:
        self.config = ExecdEnvironmentConfig(**config)
        daemon = daemon or Daemon(finish(shared_daemon(BlockingTransport())))
        self.session = daemon.create(image=self.config.image, **self.config.session)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        forwarded = {name: os.environ[name] for name in self.config.forward_env if name in os.environ}
        timeout = timeout or self.config.timeout
        code = shlex.join([*self.config.interpreter, action.get("command", "")])
        if cwd := cwd or self.config.cwd:
            code = f"(cd -- {shlex.quote(cwd)} && exec {code})"
        result = self.session.run(code, envs=forwarded | self.config.env, timeout_seconds=timeout)
        first_line, _, submission = result.stdout.lstrip().partition("\n")
        if first_line.strip() == _SUBMIT and result.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        failure = (
            f"The command timed out after {timeout} seconds" if result.reason == "timeout" else result.error
        )
        return {"output": result.stdout, "returncode": result.exit_code, "exception_info": failure or ""}

    def get_template_vars(self, **variables: Any) -> dict[str, Any]:
        return self.config.model_dump() | platform.uname()._asdict() | variables

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        return {
            "info": {"config": {"environment": self.config.model_dump(mode="json"), "environment_type": kind}}
        }

    def cleanup(self) -> None:
        self.session.__exit__()

    def __del__(self) -> None:
        # mini-swe-agent's runners never call `cleanup`. The daemon may have ended first.
        with contextlib.suppress(AttributeError, ExecdError):
            self.cleanup()
