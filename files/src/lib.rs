//! The file operations, written once for the host, for a chosen identity and for a session.
//!
//! A [`Site`] says whose view of the files a request gets. It starts a thread with that identity
//! and hands it a [`Tree`], whose methods are the operations. They block, and they work through
//! open directories, so that what was checked is what is used.

mod accounts;
mod confinement;
mod credentials;
mod draft;
mod entry;
mod error;
mod glob;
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
mod site;
mod walk;

pub use confinement::{Allowance, Area, Medium, Quota, Sandboxed};
pub use draft::Draft;
pub use entry::{Entry, Kind};
pub use error::{Error, Result};
pub use lost::LostArea;
pub use memory::Reserve;
pub use permissions::Permissions;
pub use read::copy_lines;
pub use site::{Site, Tree};
