"""A run in the foreground: its output as it comes, or collected."""

import base64
import codecs
import contextlib
import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from . import _routes
from ._arguments import checked
from ._client import Client, Response
from ._streams import AsyncStream, Events
from .errors import ExecdError, RunFailedError, SessionEndedError
from .models import Output, RunResult
from .options import RunOptions, StrPath

MAX_OUTPUT_BYTES = 16 << 20
_STOP_TIMEOUT_SECONDS = 5
_FAILURE_OUTPUT_CHARACTERS = 2000
_Decoder = codecs.getincrementaldecoder("utf-8")

Code = str | Sequence[StrPath]
"""Shell code, or a program and its arguments, which are quoted for the shell."""


def run_request(code: Code, options: Mapping[str, object]) -> dict[str, Any]:
    if not isinstance(code, str):
        if not isinstance(code, Sequence) or not all(isinstance(word, str | os.PathLike) for word in code):
            raise TypeError(f"code must be a string, or a list of strings and paths, not {code!r}")
        code = shlex.join(os.fspath(word) for word in code)
    return {"code": code, **checked(RunOptions, options)}


def check_output_cap(max_output_bytes: int) -> None:
    if max_output_bytes < 0:
        raise ValueError(f"max_output_bytes must be at least 0, not {max_output_bytes}")


class AsyncRun(AsyncStream[Output]):
    """A run's output. Closing it before the end stops the run."""

    def __init__(self, client: Client, events: Events, session_id: str, run_id: str) -> None:
        super().__init__(events)
        self.id = run_id
        self._client = client
        self._session_id = session_id
        self._decoders = {"stdout": _Decoder("replace"), "stderr": _Decoder("replace")}
        self._result: RunResult | None = None

    @property
    def result(self) -> RunResult:
        """How the run ended. It holds no output."""
        if self._result is None:
            raise RuntimeError("the run's output has not been read to its end")
        return self._result

    def _item(self, event: dict[str, Any]) -> Output | None:
        kind = event["type"]
        if kind in self._decoders:
            text = event["text"]
            data = base64.b64decode(text) if event.get("encoding") == "base64" else text.encode()
            return Output(kind, data, self._decoders[kind].decode(data))
        if not self._is_open:
            self._result = self._read_ending(event)
        return None

    def _read_ending(self, event: dict[str, Any]) -> RunResult:
        failure = event.get("error")
        error = failure["evalue"] if failure and failure["ename"] != "ExitError" else None
        # As an exit code, this would look like a verdict on the code that ran.
        if error == "session terminated":
            raise SessionEndedError(f"the session {self._session_id} ended during the run")
        return RunResult(
            run_id=self.id,
            exit_code=event["exit_code"],
            reason=event.get("reason"),
            error=error,
            started_at=datetime.fromisoformat(event["started_at"]),
            finished_at=datetime.fromisoformat(event["finished_at"]),
        )

    async def close(self) -> None:
        is_running = self._is_open
        await super().close()
        if is_running:
            # Hanging up stops it too, but a run that came before it had ended would get a separate shell.
            with contextlib.suppress(ExecdError):
                await self._client.call(
                    _routes.STOP_RUN, self._session_id, self.id, timeout=_STOP_TIMEOUT_SECONDS
                )


async def follow(response: Response, session_id: str = "") -> AsyncRun:
    events = Events(response)
    init = await events.first()
    return AsyncRun(response.client, events, init.get("session_id", session_id), init["text"])


async def collect(run: AsyncRun, check: bool, max_output_bytes: int) -> RunResult:
    kept = {"stdout": bytearray(), "stderr": bytearray()}
    truncated = 0
    async with run:
        async for output in run:
            buffer = kept[output.stream]
            buffer += output.data
            if (excess := len(buffer) - max_output_bytes) > 0:
                del buffer[:excess]
                truncated += excess
    result = dataclasses.replace(
        run.result,
        stdout_bytes=bytes(kept["stdout"]),
        stderr_bytes=bytes(kept["stderr"]),
        truncated_bytes=truncated,
    )
    if check and result.exit_code != 0:
        cause = result.reason or result.error or f"exit code {result.exit_code}"
        ending = (result.stdout + result.stderr)[-_FAILURE_OUTPUT_CHARACTERS:]
        raise RunFailedError(f"the run failed ({cause})\n{ending}".rstrip(), result.exit_code)
    return result
