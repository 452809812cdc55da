//! Keeps on disk the layers that belong in memory, where a tmpfs cannot hold an overlay's markers.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use rustix::fs::{Mode, mkdirat};

use super::mounting::open_exact;

/// A host directory that the daemon measures, and removes when the sandbox has ended.
pub struct DiscardedLayers {
    path: PathBuf,
    made: Cell<u64>,
}

/// Dropping it removes its files.
pub struct DiscardedLayer {
    parent: OwnedFd,
    name: String,
}

impl DiscardedLayers {
    pub fn new(path: PathBuf) -> Self {
        Self { path, made: Cell::new(0) }
    }

    /// An empty layer to lie on `beneath`, and its directory. Call it only in the host's namespace copy.
    pub fn add(&self, beneath: &OwnedFd) -> io::Result<(DiscardedLayer, OwnedFd)> {
        let make = || {
            let name = self.made.replace(self.made.get() + 1).to_string();
            let layer = DiscardedLayer { parent: open_exact(&self.path)?, name };
            mkdirat(&layer.parent, &layer.name, Mode::RWXU)?;
            let directory = open_exact(&self.path.join(&layer.name))?;
            execd_layers::init_memory_layer(&fd_path(&directory), &fd_path(beneath))?;
            io::Result::Ok((layer, directory))
        };
        make().context("make a layer in upper_root")
    }
}

impl Drop for DiscardedLayer {
    fn drop(&mut self) {
        // What stays goes with the sandbox.
        let _ = execd_layers::remove_tree(&fd_path(&self.parent).join(&self.name));
    }
}
