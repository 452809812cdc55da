//! Keeps the session's view the same when its changes reach the workspace beneath it.
//!
//! A renamed directory reads its content from the old name, which commit removes, so that content
//! is copied into the layer. A new directory would start to merge with its committed copy, and
//! files deleted from it would come back. Both are then marked opaque.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Mode, mkdirat, utimensat};

use super::{CommitOptions, CommitReport, copy};
use crate::layer::directory::{Directory, Need};
use crate::layer::meta::{self, Meta};
use crate::layer::walk::{Visit, Walk};
use crate::layer::{Layer, LayerError};
use crate::{Context, descriptor_path};

/// Directories of the workspace that the session knows by another name: that name, by their own.
pub type Renames = BTreeMap<PathBuf, PathBuf>;

/// Returns the renames that leave no directory at the old name.
pub fn detach(
    layer: &Layer,
    options: &CommitOptions,
    report: &mut CommitReport,
) -> Result<Renames, LayerError> {
    let mut renames = mark_opaque(layer, options, false)?;
    if !renames.is_empty() {
        let before = layer.usage();
        let copied = copy_up(layer, options);
        report.layer_growth += layer.usage().saturating_sub(before);
        copied?;
        mark_opaque(layer, options, true)?;
        let upper = layer.open_upper()?;
        renames.retain(|old, _| matches!(upper.child(old, Need::Read), Ok(None)));
    }
    Ok(renames)
}

/// Renamed directories are marked only once they are `copied`.
fn mark_opaque(layer: &Layer, options: &CommitOptions, copied: bool) -> Result<Renames, LayerError> {
    let (mut walk, mut renames) = (Walk::new(layer, options.protected)?, Renames::new());
    while let Some(visit) = walk.next()? {
        let (Visit::Leave, frame) = (visit, walk.frame()) else { continue };
        renames.extend(frame.moved_from().map(|old| (old.into(), walk.path().into())));
        let is_new = frame.target.is_none() && frame.hidden_since.is_none();
        if let Some(upper) = &frame.upper
            && (is_new && !layer.origin.markers.is_copy(upper)? || copied && frame.moved_from().is_some())
        {
            let writable = Directory::open(&descriptor_path(upper), Need::Write)?;
            layer
                .origin
                .markers
                .make_opaque(&writable)
                .step(format_args!("mark {:?} in the layer", walk.path()))?;
        }
    }
    Ok(renames)
}

/// Writing behind a live overlay corrupts its view, so a mounted layer is filled through it.
fn copy_up(layer: &Layer, options: &CommitOptions) -> Result<(), LayerError> {
    let mut walk = Walk::new(layer, options.protected)?;
    let root = match options.merged {
        Some(merged) => Directory::open(&descriptor_path(merged), Need::Read)?,
        None => layer.open_upper()?,
    };
    let mounted = options.merged.is_some();
    let mut stack = vec![root];
    walk.next()?;
    while let Some(visit) = walk.next()? {
        let (frame, here) = (walk.frame(), stack.last().expect("the stack follows the walk"));
        match visit {
            Visit::Enter => {
                match frame.upper {
                    Some(_) => {}
                    None if mounted => touch(here, &frame.name, &frame.meta)?,
                    None => mkdirat(here, &frame.name, Mode::RWXU).map_err(io::Error::from)?,
                }
                let mut directory = here.existing_child(&frame.name, Need::Read)?;
                if frame.upper.is_none() && !mounted {
                    directory.set_attributes(&frame.attributes()?)?;
                }
                stack.push(directory);
            }
            Visit::Leaf(leaf) if !leaf.in_layer => {
                let path = walk.path().join(&leaf.name);
                if mounted {
                    touch(here, &leaf.name, &leaf.meta)
                } else {
                    // Copied aside first, so that an interrupted copy cannot pass for the file.
                    let (layer_directory, draft) =
                        (Directory::open(&layer.directory, Need::Write)?, OsStr::new("copy"));
                    let _ = rustix::fs::unlinkat(&layer_directory, draft, AtFlags::empty());
                    let keep_all =
                        copy::Filter { privileged: true, path: &path, report: &mut CommitReport::default() };
                    copy::copy(frame.source(false), &leaf.name, &leaf.meta, &layer_directory, draft, keep_all)
                        .and_then(|_| Ok(rustix::fs::renameat(&layer_directory, draft, here, &leaf.name)?))
                }
                .step(format_args!("copy {path:?} into the layer"))?;
            }
            Visit::Leaf(_) | Visit::Deleted(_) => {}
            Visit::Leave => {
                if frame.moved_from().is_some() && !mounted {
                    meta::set_times(here, &frame.meta)?;
                }
                stack.pop();
            }
        }
    }
    Ok(())
}

/// Setting the times that a file already has makes the overlay copy it up.
fn touch(directory: &Directory, name: &OsStr, meta: &Meta) -> io::Result<()> {
    Ok(utimensat(directory, name, &meta.timestamps(), AtFlags::SYMLINK_NOFOLLOW)?)
}
