"""The actor that owns one node's daemon."""

import asyncio
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

import ray.util

from .. import _routes
from .._asyncio_transport import AsyncioTransport
from .._blocking_transport import BlockingTransport
from .._client import Client
from .._daemon import AsyncDaemon
from .._images import ARCHIVE_TYPE
from .._local import DaemonProcess, Setting
from .._transport import finish
from ..errors import DaemonStartError


@dataclass(frozen=True)
class Inventory:
    url: str
    listed_at: float
    """By the node's monotonic clock, just before the lists were read."""
    images: frozenset[str]
    snapshots: Mapping[str, tuple[datetime, str]]
    """Each one's time and id, by its id and by its name."""


class Node:
    def __init__(self, settings: Mapping[str, Setting]) -> None:
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._process = DaemonProcess({"host": address, **settings})
        self._daemon = AsyncDaemon(Client(AsyncioTransport(), self._process.url, self._process.token))
        self._copies: dict[str, asyncio.Task[None]] = {}
        self._is_stopping = False
        capabilities = finish(AsyncDaemon(self._blocking_client(self._process.url)).capabilities())
        if not capabilities.available:
            self._process.stop()
            raise DaemonStartError(f"the node {address} cannot isolate sessions: {capabilities.message}")
        threading.Thread(target=self._exit_with_daemon, daemon=True).start()

    def _blocking_client(self, url: str) -> Client:
        return Client(BlockingTransport(), url, self._process.token)

    def _exit_with_daemon(self) -> None:
        """Ray restarts an actor whose process has ended."""
        self._process.wait()
        if not self._is_stopping:
            os._exit(1)

    async def inventory(self) -> Inventory:
        listed_at = time.monotonic()
        images = frozenset(image.uri for image in await self._daemon.images.list())
        # Of those with one name, the daemon takes the newest.
        snapshots = sorted(await self._daemon.snapshots.list(), key=lambda snapshot: snapshot.created_at)
        by_key = {
            key: (each.created_at, each.id) for each in snapshots for key in (each.name, each.id) if key
        }
        return Inventory(self._process.url, listed_at, images, by_key)

    async def copy(self, source: str, peer_url: str) -> Inventory:
        """Gets an image or a snapshot from another daemon. Calls for the same one share a transfer."""
        if source not in self._copies:
            self._copies[source] = asyncio.create_task(self._copy_if_missing(source, peer_url))
            self._copies[source].add_done_callback(lambda _: self._copies.pop(source))
        await asyncio.shield(self._copies[source])
        return await self.inventory()

    async def _copy_if_missing(self, source: str, peer_url: str) -> None:
        inventory = await self.inventory()
        if source not in inventory.images and source not in inventory.snapshots:
            await asyncio.to_thread(self._pipe, source, peer_url)

    def _pipe(self, source: str, peer_url: str) -> None:
        archive = finish(self._blocking_client(peer_url).open(_routes.SAVE_IMAGE, query={"source": source}))
        try:
            chunks = iter(lambda: finish(archive.read()), b"")
            own = self._blocking_client(self._process.url)
            finish(own.upload(_routes.LOAD_IMAGE, chunks=chunks, content_type=ARCHIVE_TYPE))
        finally:
            archive.close()

    async def stop(self) -> None:
        self._is_stopping = True
        await asyncio.to_thread(self._process.stop)
