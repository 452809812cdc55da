//! Exports the differences that the filters select as an OCI layer. It has no opaque directory, which would
//! also delete what they leave out.

use std::io::{self, Write};
use std::path::Path;

use execd_sys::IoContext;
use rustix::fs::FileType;
use tar::EntryType;

use super::oci_tar::{Archive, HardLinks, SizeLimit, write_gzipped};
use crate::compare::Comparison;
use crate::error::LayerError;
use crate::selection::{Scope, Selection};
use crate::walk::{Visit, Walk};

/// A comparison that has passed the checks for an export.
pub struct FilteredExport {
    comparison: Comparison,
    selection: Selection,
    max_bytes: u64,
}

impl Comparison {
    /// Finds what would make an export fail, while there is still time to say so.
    pub fn export(self, max_bytes: u64) -> Result<FilteredExport, LayerError> {
        let selection = Selection::of_differences(&self, None)?;
        let mut limit = SizeLimit::new(max_bytes);
        for (path, chosen) in selection.differences() {
            // The directories on the way are in the archive too.
            for name in self.name(path).iter().rev().skip(1) {
                SizeLimit::check_name(name.as_ref())?;
            }
            limit.admit(self.name(path), chosen.new_bytes.unwrap_or(0))?;
        }
        Ok(FilteredExport { comparison: self, selection, max_bytes })
    }
}

impl FilteredExport {
    /// After an error, `sink` holds a gzip stream without its end.
    pub fn write_to(self, sink: impl Write) -> Result<(), LayerError> {
        let Self { comparison, selection, max_bytes } = self;
        write_gzipped(sink, |archive| {
            append_deletions(archive, &comparison, &selection)?;
            append_entries(archive, &comparison, &selection, max_bytes)
        })
    }
}

fn append_deletions(
    archive: &mut Archive<impl Write>,
    comparison: &Comparison,
    selection: &Selection,
) -> io::Result<()> {
    // What lies below a deleted or replaced directory goes with it. Paths sort directly after their parent.
    let mut covering: Option<&Path> = None;
    let mut differences = selection.differences().peekable();
    while let Some((path, chosen)) = differences.next() {
        let is_chosen_directory = *path == comparison.filters().directory;
        if is_chosen_directory || covering.is_some_and(|covering| path.starts_with(covering)) {
            continue;
        }
        let holds_new_entry = differences
            .peek()
            .is_some_and(|(next, chosen)| next.starts_with(path) && chosen.new_bytes.is_some());
        if chosen.new_bytes.is_none() && !holds_new_entry {
            archive.append_whiteout(comparison.name(path))?;
            covering = Some(path);
        } else if chosen.new_bytes.is_some() && !chosen.is_new_directory {
            covering = Some(path);
        }
    }
    Ok(())
}

fn append_entries(
    archive: &mut Archive<impl Write>,
    comparison: &Comparison,
    selection: &Selection,
    max_bytes: u64,
) -> Result<(), LayerError> {
    let filters = comparison.filters();
    let since = filters.since.as_deref().unwrap_or_default();
    let mut walk = Walk::since(&comparison.layer, &comparison.protected, since)?;
    let is_new = |path: &Path| selection.difference(path).is_some_and(|chosen| chosen.new_bytes.is_some());
    // The session may be running, so the first pass proves nothing about this one.
    let mut limit = SizeLimit::new(max_bytes);
    let mut links = HardLinks::default();
    while let Some(visit) = walk.next()? {
        match visit {
            Visit::Enter if selection.scope(walk.path()) != Scope::Outside => {
                walk.list()?;
                let path = walk.path();
                let is_on_the_way = !filters.directory.starts_with(path) && selection.has_below(path);
                if is_new(path) || is_on_the_way {
                    let frame = walk.frame();
                    let name = comparison.name(path).join("");
                    let xattrs = frame.attributes()?.xattrs;
                    archive.append(&name, EntryType::Directory, &frame.meta, b"", &xattrs, io::empty())?;
                }
            }
            Visit::Leaf(leaf) => {
                let path = walk.path().join(&leaf.name);
                let name = comparison.name(&path);
                if !is_new(&path) {
                    continue;
                }
                // Tar has no sockets, but what one replaced is gone all the same.
                if leaf.meta.kind == FileType::Socket {
                    archive.append_whiteout(name)?;
                    continue;
                }
                let earlier = links.earlier_name(&leaf, name);
                limit.admit(name, if earlier.is_some() { 0 } else { leaf.meta.size })?;
                archive.append_leaf(&leaf, name, earlier).context(format_args!("export {name:?}"))?;
            }
            Visit::Enter | Visit::Deleted(..) | Visit::Leave => {}
        }
    }
    Ok(())
}
