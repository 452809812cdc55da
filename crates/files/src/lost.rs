//! Requests in a workspace that has been removed or replaced under its session.
//!
//! The sandbox's mount then shows stale files or none, or has gone with its mount point. So only the
//! files that the session wrote are served, straight from its layers.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use execd_sys::fd::fd_path;
use rustix::fs::{CWD, OFlags};

use crate::error::{Error, Result};
use crate::node::Node;
use crate::target::FileOps;

/// Opens the regular file that a session's layers hold at a path relative to their workspace.
type OpenOwnFile = Box<dyn Fn(&Path) -> io::Result<Option<File>>>;

pub struct LostArea {
    /// Its real path, and the one that the session was created with.
    pub paths: [PathBuf; 2],
    pub cause: String,
    pub open_own_file: OpenOwnFile,
}

impl LostArea {
    fn refuse<T>(&self) -> Result<T> {
        Err(Error::WorkspaceLost(self.cause.clone()))
    }
}

impl FileOps {
    /// The innermost lost workspace that holds `path`, and the path within it.
    fn lost_area<'a>(&self, path: &'a Path) -> Option<(&LostArea, &'a Path)> {
        let holders = self.lost.iter().filter_map(|area| {
            Some((area, area.paths.iter().find_map(|root| path.strip_prefix(root).ok())?))
        });
        holders.min_by_key(|(_, within)| within.as_os_str().len())
    }

    pub(crate) fn ensure_not_lost(&self, path: &Path) -> Result<()> {
        self.lost_area(path).map_or(Ok(()), |(area, _)| area.refuse())
    }

    /// The session's own file at `path`, or `None` if `path` lies in no lost workspace.
    pub(crate) fn own_file(&self, path: &Path, flags: OFlags) -> Result<Option<Node>> {
        let Some((area, within)) = self.lost_area(path) else { return Ok(None) };
        let Some(file) = (area.open_own_file)(within)? else { return area.refuse() };
        // Opening it again checks its mode against the session's identity.
        Ok(Some(Node::open(CWD, fd_path(&file), flags)?))
    }
}
