//! `/v1/isolated`: sessions, their runs and their layers.
//!
//! Fields go over the wire in the order in which they are declared.

mod capabilities;
mod checkpoints;
mod create;
mod labels;
mod layers;
mod obstacle;
mod runs;
mod session;
mod snapshots;

pub use execd_conf::{EnvMode, Profile, UidMode, WorkspaceMode};

pub use self::capabilities::{
    Capabilities, Hardening, InitMode, LimitSupport, PersistSupport, Protection, ProtectionStatus,
};
pub use self::checkpoints::{Checkpoint, CheckpointList, ForkRequest, Forks, RollbackRequest};
pub use self::create::{
    BindSpec, CreateRequest, EnvRequest, LimitsRequest, MAX_BINDS, MAX_ENV_KEYS, MAX_HIDDEN, MAX_OVERLAYS,
    MountRequest, Persist,
};
pub use self::labels::{LabelSelector, Labels, MAX_LABELS, check_labels};
pub use self::layers::{
    Change, ChangeKind, ChangeList, CommitReport, CommitRequest, Dropped, FileType, Filters, Strategy,
    WatchEvent,
};
pub use self::obstacle::Obstacle;
pub use self::runs::{RunOnceRequest, RunRequest, RunStatus};
pub use self::session::{
    Artifacts, EnvPassthrough, Isolation, Limits, Mount, Session, SessionBrief, SessionList, SessionStatus,
    Usage,
};
pub use self::snapshots::{SessionSnapshot, SnapshotRequest};
