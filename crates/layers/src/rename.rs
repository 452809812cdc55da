//! Makes the upper layer independent of the workspace's directories, before a commit changes those or the
//! layer becomes a lower one.
//!
//! The overlay records a renamed directory as a redirect, and reads its content from the old name. A
//! commit removes that name, so the content is first copied into the layer. A new directory would start
//! to merge with its committed copy, and files deleted from it would come back. Both kinds are then
//! marked opaque.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::fs::{Meta, set_times};
use rustix::fs::{AtFlags, Mode, mkdirat, renameat, syncfs, unlinkat, utimensat};

use crate::copy::copy;
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::frame::{Frame, Leaf};
use crate::layer::Layer;
use crate::selection::Selection;
use crate::tree;
use crate::walk::{Visit, Walk};

/// The new path of each renamed directory, by its old one.
pub type Renames = BTreeMap<PathBuf, PathBuf>;

/// How a layer is mounted, for work on it while the session is paused.
#[derive(Clone, Copy)]
pub struct MountContext<'a> {
    /// The overlay that uses it, if one is mounted.
    pub merged: Option<BorrowedFd<'a>>,
    /// Paths in the workspace that must stay as they are.
    pub protected: &'a [PathBuf],
    /// Is told how many bytes were copied into the layer.
    pub on_growth: &'a dyn Fn(u64),
}

/// Turns each redirect into a copy, and marks renamed and new directories opaque. Refuses if the copies
/// would take the upper layer past `room` bytes.
pub fn materialize_renames(
    layer: &Layer,
    context: MountContext,
    room: Option<u64>,
) -> Result<Renames, LayerError> {
    let renames = mark_opaque(layer, Walk::of_levels(layer, context.protected, 0..1)?, false)?;
    if !renames.is_empty() {
        let before = layer.usage();
        if let Some(room) = room
            && before.saturating_add(bytes_to_copy_up(layer, context.protected)?) > room
        {
            return Err(LayerError::OverQuota);
        }
        let copied = copy_up(layer, context);
        (context.on_growth)(layer.usage().saturating_sub(before));
        copied?;
        mark_opaque(layer, Walk::of_levels(layer, context.protected, 0..1)?, true)?;
        if context.merged.is_none() {
            // A retained layer is trusted after a reboot, when the old names may be gone.
            syncfs(layer.open_level(0)?).context("flush the layer")?;
        }
    }
    Ok(renames)
}

/// All that a commit of `selection` needs, if that touches neither end of any rename.
pub fn mark_new_directories(
    layer: &Layer,
    protected: &[PathBuf],
    selection: &Rc<Selection>,
) -> Result<(), LayerError> {
    mark_opaque(layer, Walk::of_levels(layer, protected, 0..1)?.within(selection), false).map(drop)
}

/// The size of what renamed directories still read from their old names.
fn bytes_to_copy_up(layer: &Layer, protected: &[PathBuf]) -> Result<u64, LayerError> {
    let mut walk = Walk::of_levels(layer, protected, 0..1)?;
    let mut bytes = 0;
    while let Some(visit) = walk.next()? {
        bytes += match visit {
            Visit::Leaf(leaf) if leaf.parent.level > 0 => tree::weight(leaf.meta.allocated),
            Visit::Enter if walk.frame().upper().is_none() => tree::weight(walk.frame().meta.allocated),
            _ => 0,
        };
    }
    Ok(bytes)
}

/// Renamed directories are marked only once they are `copied`.
fn mark_opaque(layer: &Layer, mut walk: Walk, copied: bool) -> Result<Renames, LayerError> {
    let mut renames = Renames::new();
    let markers = layer.origin.markers;
    while let Some(visit) = walk.next()? {
        let Visit::Leave = visit else { continue };
        let frame = walk.frame();
        renames.extend(frame.moved_from.clone().map(|old| (old, walk.path().into())));
        if let Some(upper) = frame.upper()
            && (frame.is_new(markers)? || copied && frame.moved_from.is_some())
        {
            let writable = Directory::open(&fd_path(upper), Need::Write)?;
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
        let frame = walk.frame();
        let here = stack.last().expect("the stack follows the walk");
        match visit {
            Visit::Enter => {
                if mounted && frame.upper().is_none() {
                    check_shown(
                        walk.parent().unwrap_or(frame),
                        walk.path().parent().unwrap_or(walk.path()),
                        here,
                        &frame.name,
                        &frame.meta,
                    )?;
                }
                match frame.upper() {
                    Some(_) => {}
                    None if mounted => touch(here, &frame.name, &frame.meta)?,
                    None => mkdirat(here, &frame.name, Mode::RWXU).map_err(io::Error::from)?,
                }
                let mut directory = here.existing_child(&frame.name, Need::Read)?;
                if frame.upper().is_none() && !mounted {
                    directory.set_attributes(&frame.attributes()?)?;
                }
                stack.push(directory);
            }
            Visit::Leaf(leaf) if leaf.parent.level > 0 => {
                if mounted {
                    check_shown(frame, walk.path(), here, &leaf.name, &leaf.meta)?;
                }
                if mounted { touch(here, &leaf.name, &leaf.meta) } else { copy_in(layer, &leaf, here) }
                    .context(format_args!("copy {:?} into the layer", walk.path().join(&leaf.name)))?;
            }
            Visit::Leaf(_) | Visit::Deleted(..) => {}
            Visit::Leave => {
                if frame.moved_from.is_some() && !mounted {
                    set_times(here, frame.meta.times())?;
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

/// Copies to a temporary name first, so that an interrupted copy cannot pass for the file.
fn copy_in(layer: &Layer, leaf: &Leaf, to: &Directory) -> io::Result<()> {
    let layer_dir = layer.open_layer_dir(Need::Write)?;
    let draft = OsStr::new("copy");
    let _ = unlinkat(&layer_dir, draft, AtFlags::empty());
    copy(leaf, &layer_dir, draft)?;
    Ok(renameat(&layer_dir, draft, to, &leaf.name)?)
}

/// Setting the times that a file already has makes the overlay copy it up.
fn touch(directory: &Directory, name: &OsStr, meta: &Meta) -> io::Result<()> {
    Ok(utimensat(directory, name, &meta.times().into(), AtFlags::SYMLINK_NOFOLLOW)?)
}
