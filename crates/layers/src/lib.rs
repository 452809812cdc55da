//! Overlay layers: making, stacking, walking, exporting and committing them.
//!
//! A session writes to an upper layer. That lies on up to sixteen lower layers, and those on the
//! workspace or on stored layers. An upper layer on disk has an overlay's `upper` and `work`, its
//! `origin.json`, and the `ledger` of its last commit.
//!
//! | To see how | Read |
//! |---|---|
//! | a layer is made, and what lies under it | `layer`, `origin`, `lower`, `stored` |
//! | a checkpoint, a fork and a rollback stack layers | `snapshot`, `store`, `squash` |
//! | a stack of layers is read as changes | `walk`, `lookup`, `merged` |
//! | they are compared with the workspace or a checkpoint, and filtered | `compare/`, `filter/`, `selection` |
//! | the changes become a list, a tar or a patch | `export/` |
//! | a snapshot's layers are copied, merged and flushed | `stack/` |
//! | a commit applies them | `commit/` |
//! | a commit detects a conflict | `commit/conflict`, `baseline` |
//!
//! `commit/` and `export/` use the other modules, and none of those uses them. Everything here blocks,
//! works through open directories, and follows no symlink.

mod attributes;
mod baseline;
mod blob;
mod commit;
mod compare;
mod copy;
mod directory;
mod entry_kind;
mod error;
mod export;
mod filter;
mod fingerprint;
mod flush;
mod frame;
mod git_index;
mod inspector;
mod layer;
mod ledger;
mod link_stage;
mod lookup;
mod lost;
mod lower;
mod markers;
mod merged;
mod origin;
mod overlay;
mod random_name;
pub mod reader;
mod rename;
mod selection;
mod snapshot;
mod squash;
mod stack;
mod store;
mod stored;
mod tree;
mod walk;
mod workspace;

pub use execd_sys::fs::Time;

pub use self::attributes::Attributes;
pub use self::commit::{CommitOptions, CommitPart, CommitReport, Journals, Strategy, commit};
pub use self::compare::{ChangeKind, Comparison};
pub use self::directory::{Directory, Need};
pub use self::entry_kind::EntryKind;
pub use self::error::LayerError;
pub use self::export::{Change, Placement, write_stack};
pub use self::filter::{Filters, Patterns};
pub use self::inspector::UpperInspector;
pub use self::layer::{Layer, UpperLocation, init_memory_layer};
pub use self::markers::Markers;
pub use self::overlay::{Layers, UPPER, Upper, WORK};
pub use self::rename::MountContext;
pub use self::snapshot::{LayerSnapshot, LayerSwap, NextUpper, SnapshotSpace, allow_remount};
pub use self::stack::merge_layers;
pub use self::store::{LayerStore, LowerLayer};
pub use self::stored::{Resolver, Stored};
pub use self::tree::{descend, remove as remove_entry, remove_tree, usage, weight};
pub use self::workspace::{DirectoryId, LostWorkspace, open_or_create};
