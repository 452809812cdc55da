//! Overlay layers: making, stacking, walking, exporting and committing them.
//!
//! A session writes to an upper layer. That lies on any number of lower layers, and those on the
//! workspace. An upper layer on disk is a directory with an overlay's `upper` and `work`, its
//! `origin.json`, and the `ledger` of its last commit.
//!
//! Everything here blocks, works through open directories, and follows no symlink.

mod commit;
mod copy;
mod directory;
mod export;
mod frame;
mod layer;
mod ledger;
mod lost;
mod meta;
mod overlay;
mod probe;
pub mod reader;
mod rename;
mod snapshot;
mod squash;
mod store;
mod tree;
mod walk;
mod workspace;

pub use self::commit::{CommitOptions, CommitReport, Journals, Part, Strategy, commit};
pub use self::export::{Change, ChangeKind, EntryKind};
pub use self::layer::{Layer, LayerError, UPPER, UpperLocation, WORK, furnish};
pub use self::meta::Time;
pub use self::overlay::{Layers, Upper};
pub use self::probe::Probe;
pub use self::rename::MountContext;
pub use self::snapshot::{Budget, LayerSnapshot, LayerSwap, allow_remount};
pub use self::store::{LayerStore, LowerLayer};
pub use self::tree::{remove_tree, usage};
pub use self::workspace::{DirectoryId, LostWorkspace, open_or_create};
