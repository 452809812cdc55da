"""Creates sessions on the daemons of a fleet. Ray is asked only where they are and what they hold."""

import contextlib
import random
import secrets
import time
from collections.abc import Mapping
from typing import Any, BinaryIO, Self, Unpack

import ray
from ray.exceptions import RayError, RayTaskError

from .._arguments import checked
from .._asyncio_transport import AsyncioTransport
from .._client import Client
from .._daemon import AsyncDaemon
from .._images import OnProgress
from .._local import Setting
from .._session import AsyncSession
from .._transport import Transport
from ..errors import (
    ExecdError,
    FleetFullError,
    ImageNotFoundError,
    LimitExceededError,
    NodeLostError,
    SnapshotNotFoundError,
    UnreachableError,
)
from ..models import Image
from ..options import CreateOptions, RegistryAuth, StrPath
from ._directory import POLL_SECONDS, Directory, Location, start_actor

# Bounds the requests of a create that waits on a large, full fleet.
_MAX_NODES_PER_ATTEMPT = 16
_MAX_DELAY_SECONDS = 0.5


class _NodeClient(Client):
    def __init__(self, transport: Transport, url: str, token: str, node_id: str) -> None:
        super().__init__(transport, url, token)
        self._node_id = node_id

    def unreachable(self, cause: str) -> UnreachableError:
        return NodeLostError(f"the daemon at {self.url} on the Ray node {self._node_id} is lost: {cause}")


def _names_a_registry(reference: str) -> bool:
    first, slash, _ = reference.partition("/")
    return bool(slash) and (first == "localhost" or "." in first or ":" in first)


def whole_reference(image: str) -> str:
    """As a daemon lists it: `python` is `docker.io/library/python:latest`."""
    registry, _, name = image.partition("/")
    if not _names_a_registry(image):
        registry, name = "docker.io", image
    if registry == "docker.io" and "/" not in name:
        name = f"library/{name}"
    return f"{registry}/{name}" if ":" in name else f"{registry}/{name}:latest"


def _sample(nodes: Mapping[str, str]) -> list[tuple[str, str]]:
    return random.SystemRandom().sample(list(nodes.items()), min(len(nodes), _MAX_NODES_PER_ATTEMPT))


