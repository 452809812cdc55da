//! Layers that never change again, as the store of images and snapshots keeps them: reading a stack of them
//! as one tree, copying it into one layer, and flushing it.
//!
//! Unlike `walk`, this compares with nothing, and meets no redirect, since only an upper layer has those.

mod copy;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_sys::IoContext;
use execd_sys::fs::{Meta, Order};

pub use self::copy::merge_layers;
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::flush::Flush;
use crate::frame::Leaf;
use crate::lookup::{LevelDir, Lookup};
use crate::markers::Markers;
use crate::merged::MergedDir;
use crate::overlay::UPPER;
use crate::store::{LayerStore, LowerLayer};
use crate::stored::Stored;
use crate::tree::{Found, descend};
use crate::walk::MAX_DEPTH;

/// What a stack has at one path.
pub(crate) enum Step<'a> {
    /// A directory, whose entries follow. The root comes first.
    Enter {
        directory: &'a Directory,
        is_opaque: bool,
    },
    Leave(&'a Directory),
    Leaf(Leaf),
    Deleted,
    /// An entry that must stay unread.
    Skipped(Meta),
}

pub(crate) struct Stack {
    lookup: Lookup,
    /// Top first.
    roots: Vec<LevelDir>,
    /// Whether nothing lies under it, so that deletions and opaque directories are not reported.
    is_whole: bool,
    skipped: Vec<PathBuf>,
}

impl Stack {
    /// `directories` has the top one first.
    pub fn of(directories: &[PathBuf], is_whole: bool) -> io::Result<Self> {
        let lookup = Lookup { markers: Markers::of_this_daemon(), workspace_level: directories.len() };
        let roots = Stored::new(directories.into(), Arc::new(())).open_all(0)?;
        Ok(Self { lookup, roots, is_whole, skipped: Vec::new() })
    }

    /// Calls `take` for each path, in name order.
    pub fn visit(
        self,
        mut take: impl FnMut(&Path, Step) -> Result<(), LayerError>,
    ) -> Result<(), LayerError> {
        let Self { lookup, roots, is_whole, skipped } = self;
        let mut path = PathBuf::new();
        let root = MergedDir::new(lookup, roots);
        take(&path, Step::Enter { directory: top(&root), is_opaque: false })?;
        // Where nothing shows from below there is nothing to delete, and podman would list a whiteout as a file.
        let mut frames = vec![(root.names()?.into_iter(), root, is_whole)];
        while let Some(&mut (ref mut names, ref here, hides_lowers)) = frames.last_mut() {
            let Some(name) = names.next() else {
                take(&path, Step::Leave(top(here)))?;
                frames.pop();
                path.pop();
                continue;
            };
            let inner = path.join(&name);
            let entry = here.entry(&name).context(format_args!("read {inner:?}"))?;
            // A socket is of no use without its process, but what it replaced is gone all the same.
            match entry.filter(|(_, meta)| !meta.kind.is_socket()) {
                None if hides_lowers => {}
                None => take(&inner, Step::Deleted)?,
                Some((_, meta)) if meta.is_mount_point || skipped.contains(&inner) => {
                    take(&inner, Step::Skipped(meta))?;
                }
                Some((parent, meta)) if !meta.is_dir() => {
                    take(&inner, Step::Leaf(Leaf { name, meta, parent: parent.clone(), in_layer: true }))?;
                }
                Some(_) => {
                    let merged = lookup.child(&here.dirs, &name).context(format_args!("read {inner:?}"))?;
                    let is_opaque = !hides_lowers && merged.hiding_level.is_some();
                    let child = MergedDir::new(lookup, merged.dirs);
                    // A workspace's directory may go at any time.
                    if !child.exists() {
                        continue;
                    }
                    if frames.len() > MAX_DEPTH {
                        return Err(LayerError::Refused(format!(
                            "the files lie more than {MAX_DEPTH} directories deep"
                        )));
                    }
                    take(&inner, Step::Enter { directory: top(&child), is_opaque })?;
                    let names = child.names().context(format_args!("read {inner:?}"))?;
                    frames.push((names.into_iter(), child, hides_lowers || is_opaque));
                    path = inner;
                }
            }
        }
        Ok(())
    }
}

fn top(merged: &MergedDir) -> &Directory {
    &merged.dirs[0].directory
}

impl LowerLayer {
    /// The directory that holds its files.
    pub fn files(&self) -> PathBuf {
        self.directory().join(UPPER)
    }
}

impl LayerStore {
    /// Gets these layers onto the disk, so that they survive a crash of the host.
    pub fn flush<'a>(&self, layers: impl IntoIterator<Item = &'a Arc<LowerLayer>>) -> io::Result<()> {
        let mut flush = Flush::default();
        flush.add(Directory::open(self.path(), Need::Read)?)?;
        for layer in layers {
            let directory = Directory::open(&layer.directory(), Need::Read)?;
            flush.add(&directory)?;
            descend(&directory, UPPER.as_ref(), |order, Found { parent, name, meta, .. }| {
                // The other kinds of entry have no content, and are flushed with their directory.
                if order == Order::Pre && !flush.has_many() {
                    if meta.is_dir() {
                        flush.add(parent.existing_child(name, Need::Read)?)?;
                    } else if meta.kind.is_file() {
                        flush.add(parent.open_file(name)?.0)?;
                    }
                }
                io::Result::Ok(!flush.has_many())
            })?;
        }
        flush.finish().context("flush the layers")
    }
}
