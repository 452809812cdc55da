//! The file operations, written once for the host, for a chosen identity and for a session.
//!
//! An [`FsTarget`] says whose view of the files a request gets. It starts a thread with that identity
//! and hands it a [`FileOps`], whose methods are the operations. They block, and they work through
//! open directories, so that what was checked is what is used.

mod accounts;
mod confinement;
mod credentials;
mod draft;
mod entry;
mod error;
mod glob;
mod listing;
mod lookup;
mod lost;
mod memory;
mod node;
mod paths;
mod permissions;
mod read;
mod remove;
mod rename;
mod replace;
mod target;
mod tree;

pub use self::confinement::{Allowance, Area, Quota, Sandboxed, TempLocation};
pub use self::draft::Draft;
pub use self::entry::{Entry, Kind};
pub use self::error::{Error, Result};
pub use self::lost::LostArea;
pub use self::permissions::Permissions;
pub use self::read::copy_lines;
pub use self::target::{FileOps, FsTarget};
/// For the fuzzer.
#[doc(hidden)]
pub use self::{glob::Glob, listing::Selector};
