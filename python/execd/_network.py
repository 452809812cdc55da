"""A session's egress policy."""

from typing import cast

from . import _routes
from ._arguments import checked
from ._client import Client
from ._routes import Route
from .models import Denial
from .options import NetworkPolicy, NetworkRule


class AsyncNetwork:
    """Each change returns the new policy. `drop_established` cuts the connections that it does not allow."""

    def __init__(self, client: Client, session_id: str) -> None:
        self._client = client
        self._id = session_id

    async def policy(self) -> NetworkPolicy:
        return cast(NetworkPolicy, await self._client.call(_routes.GET_NETWORK, self._id))

    async def replace(self, policy: NetworkPolicy, *, drop_established: bool = False) -> NetworkPolicy:
        return await self._change(_routes.REPLACE_NETWORK, checked(NetworkPolicy, policy), drop_established)

    async def add_rules(self, *rules: NetworkRule, drop_established: bool = False) -> NetworkPolicy:
        """Puts `rules` first, each in place of those with its target."""
        body = [checked(NetworkRule, rule) for rule in rules]
        return await self._change(_routes.AMEND_NETWORK, body, drop_established)

    async def remove_rules(self, *targets: str, drop_established: bool = False) -> NetworkPolicy:
        return await self._change(_routes.REMOVE_NETWORK_RULES, targets, drop_established)

    async def denied(self) -> list[Denial]:
        """The recent queries and connections that were refused, oldest first."""
        reply = await self._client.call(_routes.LIST_DENIALS, self._id)
        return [Denial.model_validate(denial) for denial in reply["denied"]]

    async def _change(self, route: Route, body: object, drop_established: bool) -> NetworkPolicy:
        query = {"dropEstablished": drop_established}
        return cast(NetworkPolicy, await self._client.call(route, self._id, query=query, body=body))
