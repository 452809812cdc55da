//! Merges several layers into one by copying. It makes no hard link to the originals, since a session
//! would see the link count.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use execd_sys::IoContext;
use execd_sys::fs::{Time, set_times};
use execd_sys::process::SubordinateIds;
use rustix::fs::{FileType, Mode, mkdirat, mknodat};

use crate::copy::copy;
use crate::directory::{Directory, Need};
use crate::error::LayerError;
use crate::frame::{Frame, Leaf};
use crate::link_stage::LinkStage;
use crate::markers::Markers;
use crate::overlay::UPPER;
use crate::tree;
use crate::walk::{Visit, Walk};

/// Fills the empty `upper` in `layer_dir` with all that `walk` reports, which may take up `room` bytes.
pub fn squash(walk: Walk, markers: Markers, layer_dir: &Path, room: u64) -> Result<(), LayerError> {
    SubordinateIds::with_access(|| copy_all(walk, markers, layer_dir, room))
}

fn copy_all(mut walk: Walk, markers: Markers, layer_dir: &Path, room: u64) -> Result<(), LayerError> {
    let layer_dir = Directory::open(layer_dir, Need::Write)?;
    let links = LinkStage::create(&layer_dir)?;
    let mut copier = Copier { markers, links, bytes: 0, stack: vec![layer_dir] };
    while let Some(visit) = walk.next()? {
        copier.bytes += match &visit {
            Visit::Leaf(leaf) if leaf.link_key().is_none_or(|key| !copier.links.has(key)) => {
                tree::weight(leaf.meta.allocated)
            }
            Visit::Enter => tree::weight(walk.frame().meta.allocated),
            Visit::Leaf(_) | Visit::Deleted(..) => tree::weight(0),
            Visit::Leave => 0,
        };
        if copier.bytes > room {
            return Err(LayerError::OverQuota);
        }
        copier.take(&walk, visit).context(format_args!("copy {:?}", Path::new(".").join(walk.path())))?;
    }
    Ok(copier.links.remove(&copier.stack[0])?)
}

struct Copier {
    markers: Markers,
    links: LinkStage<(usize, u64)>,
    bytes: u64,
    stack: Vec<Directory>,
}

impl Copier {
    fn take(&mut self, walk: &Walk, visit: Visit) -> io::Result<()> {
        let frame = walk.frame();
        let here = self.stack.last().expect("the layer's directory is never left");
        match visit {
            Visit::Enter if walk.is_at_root() => {
                self.stack.push(here.existing_child(UPPER.as_ref(), Need::Write)?)
            }
            Visit::Enter => {
                mkdirat(here, &frame.name, Mode::RWXU)?;
                let directory = here.existing_child(&frame.name, Need::Write)?;
                if frame.hidden_since.is_some() || frame.is_new(self.markers)? {
                    self.markers.make_opaque(&directory)?;
                } else {
                    // Without this mark, the overlay would list its deletions as files, once the
                    // workspace's is gone.
                    self.markers.mark_as_copy(&directory)?;
                }
                if let (_, Some(btime)) = frame.identity {
                    self.markers.set_btime(&directory, btime)?;
                }
                self.stack.push(directory);
            }
            Visit::Leaf(leaf) => self.leaf(frame, &leaf)?,
            Visit::Deleted(name, covered_since) => {
                if covered_since == Time::MAX || hides_something(frame, &name)? {
                    mknodat(here, &name, FileType::CharacterDevice, Mode::empty(), 0)?;
                }
            }
            Visit::Leave => {
                let mut directory = self.stack.pop().expect("each leave follows an enter");
                directory.set_attributes(&frame.attributes()?)?;
                set_times(&directory, frame.meta.times())?;
            }
        }
        Ok(())
    }

    fn leaf(&mut self, frame: &Frame, leaf: &Leaf) -> io::Result<()> {
        let here = self.stack.last().expect("the layer's directory is never left");
        let Some(key) = leaf.link_key() else {
            if let Some(file) = copy(leaf, here, &leaf.name)?
                && frame.hidden_since.is_none()
                && frame.began_as_copy(&leaf.name, self.markers)?
            {
                // A commit's check for conflicts reads this. Without root, a read-only file refuses it.
                let _ = self.markers.mark_as_copy(file);
            }
            return Ok(());
        };
        self.links.link(key, here, &leaf.name, |to, name| copy(leaf, to, name).map(drop))
    }
}

/// Whether anything under the layers that are being copied has this name.
fn hides_something(frame: &Frame, name: &OsStr) -> io::Result<bool> {
    for dir in frame.beneath() {
        if dir.directory.stat(name)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
