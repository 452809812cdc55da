"""One isolated session."""

import contextlib
import functools
from collections.abc import Mapping
from typing import BinaryIO, Self, Unpack

from . import _routes
from ._arguments import checked
from ._client import Client, Response
from ._files import AsyncFiles
from ._local_files import save
from ._network import AsyncNetwork
from ._runs import MAX_OUTPUT_BYTES, AsyncRun, Code, check_output_cap, collect, follow, run_request
from ._streams import AsyncWatch, Events
from .errors import SessionNotFoundError
from .models import Change, Checkpoint, CommitReport, Log, RunResult, RunStatus, SessionInfo
from .options import CommitOptions, Filters, ForkOptions, RunOptions, StrPath

_CURSOR_HEADER = "EXECD-ISOLATED-TAIL-CURSOR"
_MAX_POLL_SECONDS = 0.5


class AsyncSession:
    """A shell in its own sandbox. Leaving its `with` block deletes it. It can be pickled, with its token."""

    def __init__(self, client: Client, session_id: str) -> None:
        self._client = client
        self.id = session_id

    def __repr__(self) -> str:
        return f"<session {self.id} at {self.url}>"

    @property
    def url(self) -> str:
        """Its daemon's."""
        return self._client.url

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(
            self._client, self.id, functools.partial(self.run, check=True, separate_stderr=True)
        )

    @property
    def network(self) -> AsyncNetwork:
        return AsyncNetwork(self._client, self.id)

    def proxy(self, port: int) -> tuple[str, dict[str, str]]:
        """The URL and headers by which an HTTP or WebSocket client reaches `port` inside the session."""
        return f"{self.url}{_routes.GET_SESSION.path.format(self.id)}/proxy/{port}", dict(
            self._client.headers
        )

    async def info(self) -> SessionInfo:
        return SessionInfo.model_validate(await self._client.call(_routes.GET_SESSION, self.id))

    async def delete(self, *, purge: bool = False) -> None:
        """Ends it and all that runs in it. `purge` also removes layers that would be retained."""
        await self._client.call(_routes.DELETE_SESSION, self.id, query={"purge": purge or None})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(SessionNotFoundError):
            await self.delete()

    async def run(
        self,
        code: Code,
        *,
        check: bool = False,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Runs code in the session's shell, whose state carries over. Cancelling the call stops the run.

        Each stream keeps its last `max_output_bytes`. With `check`, a failure raises `RunFailedError`.
        """
        check_output_cap(max_output_bytes)
        return await collect(await self.stream(code, **options), check, max_output_bytes)

    async def stream(self, code: Code, **options: Unpack[RunOptions]) -> AsyncRun:
        """Starts a run whose output can be read as it comes."""
        body = {**run_request(code, options), "encoding": "base64"}
        return await follow(await self._client.open(_routes.RUN, self.id, body=body), self.id)

    async def start(self, code: Code, **options: Unpack[RunOptions]) -> str:
        """Starts a run in the background, in a copy of the shell, and returns its id."""
        body = {**run_request(code, options), "background": True}
        if body.get("timeout_seconds"):
            raise ValueError(
                "a background run has no timeout_seconds: call stop(), or use `timeout` in the code"
            )
        return str((await self._client.call(_routes.RUN, self.id, body=body))["run_id"])

    async def status(self, run_id: str) -> RunStatus:
        return RunStatus.model_validate(await self._client.call(_routes.GET_RUN, self.id, run_id))

    async def wait(self, run_id: str) -> RunStatus:
        """Waits for a background run to end."""
        delay = 0.005
        while (status := await self.status(run_id)).running:
            await self._client.transport.sleep(delay)
            delay = min(2 * delay, _MAX_POLL_SECONDS)
        return status

    async def logs(self, run_id: str, cursor: int = 0) -> Log:
        """A background run's output so far, from the byte `cursor`."""
        response = await self._client.open(_routes.RUN_LOGS, self.id, run_id, query={"cursor": cursor})
        return Log(await response.read_all(), int(response.headers[_CURSOR_HEADER]))

    async def stop(self, run_id: str) -> None:
        """Stops a run and all that it started."""
        await self._client.call(_routes.STOP_RUN, self.id, run_id)

    async def changes(self, **filters: Unpack[Filters]) -> list[Change]:
        reply = await self._client.call(_routes.CHANGES, self.id, query=checked(Filters, filters))
        return [Change.model_validate(change) for change in reply["changes"]]

    async def watch(self, path: StrPath | None = None) -> AsyncWatch:
        """Follows the changes to the overlay at `path`. None that come after this call go unreported."""
        events = Events(await self._client.open(_routes.WATCH, self.id, query={"path": path}))
        await events.first()
        return AsyncWatch(events)

    async def patch(self, **filters: Unpack[Filters]) -> str:
        """The changes, for `git apply`. Encode it with `errors="surrogateescape"` if files are not UTF-8."""
        response = await self._open_diff("patch", filters)
        return (await response.read_all()).decode(errors="surrogateescape")

    async def diff(self, archive: StrPath | BinaryIO, **filters: Unpack[Filters]) -> None:
        """Writes the changes as a tar.gz that is an OCI image layer."""
        await save(await self._open_diff("tar", filters), archive)

    async def commit(self, **options: Unpack[CommitOptions]) -> CommitReport:
        """Writes the changes to the workspace, all or nothing."""
        body = checked(CommitOptions, options)
        query = {name: body.pop(name) for name in _routes.COMMIT.parameters if name in body}
        return CommitReport.model_validate(
            await self._client.call(_routes.COMMIT, self.id, query=query, body=body)
        )

    async def refresh(self) -> None:
        """Shows the session the edits that were made to its workspace from outside the daemon."""
        await self._client.call(_routes.REFRESH, self.id)

    async def checkpoint(self) -> str:
        """Saves the files and the shell's state until the session ends, and returns the checkpoint's id."""
        return str((await self._client.call(_routes.CREATE_CHECKPOINT, self.id))["checkpoint_id"])

    async def checkpoints(self) -> list[Checkpoint]:
        reply = await self._client.call(_routes.LIST_CHECKPOINTS, self.id)
        return [Checkpoint.model_validate(checkpoint) for checkpoint in reply["checkpoints"]]

    async def delete_checkpoint(self, checkpoint_id: str) -> None:
        await self._client.call(_routes.DELETE_CHECKPOINT, self.id, checkpoint_id)

    async def rollback(self, checkpoint_id: str) -> None:
        """Goes back to a checkpoint, and kills every process."""
        await self._client.call(_routes.ROLLBACK, self.id, body={"checkpoint_id": checkpoint_id})

    async def reset(self) -> None:
        """Starts afresh under the same id."""
        await self._client.call(_routes.RESET, self.id)

    async def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> "AsyncForks":
        """Makes copies of the present state, or of `checkpoint_id`. They outlive this session."""
        body = {"count": count, **checked(ForkOptions, options)}
        reply = await self._client.call(_routes.FORK, self.id, body=body)
        return AsyncForks(AsyncSession(self._client, fork["session_id"]) for fork in reply["sessions"])

    async def snapshot(self, name: str | None = None, *, checkpoint_id: str | None = None) -> str:
        """Saves the files and the shell's state for good, and returns the snapshot's id."""
        body = {"name": name, "checkpoint_id": checkpoint_id}
        return str((await self._client.call(_routes.CREATE_SNAPSHOT, self.id, body=body))["snapshot_id"])

    async def _open_diff(self, form: str, filters: Mapping[str, object]) -> Response:
        query = {"format": form, **checked(Filters, filters)}
        return await self._client.open(_routes.DIFF, self.id, query=query)


class AsyncForks(list[AsyncSession]):
    """A list of sessions. Leaving its `with` block deletes them."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for fork in self:
            await fork.__aexit__()
