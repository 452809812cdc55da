"""One daemon: its sessions, images and snapshots."""

import os
from collections.abc import Mapping
from typing import Self, Unpack

from . import _routes
from ._arguments import checked
from ._client import Client
from ._images import AsyncImages, AsyncSnapshots
from ._local import DaemonProcess, Setting
from ._runs import MAX_OUTPUT_BYTES, Code, check_output_cap, collect, follow, run_request
from ._session import AsyncSession
from ._tls import CaFile, read_authorities
from ._transport import CONNECT_TIMEOUT_SECONDS, Transport
from .errors import ProtocolError
from .models import Capabilities, RunResult, SessionBrief
from .options import CreateOptions, RunOptions


class AsyncDaemon:
    """Leaving its `with` block closes it. A pickled copy reaches the same daemon, but cannot stop it."""

    def __init__(self, client: Client, process: DaemonProcess | None = None) -> None:
        self._client = client
        self._process = process
        self.images = AsyncImages(client)
        self.snapshots = AsyncSnapshots(client)

    def __repr__(self) -> str:
        return f"<daemon at {self.url}>"

    def __reduce__(self) -> tuple[type[Self], tuple[Client]]:
        return type(self), (self._client,)

    @property
    def url(self) -> str:
        return self._client.url

    @property
    def token(self) -> str | None:
        return self._client.token

    async def capabilities(self) -> Capabilities:
        """What works on its host."""
        reply = await self._client.call(_routes.CAPABILITIES, timeout=CONNECT_TIMEOUT_SECONDS)
        if not isinstance(reply, dict) or "available" not in reply:
            raise ProtocolError(f"{self.url} does not answer as execd does")
        return Capabilities.model_validate(reply)

    async def create(self, **options: Unpack[CreateOptions]) -> AsyncSession:
        """Starts a session on a `workspace`, an `image` or a `snapshot_id`. A missing image is pulled."""
        body = checked(CreateOptions, options)
        return self.session((await self._client.call(_routes.CREATE_SESSION, body=body))["session_id"])

    def session(self, session_id: str) -> AsyncSession:
        """A handle on a session that exists."""
        return AsyncSession(self._client, session_id)

    async def sessions(
        self, *, labels: Mapping[str, str | None] | None = None, all: bool = False
    ) -> list[SessionBrief]:
        """Those with all of `labels`, in which `None` is any value. `all` adds the retained ones."""
        query: dict[str, object] = {"all": True} if all else {}
        if labels:
            query["label"] = [key if value is None else f"{key}={value}" for key, value in labels.items()]
        reply = await self._client.call(_routes.LIST_SESSIONS, query=query)
        return [SessionBrief.model_validate(session) for session in reply["sessions"]]

    async def run_once(
        self,
        code: Code,
        session: CreateOptions,
        *,
        check: bool = False,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Creates a session, runs code in it and deletes it, in one request."""
        check_output_cap(max_output_bytes)
        body = {
            **run_request(code, options),
            "encoding": "base64",
            "session": checked(CreateOptions, session),
        }
        run = await follow(await self._client.open(_routes.RUN_ONCE, body=body))
        return await collect(run, check, max_output_bytes)

    async def close(self) -> None:
        """Stops a local daemon, with its sessions. Any other goes on, and so do its sessions."""
        self._client.transport.forget(self.url)
        if self._process:
            await self._client.transport.offload(self._process.stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def connect(
    transport: Transport, url: str | None, token: str | None, ca_file: CaFile | None = None
) -> AsyncDaemon:
    if url is None:
        url = os.getenv("EXECD_URL") or f"http://127.0.0.1:{os.getenv('EXECD_PORT') or 44772}"
    client = Client(transport, url, os.getenv("EXECD_ACCESS_TOKEN") if token is None else token)
    if client.url.startswith("https://") and (path := ca_file or os.getenv("EXECD_CA_FILE")):
        transport.authorities = await transport.offload(lambda: read_authorities(path))
    daemon = AsyncDaemon(client)
    # This tells another kind of server from an old daemon.
    await daemon.capabilities()
    await client.read_api()
    return daemon


async def local(transport: Transport, settings: Mapping[str, Setting]) -> AsyncDaemon:
    process = await transport.offload(lambda: DaemonProcess(settings))
    try:
        # With an editable install, the program on PATH may be older than this package.
        client = Client(transport, process.url, process.token)
        await client.read_api()
    except BaseException:
        process.stop()
        raise
    return AsyncDaemon(client, process)
