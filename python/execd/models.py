"""What replies hold. Each name is the API's own, and `docs/api.md` gives its meaning."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from .options import EnvPassthrough, NetworkPolicy

ChangeKind = Literal["added", "modified", "deleted"]
FileType = Literal["file", "directory", "symlink", "fifo", "device", "socket"]
StopReason = Literal["timeout", "interrupted", "quota", "memory"]


class Model(BaseModel):
    # A field from a newer daemon is kept, as an attribute that type checkers do not know.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


@dataclass(frozen=True)
class RunResult:
    """How a run ended, and the end of what it wrote."""

    run_id: str
    exit_code: int
    """-1 if the daemon stopped it."""
    reason: StopReason | None
    error: str | None
    """Why the code did not exit by itself."""
    started_at: datetime
    finished_at: datetime
    stdout_bytes: bytes = b""
    """With standard error merged into it, unless the run had `separate_stderr`."""
    stderr_bytes: bytes = b""
    truncated_bytes: int = 0
    """How much `max_output_bytes` cut from the start of the two together."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


@dataclass(frozen=True)
class Output:
    """A piece of a run's output. `text` never cuts a character in two."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str


@dataclass(frozen=True)
class Log:
    """Part of a background run's output, and the `cursor` from which to read on."""

    data: bytes
    cursor: int

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class RunStatus(Model):
    run_id: str
    session_id: str
    running: bool
    started_at: datetime
    finished_at: datetime | None = None
    exit_code: int | None = None
    reason: StopReason | None = None
    error: str | None = None


class SessionBrief(Model):
    session_id: str
    status: str
    created_at: datetime
    last_run_at: datetime
    idle_remaining_seconds: int | None = None
    retain_remaining_seconds: int | None = None
    message: str | None = None
    workspace_lost: str | None = None
    labels: dict[str, str] = {}


class MountInfo(Model):
    path: str
    mode: str
    persist: bool | None = None
    map_owner: bool = False


class BindInfo(Model):
    source: str
    dest: str | None = None
    readonly: bool = False


class Artifacts(Model):
    diff_url: str
    commit_url: str


class LimitsInfo(Model):
    cpus: float | None = None
    memory_bytes: int | None = None
    pids: int | None = None


class Usage(Model):
    memory_bytes: int | None = None
    cpu_microseconds: int | None = None
    pids: int | None = None


class SessionInfo(SessionBrief):
    image: str | None = None
    snapshot_id: str | None = None
    profile: str
    workspace: MountInfo | None = None
    overlays: list[MountInfo] = []
    artifacts: Artifacts | None = None
    extra_writable: list[str] = []
    binds: list[BindInfo] = []
    hide: list[str] = []
    share_net: bool
    network: NetworkPolicy | None = None
    env_passthrough: EnvPassthrough
    uid: int | None = None
    gid: int | None = None
    uid_mode: str
    idle_timeout_seconds: int
    limits: LimitsInfo | None = None
    usage: Usage | None = None


class Change(Model):
    path: str
    change: ChangeKind
    type: FileType
    size: int


class WatchEvent(Model):
    """A `change`, or a notice that changes were `missed`, after which `changes()` catches up."""

    type: Literal["change", "missed"]
    path: str | None = None
    change: ChangeKind | None = None
    file_type: FileType | None = None
    reason: str | None = None


class Dropped(Model):
    path: str
    what: str


class CommitReport(Model):
    added: int
    modified: int
    deleted: int
    skipped: int
    dropped: list[Dropped]


class Checkpoint(Model):
    checkpoint_id: str
    created_at: datetime


class Entry(Model):
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: Annotated[int, AfterValidator(lambda digits: int(str(digits), 8))]
    """As `os.stat` has it, such as `0o644`."""
    owner: str
    group: str
    modified_at: datetime
    created_at: datetime


class Denial(Model):
    name: str | None = None
    address: str | None = None
    port: int | None = None
    reason: str
    count: int
    last_at: datetime


class Image(Model):
    uri: str
    digest: str
    size_bytes: int
    last_used_at: datetime


class LayerProgress(Model):
    layer: str
    state: Literal["waiting", "transferring", "done", "present"]
    done_bytes: int
    total_bytes: int


class SnapshotStatus(Model):
    state: str


class Snapshot(Model):
    id: str
    name: str | None = None
    session_id: str = Field(alias="sandboxId")
    status: SnapshotStatus
    created_at: datetime = Field(alias="createdAt")
    image: str | None = None
    paths: list[str] = []
    size_bytes: int = Field(alias="sizeBytes")


class Protection(Model):
    state: str
    message: str | None = None


class Hardening(Model):
    cap_drop: Protection
    ebpf: Protection
    init_mode: str
    landlock: Protection
    seccomp: Protection
    signal_shield: bool


class LimitSupport(Model):
    cpus: bool = False
    memory_bytes: bool = False
    pids: bool = False


class PersistSupport(Model):
    available: bool
    message: str | None = None
    max_size_bytes_default: int
    max_size_bytes_limit: int
    retain_seconds_default: int


class Capabilities(Model):
    """What works on the daemon's host. What an older daemon does not mention counts as missing."""

    available: bool
    message: str | None = None
    isolator: str | None = None
    version: str | None = None
    profiles: list[str] = []
    allowed_extra_writable_prefixes: list[str] = []
    allowed_workspaces: list[str] = []
    changes_supported: bool = False
    checkpoint_supported: bool = False
    commit_strategies: list[str] = []
    commit_supported: bool = False
    container_users: Protection | None = None
    diff_supported: bool = False
    fork_supported: bool = False
    hardening: Hardening | None = None
    identity_switch_available: bool = False
    limits: LimitSupport | None = None
    max_checkpoints: int = 0
    network_supported: bool = False
    one_shot_supported: bool = False
    overlay_available: bool = False
    patch_supported: bool = False
    persist: PersistSupport | None = None
    reset_supported: bool = False
    seccomp_profile_sha256: str = ""
    session_guard: Protection | None = None
    setpriv_available: bool = False
    setpriv_net_available: bool = False
    share_net_overridable: bool = False
    userns_available: bool = False
    userns_net_available: bool = False
    watch_supported: bool = False
