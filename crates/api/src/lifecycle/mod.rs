//! OpenSandbox's lifecycle API. Its names are camelCase, and its SDKs fail on a `null` in a reply.

mod page;
mod sandboxes;
mod snapshots;

pub use self::page::{MAX_PAGE_SIZE, Page, PageRequest, Pagination};
pub use self::sandboxes::*;
pub use self::snapshots::{CreateSnapshotRequest, Snapshot, SnapshotState, SnapshotStatus};
