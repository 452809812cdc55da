//! Exports layers that never change again as the tar of one OCI layer. The same layers give the same bytes.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::{Meta, may_mount};
use execd_sys::process::SubordinateIds;
use tar::{Builder, EntryType};

use super::oci_tar::{Archive, HardLinks, OPAQUE_MARKER, SizeLimit};
use crate::error::LayerError;
use crate::stack::{Stack, Step};

/// A directory of an image, all of whose content a layer replaces.
pub struct Placement<'a> {
    /// Relative to the image's root.
    pub directory: &'a Path,
    /// The directories on the way to it that the image has, parents first. A layer that left them out
    /// would reset their modes under some container engines.
    pub parents: Vec<(&'a Path, Meta)>,
}

/// `directories` has the top one first. Without a `placement`, they are changes to the image's root.
pub fn write_stack(
    directories: &[PathBuf],
    placement: Option<Placement>,
    sink: impl Write,
) -> Result<(), LayerError> {
    let mut archive = Archive(Builder::new(sink));
    let mut links = HardLinks::default();
    let owned = owner_in_image();
    let (prefix, parents) = placement.map(|placement| (placement.directory, placement.parents)).unzip();
    for (path, meta) in parents.into_iter().flatten() {
        archive.append(&path.join(""), EntryType::Directory, &owned(meta), b"", &[], io::empty())?;
    }
    Stack::of(directories, prefix.is_some())?.visit(|inner, step| {
        let is_root = inner.as_os_str().is_empty();
        let path = prefix.map_or_else(|| inner.to_owned(), |prefix| prefix.join(inner));
        SizeLimit::check_name(&path)?;
        let appended = match step {
            Step::Enter { directory, is_opaque } => {
                let name = if path.as_os_str().is_empty() { "./".into() } else { path.join("") };
                let xattrs = directory.attributes()?.xattrs;
                archive.append(
                    &name,
                    EntryType::Directory,
                    &owned(directory.meta()?),
                    b"",
                    &xattrs,
                    io::empty(),
                )?;
                if is_opaque || is_root && prefix.is_some() {
                    archive.append_marker(&path.join(OPAQUE_MARKER))?;
                }
                Ok(())
            }
            Step::Leaf(mut leaf) => {
                leaf.meta = owned(leaf.meta);
                archive.append_leaf(&leaf, &path, links.earlier_name(&leaf, &path))
            }
            Step::Deleted => archive.append_whiteout(&path),
            Step::Leave(_) | Step::Skipped(_) => Ok(()),
        };
        Ok(appended.context(format_args!("export {path:?}"))?)
    })?;
    Ok(archive.0.into_inner()?.flush()?)
}

/// Under a daemon without root, a container sees the daemon's files as root's, and its other users have
/// subordinate ids.
fn owner_in_image() -> impl Fn(Meta) -> Meta {
    let is_root = may_mount();
    move |meta| {
        if is_root {
            return meta;
        }
        let (uid, gid) =
            SubordinateIds::get().map_or((None, None), |ids| ids.in_container(meta.uid, meta.gid));
        Meta { uid: uid.unwrap_or(0), gid: gid.unwrap_or(0), ..meta }
    }
}
