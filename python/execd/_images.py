"""A daemon's images and snapshots."""

import builtins
import itertools
from collections.abc import Callable
from typing import BinaryIO

from . import _routes
from ._arguments import checked
from ._client import Client
from ._local_files import read_chunks, save
from ._routes import Route
from ._streams import Events
from .errors import ApiError
from .models import Image, LayerProgress, Snapshot
from .options import ImageSource, RegistryAuth, StrPath

ARCHIVE_TYPE = "application/x-tar"
_PAGE_SIZE = 1000

OnProgress = Callable[[LayerProgress], object]


class AsyncImages:
    """A `source` is an image's reference, or a snapshot's id or name."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def list(self) -> builtins.list[Image]:
        return [
            Image.model_validate(image) for image in (await self._client.call(_routes.LIST_IMAGES))["images"]
        ]

    async def pull(
        self, uri: str, *, auth: RegistryAuth | None = None, progress: OnProgress | None = None
    ) -> str:
        """Returns the manifest's digest. `progress` is called whenever a layer advances."""
        return await self._transfer(
            _routes.PULL_IMAGE, checked(ImageSource, {"uri": uri, "auth": auth}), progress
        )

    async def push(
        self, source: str, uri: str, *, auth: RegistryAuth | None = None, progress: OnProgress | None = None
    ) -> str:
        """Returns the manifest's digest."""
        body = {"source": source, **checked(ImageSource, {"uri": uri, "auth": auth})}
        return await self._transfer(_routes.PUSH_IMAGE, body, progress)

    async def load(self, archive: StrPath | BinaryIO, uri: str | None = None) -> builtins.list[Image]:
        """Stores what a `docker save` or OCI archive holds, under `uri` or else the names in it."""
        reply = await self._client.upload(
            _routes.LOAD_IMAGE, chunks=read_chunks(archive), content_type=ARCHIVE_TYPE, query={"uri": uri}
        )
        return [Image.model_validate(image) for image in reply["images"]]

    async def save(self, source: str, archive: StrPath | BinaryIO, uri: str | None = None) -> None:
        """Writes an OCI archive, in which the image has the name `uri`, or else its own."""
        await save(await self._client.open(_routes.SAVE_IMAGE, query={"source": source, "uri": uri}), archive)

    async def delete(self, uri: str) -> None:
        """Drops the name. The layers go when nothing uses them."""
        await self._client.call(_routes.DELETE_IMAGE, query={"uri": uri})

    async def _transfer(self, route: Route, body: object, progress: OnProgress | None) -> str:
        events = Events(await self._client.open(route, body=body))
        try:
            while (event := await events.next())["type"] != "execution_complete":
                if event["type"] == "error":
                    raise ApiError.of(event["error"]["ename"], event["error"]["evalue"])
                if event["type"] == "progress" and progress:
                    progress(LayerProgress.model_validate(event))
        finally:
            events.close()
        return str(event["digest"])


class AsyncSnapshots:
    """`Session.snapshot` makes one, and `create(snapshot_id=…)` starts from it."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def list(
        self, *, session_id: str | None = None, name: str | None = None
    ) -> builtins.list[Snapshot]:
        snapshots: builtins.list[Snapshot] = []
        for page in itertools.count(1):
            query = {"sandboxId": session_id, "name": name, "page": page, "pageSize": _PAGE_SIZE}
            reply = await self._client.call(_routes.LIST_SNAPSHOTS, query=query)
            snapshots += map(Snapshot.model_validate, reply["items"])
            if not reply["pagination"]["hasNextPage"]:
                break
        return snapshots

    async def get(self, snapshot_id: str) -> Snapshot:
        return Snapshot.model_validate(await self._client.call(_routes.GET_SNAPSHOT, snapshot_id))

    async def delete(self, snapshot_id: str) -> None:
        await self._client.call(_routes.DELETE_SNAPSHOT, snapshot_id)
