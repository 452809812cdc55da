//! Ordinary tools find in a session what they would find on a machine or in a container.

mod caches;
mod git;
mod kernel;
mod map_owner;
mod names;

use serde_json::Value;

use crate::support::{Daemon, Session};

/// A uid and gid with no account.
const STRANGER: u32 = 61234;

/// A session on a new workspace, with these further fields.
#[track_caller]
fn session_with(daemon: &Daemon, mut body: Value) -> Session<'_> {
    body["workspace"]["path"] = daemon.workspace("chmod 777 .").to_str().into();
    daemon.create(body)
}
