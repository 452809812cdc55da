"""What requests take. Each name is the API's own, and `docs/api.md` gives its meaning."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Required

from pydantic import BeforeValidator, GetPydanticSchema

# Before Python 3.12, pydantic cannot read the standard library's TypedDict.
from typing_extensions import TypedDict

StrPath = str | os.PathLike[str]


def _sent_as(kind: Any, convert: Callable[[Any], Any]) -> GetPydanticSchema:
    """Checks a union as the one type that it is converted to, so that an error names one cause."""
    return GetPydanticSchema(
        lambda _, handler: handler.generate_schema(Annotated[kind, BeforeValidator(convert)])
    )


def _path_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _absolute(path: Any) -> Any:
    path = _path_text(path)
    if not isinstance(path, str):
        return path
    # The daemon creates a missing workspace, which would hide a typing mistake or a wrong directory.
    if not os.path.isabs(path) and not os.path.exists(path):
        raise ValueError(f"there is no {path!r} in {os.getcwd()}")
    return os.path.abspath(path)


def _object_with(key: str) -> Callable[[Any], Any]:
    return lambda value: {key: value} if isinstance(value, str | os.PathLike) else value


SessionPath = Annotated[StrPath, _sent_as(str, _path_text)]
HostPath = Annotated[StrPath, _sent_as(str, _absolute)]
"""A path on the daemon's host. A relative one starts at this process's directory, and must exist."""
Profile = Literal["strict", "balanced", "container"]
Action = Literal["allow", "deny"]


class Retention(TypedDict, total=False):
    enabled: bool
    retain_seconds: int
    max_size_bytes: int


class Mount(TypedDict, total=False):
    path: Required[HostPath]
    mode: Literal["overlay", "rw", "ro"]
    persist: bool | Retention
    map_owner: bool


Workspace = Annotated[StrPath | Mount, _sent_as(Mount, _object_with("path"))]


class Bind(TypedDict, total=False):
    source: Required[HostPath]
    dest: SessionPath
    readonly: bool


class EnvPassthrough(TypedDict, total=False):
    mode: Literal["allow", "deny"]
    keys: Sequence[str]


class Limits(TypedDict, total=False):
    memory_bytes: int
    cpus: float
    pids: int


class NetworkRule(TypedDict, total=False):
    action: Required[Action]
    target: str
    ports: Sequence[int]


class NetworkPolicy(TypedDict, total=False):
    defaultAction: Action
    egress: Sequence[NetworkRule]
    host_ports: Sequence[int]


class RegistryAuth(TypedDict):
    username: str
    password: str


class ImageSource(TypedDict, total=False):
    uri: Required[str]
    auth: RegistryAuth


class _SessionOptions(TypedDict, total=False):
    profile: Profile
    uid: int
    gid: int
    share_net: bool
    network: NetworkPolicy
    limits: Limits
    idle_timeout_seconds: int
    labels: Mapping[str, str]


class CreateOptions(_SessionOptions, total=False):
    image: Annotated[str | ImageSource, _sent_as(ImageSource, _object_with("uri"))]
    snapshot_id: str
    workspace: Workspace
    overlays: Sequence[Workspace]
    binds: Sequence[Bind]
    extra_writable: Sequence[HostPath]
    hide: Sequence[SessionPath]
    env_passthrough: EnvPassthrough
    uid_mode: Literal["setpriv", "userns"]


class ForkOptions(_SessionOptions, total=False):
    checkpoint_id: str


class RunOptions(TypedDict, total=False):
    envs: Mapping[str, str]
    cwd: SessionPath
    stdin: str
    timeout_seconds: int
    separate_stderr: bool


class _PathFilters(TypedDict, total=False):
    path: SessionPath
    exclude: Sequence[str]
    git: bool


class Filters(_PathFilters, total=False):
    since: str
    """A checkpoint's id, or `"fork"` for the state in which the session began."""


class CommitOptions(_PathFilters, total=False):
    strategy: Literal["overwrite", "fail-on-conflict", "skip-existing"]
    paths: Sequence[SessionPath]
    reset_upper_after: bool