class AsyncFleet:
    """The daemons of a Ray cluster. Leaving its `with` block stops them.

    It can be passed to tasks and actors, and so can its sessions. Such a copy cannot stop the fleet.
    """

    def __init__(self, transport: Transport, directory: Any, token: str) -> None:
        self._transport = transport
        self._directory = directory
        self._token = token
        self._is_owner = False
        self._locations: dict[tuple[str | None, str | None], Location] = {}
        self._locations_expire_at = 0.0

    @classmethod
    async def start(cls, transport: Transport, settings: Mapping[str, Setting]) -> Self:
        if not ray.is_initialized():
            raise RuntimeError("call ray.init() before starting a fleet")
        token = str(settings.get("access_token") or secrets.token_urlsafe())
        # On this process's node, it outlasts the loss of any other.
        own_node = ray.get_runtime_context().get_node_id()
        directory = start_actor(Directory, own_node, {**settings, "access_token": token}, max_restarts=0)
        fleet = cls(transport, directory, token)
        fleet._is_owner = True
        try:
            await fleet._ask("start")
        except BaseException:
            ray.kill(directory)
            raise
        return fleet

    def __reduce__(self) -> tuple[type[Self], tuple[Transport, Any, str]]:
        return type(self), (self._transport, self._directory, self._token)

    async def create(
        self, *, wait_seconds: float | None = None, **options: Unpack[CreateOptions]
    ) -> AsyncSession:
        """Starts a session on a node that has room, by preference one that holds its image or snapshot.

        While all have `max_sessions` it waits, and after `wait_seconds` raises `FleetFullError`.
        """
        body = checked(CreateOptions, options)
        image = whole_reference(body["image"]["uri"]) if "image" in body else None
        snapshot = body.get("snapshot_id")
        # A pushed snapshot comes back as an image, which a daemon does not pull for `snapshot_id`.
        pushed = whole_reference(snapshot) if snapshot and _names_a_registry(snapshot) else None
        began, delay = time.monotonic(), 0.01
        while True:
            location = await (self._locate(pushed, None) if pushed else self._locate(image, snapshot))
            if snapshot and location.source:
                # On another node, its name may stand for an older one.
                options["snapshot_id"] = location.source
            cause = "the fleet has no node"
            for node_id, url in _sample(location.holders) + _sample(location.others):
                try:
                    if node_id in location.others and pushed:
                        await self._daemon(node_id, url).images.pull(pushed)
                    elif node_id in location.others:
                        await self._copy_to(node_id, location)
                    return await self._daemon(node_id, url).create(**options)
                except (LimitExceededError, UnreachableError) as error:
                    if isinstance(error, LimitExceededError) and error.status != 429:
                        raise
                    cause = str(error)
            if wait_seconds is not None and time.monotonic() - began >= wait_seconds:
                raise FleetFullError(f"no node had room within {wait_seconds} s: {cause}")
            await self._transport.sleep(delay)
            delay = min(2 * delay, _MAX_DELAY_SECONDS)

    async def daemons(self) -> dict[str, AsyncDaemon]:
        """By Ray's node id."""
        location: Location = await self._ask("locate", None, None)
        return {node_id: self._daemon(node_id, url) for node_id, url in location.others.items()}

    async def load(self, archive: StrPath | BinaryIO, uri: str | None = None) -> list[Image]:
        """Loads an image archive on one node. The others copy it from there when they need it."""
        nodes = _sample((await self._locate(None, None)).others)
        if not nodes:
            raise FleetFullError("the fleet has no node")
        images = await self._daemon(*nodes[0]).images.load(archive, uri)
        await self._refresh()
        # Other nodes must not go on using what had these names before.
        for image in images:
            for holder in (await self._locate(image.uri, None)).holders.items():
                if holder != nodes[0]:
                    with contextlib.suppress(NodeLostError, ImageNotFoundError):
                        await self._daemon(*holder).images.delete(image.uri)
        await self._refresh()
        return images

    async def push(
        self,
        snapshot_id: str,
        uri: str,
        *,
        auth: RegistryAuth | None = None,
        progress: OnProgress | None = None,
    ) -> str:
        """Sends a snapshot to a registry, where it outlasts its node. Returns the manifest's digest."""
        holder = _sample((await self._locate(None, snapshot_id)).holders)[0]
        return await self._daemon(*holder).images.push(snapshot_id, uri, auth=auth, progress=progress)

    async def delete_snapshot(self, snapshot_id: str) -> None:
        """Deletes it on every node."""
        await self._refresh()
        location = await self._locate(None, snapshot_id)
        for holder in location.holders.items():
            with contextlib.suppress(NodeLostError):
                await self._daemon(*holder).snapshots.delete(location.source or snapshot_id)
        await self._refresh()

    async def close(self) -> None:
        """Stops the daemons, with their sessions."""
        if self._is_owner and ray.is_initialized():
            self._is_owner = False
            await self._ask("stop")
            ray.kill(self._directory)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _daemon(self, node_id: str, url: str) -> AsyncDaemon:
        return AsyncDaemon(_NodeClient(self._transport, url, self._token, node_id))

    async def _ask(self, method: str, *arguments: object) -> Any:
        reply = getattr(self._directory, method).remote(*arguments)
        try:
            # Creates that waited for a long copy in threads would use up the loop's executor.
            return await reply if isinstance(self._transport, AsyncioTransport) else ray.get(reply)
        except RayTaskError as error:
            cause: BaseException = error
            while isinstance(cause, RayTaskError):
                cause = cause.cause
            # Inside the directory, an error of Ray's own means that a node did not answer.
            raise (
                NodeLostError(f"a node is lost: {cause}") if isinstance(cause, RayError) else cause
            ) from None
        except RayError as error:
            raise ExecdError("the fleet has been closed, or the process that started it has ended") from error

    async def _refresh(self) -> None:
        await self._ask("refresh")
        self._locations.clear()

    async def _locate(self, image: str | None, snapshot: str | None) -> Location:
        if time.monotonic() > self._locations_expire_at:
            self._locations.clear()
            self._locations_expire_at = time.monotonic() + POLL_SECONDS
        location: Location = self._locations.get((image, snapshot)) or await self._ask(
            "locate", image, snapshot
        )
        if snapshot and not location.holders:
            raise SnapshotNotFoundError(
                f"no node holds the snapshot {snapshot}; it may have been lost with one"
            )
        self._locations[image, snapshot] = location
        return location

    async def _copy_to(self, node_id: str, location: Location) -> None:
        """The node pulls what no other holds, and what is named by a digest, which saving can change."""
        if location.source and location.holders and "@" not in location.source:
            _, peer_url = _sample(location.holders)[0]
            try:
                await self._ask("copy", node_id, location.source, peer_url)
            except (ImageNotFoundError, SnapshotNotFoundError) as error:
                raise UnreachableError(
                    f"the daemon at {peer_url} no longer holds {location.source}"
                ) from error
