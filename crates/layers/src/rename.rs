//! Keeps what the top layer shows from changing when its changes reach the workspace beneath it.
//!
//! A renamed directory reads its content from the old name, which a commit removes, so that content
//! is copied into the layer. A new directory would start to merge with its committed copy, and
//! files deleted from it would come back. Both are then marked opaque. This comes before a commit,
//! and before the layer is frozen.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use rustix::fs::{AtFlags, Mode, mkdirat, renameat, syncfs, unlinkat, utimensat};

use crate::copy::copy;
use crate::directory::{Directory, Need};
use crate::frame::{Frame, Leaf};
use crate::layer::{Layer, LayerError};
use crate::meta::{self, Meta};
use crate::tree;
use crate::walk::{Visit, Walk};

/// The new path of each renamed directory, by its old one.
pub type Renames = BTreeMap<PathBuf, PathBuf>;

/// What goes with a layer while nothing writes to it.
#[derive(Clone, Copy)]
pub struct MountContext<'a> {
    /// The overlay that uses it, if one is mounted.
    pub merged: Option<BorrowedFd<'a>>,
    /// Paths in the workspace that must stay as they are.
    pub protected: &'a [PathBuf],
    /// Is told how many bytes were copied into the layer.
    pub grew: &'a dyn Fn(u64),
}

/// Refuses if the copies would take the top past `room` bytes.
pub fn detach(layer: &Layer, surroundings: MountContext, room: Option<u64>) -> Result<Renames, LayerError> {
    let renames = mark_opaque(layer, surroundings.protected, false)?;
    if !renames.is_empty() {
        let before = layer.usage();
        if let Some(room) = room
            && before.saturating_add(bytes_beneath(layer, surroundings.protected)?) > room
        {
            return Err(LayerError::OverQuota);
        }
        let copied = copy_up(layer, surroundings);
        (surroundings.grew)(layer.usage().saturating_sub(before));
        copied?;
        mark_opaque(layer, surroundings.protected, true)?;
        if surroundings.merged.is_none() {
            // A retained layer is trusted after a reboot, when the old names may be gone.
            syncfs(layer.open_level(0)?).context("flush the layer")?;
        }
    }
    Ok(renames)
}

/// The size of what renamed directories still read from their old names.
fn bytes_beneath(layer: &Layer, protected: &[PathBuf]) -> Result<u64, LayerError> {
    let (mut walk, mut bytes) = (Walk::of_levels(layer, protected, 0..1)?, 0);
    while let Some(visit) = walk.next()? {
        bytes += match visit {
            Visit::Leaf(leaf) if leaf.source.level > 0 => tree::weight(leaf.meta.allocated),
            Visit::Enter if walk.frame().top().is_none() => tree::weight(walk.frame().meta.allocated),
            _ => 0,
        };
    }
    Ok(bytes)
}

/// Renamed directories are marked only once they are `copied`.
fn mark_opaque(layer: &Layer, protected: &[PathBuf], copied: bool) -> Result<Renames, LayerError> {
    let (mut walk, mut renames) = (Walk::of_levels(layer, protected, 0..1)?, Renames::new());
    let markers = layer.origin.markers;
    while let Some(visit) = walk.next()? {
        let (Visit::Leave, frame) = (visit, walk.frame()) else { continue };
        renames.extend(frame.moved_from.clone().map(|old| (old, walk.path().into())));
        if let Some(top) = frame.top()
            && (frame.is_new(markers)? || copied && frame.moved_from.is_some())
        {
            let writable = Directory::open(&fd_path(top), Need::Write)?;
            markers.make_opaque(&writable).context(format_args!("mark {:?} in the layer", walk.path()))?;
        }
    }
    Ok(renames)
}

/// Writing behind a live overlay corrupts its view, so a mounted layer is filled through it.
fn copy_up(layer: &Layer, MountContext { merged, protected, .. }: MountContext) -> Result<(), LayerError> {
    let mut walk = Walk::of_levels(layer, protected, 0..1)?;
    let root = match merged {
        Some(merged) => Directory::open(&fd_path(merged), Need::Read)?,
        None => layer.open_level(0)?,
    };
    let mounted = merged.is_some();
    let mut stack = vec![root];
    walk.next()?;
    while let Some(visit) = walk.next()? {
        let (frame, here) = (walk.frame(), stack.last().expect("the stack follows the walk"));
        match visit {
            Visit::Enter => {
                if mounted && frame.top().is_none() {
                    check_shown(
                        walk.parent().unwrap_or(frame),
                        walk.path().parent().unwrap_or(walk.path()),
                        here,
                        &frame.name,
                        &frame.meta,
                    )?;
                }
                match frame.top() {
                    Some(_) => {}
                    None if mounted => touch(here, &frame.name, &frame.meta)?,
                    None => mkdirat(here, &frame.name, Mode::RWXU).map_err(io::Error::from)?,
                }
                let mut directory = here.existing_child(&frame.name, Need::Read)?;
                if frame.top().is_none() && !mounted {
                    directory.set_attributes(&frame.attributes()?)?;
                }
                stack.push(directory);
            }
            Visit::Leaf(leaf) if leaf.source.level > 0 => {
                if mounted {
                    check_shown(frame, walk.path(), here, &leaf.name, &leaf.meta)?;
                }
                if mounted { touch(here, &leaf.name, &leaf.meta) } else { copy_in(layer, &leaf, here) }
                    .context(format_args!("copy {:?} into the layer", walk.path().join(&leaf.name)))?;
            }
            Visit::Leaf(_) | Visit::Deleted(..) => {}
            Visit::Leave => {
                if frame.moved_from.is_some() && !mounted {
                    meta::set_times(here, frame.meta.times())?;
                }
                stack.pop();
            }
        }
    }
    Ok(())
}

/// Refuses unless the overlay shows this entry of the renamed directory at `path`. While a process
/// holds that directory, the overlay goes on showing what the workspace had before.
fn check_shown(
    frame: &Frame,
    path: &Path,
    merged: &Directory,
    name: &OsStr,
    meta: &Meta,
) -> Result<(), LayerError> {
    if merged.stat(name)?.is_some_and(|shown| shown.kind == meta.kind) {
        return Ok(());
    }
    let old = frame.moved_from.as_deref().unwrap_or(path);
    Err(LayerError::Refused(format!(
        "the session renamed {old:?} to {path:?}, and a process still uses it, but the workspace's {:?} has changed; \
         try again once that process has ended",
        old.join(name)
    )))
}

/// Copies aside first, so that an interrupted copy cannot pass for the file.
fn copy_in(layer: &Layer, leaf: &Leaf, to: &Directory) -> io::Result<()> {
    let (aside, draft) = (layer.open_home(Need::Write)?, OsStr::new("copy"));
    let _ = unlinkat(&aside, draft, AtFlags::empty());
    copy(leaf, &aside, draft, None)?;
    Ok(renameat(&aside, draft, to, &leaf.name)?)
}

/// Setting the times that a file already has makes the overlay copy it up.
fn touch(directory: &Directory, name: &OsStr, meta: &Meta) -> io::Result<()> {
    Ok(utimensat(directory, name, &meta.times().into(), AtFlags::SYMLINK_NOFOLLOW)?)
}
