//! Hard links, also to a file of a lower layer.
//!
//! An overlay cannot show one inode from two layers. So such a file is copied into this layer, with every
//! name that it still has.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use execd_layers::{Attributes, Directory, Need, descend};
use execd_sys::fs::{Meta, Order};
use rustix::fs::{AtFlags, FileType, linkat};

use super::create::{self, Content};
use super::merged::Found;
use super::{Parent, Unpacker, paths};
use crate::error::{ImageError, invalid};

/// For each lower layer that was searched, the paths of its files with several names, by inode.
#[derive(Default)]
pub struct LowerNames(HashMap<usize, HashMap<u64, Vec<PathBuf>>>);

impl LowerNames {
    fn of(&mut self, level: usize, layer: &Path, file: &Meta) -> io::Result<Vec<PathBuf>> {
        if file.links < 2 {
            return Ok(Vec::new());
        }
        let names = match self.0.entry(level) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(list_links(layer)?),
        };
        Ok(names.remove(&file.inode).unwrap_or_default())
    }
}

fn list_links(layer: &Path) -> io::Result<HashMap<u64, Vec<PathBuf>>> {
    let root = Directory::open(layer, Need::Read)?;
    let mut names: HashMap<u64, Vec<PathBuf>> = HashMap::new();
    for (name, _) in root.entries()? {
        descend(&root, &name, |order, found| {
            if order == Order::Pre && !found.meta.is_dir() && found.meta.links > 1 {
                names.entry(found.meta.inode).or_default().push(found.path.into());
            }
            io::Result::Ok(true)
        })?;
    }
    Ok(names)
}

impl Unpacker<'_> {
    pub(super) fn link(&mut self, parent: &Parent, name: &OsStr, target: &[u8]) -> Result<(), ImageError> {
        let named = paths::clean(target)?;
        let Some((target_parent, target_name)) = named.parent().zip(named.file_name()) else {
            invalid!("it is a hard link to the root");
        };
        let target_parent = paths::resolve(&self.stack, target_parent)?;
        let target = target_parent.join(target_name);
        let path = parent.path.join(name);
        if target == path {
            return Ok(());
        }
        match self.stack.find_path(&target)? {
            Some(found) if found.meta.is_dir() => invalid!("it is a hard link to the directory {named:?}"),
            _ if target.starts_with(&path) => invalid!("it is a hard link to {named:?}, which it replaces"),
            // The target was a device node.
            Some(found) if found.meta.is_whiteout() => {
                return self.replace_with_whiteout(parent, name);
            }
            Some(found) if found.level == 0 => {}
            Some(found) => self.copy_up(&target, &found)?,
            None if self.is_alone => {
                self.outcome.needs_lowers = true;
                return Ok(());
            }
            None => invalid!("it is a hard link to {named:?}, which the image does not have"),
        }
        let from = self.open(&target_parent)?;
        self.replace(parent, name, || Ok(linkat(&from, target_name, &parent.fd, name, AtFlags::empty())?))
    }

    fn copy_up(
        &mut self,
        path: &Path,
        Found { level, parent: lower, meta }: &Found,
    ) -> Result<(), ImageError> {
        let (parent, name) = self.parent_and_name(path)?;
        self.allowance.spend_bytes(meta.size)?;
        let plain = Attributes { mode: meta.mode, uid: meta.uid, gid: meta.gid, xattrs: Vec::new() };
        let owners = self.owners;
        let copy = |mut content: Content, attributes: &Attributes| {
            create::leaf(&parent.fd, name, &mut content, attributes, meta.mtime, owners)
        };
        match meta.kind {
            FileType::Symlink => copy(Content::Symlink(&lower.read_link(name)?), &plain)?,
            FileType::Fifo => copy(Content::Fifo, &plain)?,
            _ => {
                let (file, _, attributes) = lower.open_file(name)?;
                copy(Content::File(&mut BufReader::with_capacity(120 << 10, file)), &attributes)?;
            }
        }
        for other in self.lower_names.of(*level, &self.layers[*level], meta)? {
            if self.stack.find_path(&other)?.is_some_and(|shown| shown.meta.is_same_file(meta)) {
                self.allowance.spend_entry()?;
                let (other_parent, other_name) = self.parent_and_name(&other)?;
                linkat(&parent.fd, name, &other_parent.fd, other_name, AtFlags::empty())?;
            }
        }
        Ok(())
    }

    fn parent_and_name<'p>(
        &mut self,
        path: &'p Path,
    ) -> Result<(std::rc::Rc<Parent>, &'p OsStr), ImageError> {
        let (parent, name) = path.parent().zip(path.file_name()).expect("a file is not the root");
        Ok((self.parent(parent)?, name))
    }
}
