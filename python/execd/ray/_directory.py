"""The actor that keeps a `Node` on each of Ray's nodes, and knows what their daemons hold."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._local import Setting
from ..errors import DaemonStartError, UnreachableError
from ._node import Inventory, Node

POLL_SECONDS = 1
_REFRESH_TIMEOUT_SECONDS = 10
_RETRY_START_SECONDS = 30

_logger = logging.getLogger("execd.ray")


def start_actor(kind: type, node_id: str, settings: Mapping[str, Setting], max_restarts: int) -> Any:
    """Ray ends it when the calling process ends."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    options = {"num_cpus": 0, "scheduling_strategy": strategy, "max_restarts": max_restarts}
    return ray.remote(kind).options(**options).remote(settings)


@dataclass(frozen=True)
class Location:
    """The daemons' URLs by node id, divided by whether they hold `source`."""

    source: str | None
    holders: dict[str, str]
    others: dict[str, str]


class Directory:
    def __init__(self, settings: Mapping[str, Setting]) -> None:
        self._settings = settings
        self._nodes: dict[str, Any] = {}
        self._inventories: dict[str, Inventory] = {}
        self._pollers: dict[str, asyncio.Task[None]] = {}
        self._follower: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns when every present node has its daemon."""
        await self._match_cluster()
        try:
            await asyncio.gather(*map(self._update, self._nodes))
        except ActorDiedError as error:
            raise DaemonStartError(f"a node's daemon did not start: {error}") from None
        self._follower = asyncio.create_task(self._follow_cluster())

    async def locate(self, image: str | None, snapshot: str | None) -> Location:
        location = self._locate(image, snapshot)
        if snapshot and not location.holders:
            # It may have been made since the last poll.
            await self.refresh()
            location = self._locate(image, snapshot)
        return location

    async def refresh(self) -> None:
        updates = (
            asyncio.wait_for(self._update(node), _REFRESH_TIMEOUT_SECONDS) for node in self._inventories
        )
        await asyncio.gather(*updates, return_exceptions=True)

    async def copy(self, node_id: str, source: str, peer_url: str) -> None:
        if node_id not in self._nodes:
            raise UnreachableError(f"the node {node_id} has left the cluster")
        await self._record(node_id, self._nodes[node_id].copy.remote(source, peer_url))

    async def stop(self) -> None:
        for task in filter(None, [self._follower, *self._pollers.values()]):
            task.cancel()
        await asyncio.gather(*(node.stop.remote() for node in self._nodes.values()), return_exceptions=True)

    def _locate(self, image: str | None, snapshot: str | None) -> Location:
        location = Location(image, {}, {})
        if snapshot:
            found = (inventory.snapshots.get(snapshot) for inventory in self._inventories.values())
            newest = max(filter(None, found), default=None)
            location = Location(newest[1] if newest else None, {}, {})
        for node_id, inventory in self._inventories.items():
            is_held = location.source in (inventory.snapshots if snapshot else inventory.images)
            (location.holders if is_held else location.others)[node_id] = inventory.url
        return location

    async def _follow_cluster(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._match_cluster()
            except RayError as error:
                _logger.warning("cannot list Ray's nodes: %s", error)

    async def _match_cluster(self) -> None:
        cluster = await asyncio.to_thread(ray.nodes)
        alive = {node["NodeID"] for node in cluster if node["Alive"] and node["Resources"].get("CPU")}
        for node_id in self._nodes.keys() - alive:
            self._pollers.pop(node_id).cancel()
            self._inventories.pop(node_id, None)
            del self._nodes[node_id]
        for node_id in alive - self._nodes.keys():
            self._start_node(node_id)
            self._pollers[node_id] = asyncio.create_task(self._poll(node_id))

    def _start_node(self, node_id: str) -> None:
        self._nodes[node_id] = start_actor(Node, node_id, self._settings, max_restarts=-1)

    async def _poll(self, node_id: str) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._update(node_id)
            except RayError as error:
                self._inventories.pop(node_id, None)
                # Ray restarts an actor that crashed, but not one whose constructor raised.
                if isinstance(error, ActorDiedError) and error.actor_init_failed:
                    _logger.warning("the node %s has no daemon: %s", node_id, error)
                    await asyncio.sleep(_RETRY_START_SECONDS)
                    self._start_node(node_id)

    async def _update(self, node_id: str) -> None:
        await self._record(node_id, self._nodes[node_id].inventory.remote())

    async def _record(self, node_id: str, reply: Any) -> None:
        inventory = await reply
        known = self._inventories.get(node_id)
        # A slow poll must not hide an image that was loaded while it was on its way.
        if node_id in self._nodes and (known is None or known.listed_at <= inventory.listed_at):
            self._inventories[node_id] = inventory
