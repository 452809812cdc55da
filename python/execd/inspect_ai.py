"""A sandbox provider for Inspect AI: `Task(..., sandbox=("execd", "python:3.12"))`."""

import errno
import os
import posixpath
import secrets
import shlex
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from ._asyncio_transport import AsyncioTransport
from ._session import AsyncSession
from ._shared_daemon import shared_daemon
from .errors import SessionEndedError, SessionNotFoundError, UnreachableError
from .models import RunResult

_CANNOT_EXECUTE = 126
_FILE_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EROFS, errno.ENOSPC)
# What runs as root ahead of the user's command must not be found on the image's PATH.
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_SU = "/bin/su"


class ExecdConfig(BaseModel, frozen=True, extra="allow"):
    """The arguments of `Daemon.create`, such as `ExecdConfig(image="python:3.12", share_net=False)`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


@sandboxenv(name="execd")
class ExecdSandbox(SandboxEnvironment):
    """One session for each sample."""

    def __init__(self, session: AsyncSession, uid: str) -> None:
        super().__init__()
        self.session = session
        self._uid = uid

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ExecdConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, str | ExecdConfig):
            raise ValueError(
                'execd needs an image, as in sandbox=("execd", "python:3.12"), or an ExecdConfig'
            )
        options: dict[str, Any] = {"image": config} if isinstance(config, str) else config.model_dump()
        session = await (await shared_daemon(AsyncioTransport())).create(**options)
        try:
            return {"default": cls(session, (await session.run("id -u", check=True)).stdout.strip())}
        except BaseException:
            await session.delete()
            raise

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(ExecdSandbox).session.__aexit__()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        result = await self._run(
            cmd, input, user, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, cwd, env, timeout
        )
        if result.reason == "timeout":
            message = f"the command timed out after {timeout} s"
            raise SandboxTimeoutError(message, result.stdout + result.stderr, reason="command")
        if result.exit_code == _CANNOT_EXECUTE and f"{cmd[0]}: {os.strerror(errno.EACCES)}" in result.stderr:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        script = f'PATH={_SYSTEM_PATH} LC_ALL=C; export LC_ALL; mkdir -p -- "$2" && cat >"$1"'
        command = ["/bin/sh", "-c", script, "sh", file, posixpath.dirname(file) or "."]
        _check_file(
            await self._run(command, contents, user, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE), file
        )

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        script = f'PATH={_SYSTEM_PATH} LC_ALL=C head -c {limit + 1} -- "$1"'
        result = await self._run(["/bin/sh", "-c", script, "sh", file], None, user, limit + 1)
        _check_file(result, file)
        if len(result.stdout_bytes) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return result.stdout_bytes.decode() if text else result.stdout_bytes

    async def _run(
        self,
        command: list[str],
        stdin: str | bytes | None,
        user: str | None,
        max_output_bytes: int,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout: int | None = None,
    ) -> RunResult:
        try:
            # The subshell keeps the session's shell as it was, and `exec` passes over its builtins.
            code = f"exec {shlex.join(await self._as_user(user, command))}"
            if cwd:
                code = f"cd -- {shlex.quote(cwd)} && {code}"
            if stdin:
                # A run's own `stdin` is text, and has to fit in a request.
                path = f"/tmp/.execd-stdin-{secrets.token_hex(8)}"
                await self.session.files.write(path, stdin, mode=0o600)
                code = f"exec <{path}; PATH={_SYSTEM_PATH} rm {path}; {code}"
            return await self.session.run(
                f"({code})",
                envs=env or {},
                timeout_seconds=timeout or 0,
                separate_stderr=True,
                max_output_bytes=max_output_bytes,
            )
        except (SessionEndedError, SessionNotFoundError, UnreachableError) as error:
            raise SandboxUnavailableError(str(error)) from error

    async def _as_user(self, user: str | None, command: list[str]) -> list[str]:
        if user is None or user == self._uid or (user, self._uid) == ("root", "0"):
            return command
        passwd = await self.session.run(f"PATH={_SYSTEM_PATH} cat /etc/passwd")
        accounts = (line.split(":") for line in passwd.stdout.splitlines())
        account = next((fields for fields in accounts if user in fields[:3:2] and len(fields) > 2), None)
        if account is None:
            raise SandboxUserUnsupportedError(f"the sandbox has no user {user}")
        name, _, uid, *_ = account
        if uid == self._uid:
            return command
        if self._uid != "0":
            raise SandboxUserUnsupportedError(f"only a session with uid 0 can run commands as {user}")
        # su may replace PATH.
        keep_path = 'PATH=$1; shift; exec "$@"'
        switch = f'exec {_SU} -s /bin/sh -c {shlex.quote(keep_path)} -- {shlex.quote(name)} sh "$PATH" "$@"'
        return ["/bin/sh", "-c", switch, "sh", *command]


def _check_file(result: RunResult, file: str) -> None:
    if result.exit_code != 0:
        cause = result.stderr.strip()
        number = next((number for number in _FILE_ERRORS if cause.endswith(os.strerror(number))), errno.EIO)
        raise OSError(number, cause or result.error, file)
