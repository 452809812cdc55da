//! Unpacks an OCI layer into a directory in overlay format.
//! See <https://github.com/opencontainers/image-spec/blob/main/layer.md>.
//!
//! A layer is untrusted. Every write is to a single name in a directory that the kernel has opened below the
//! layer's root without following a symlink, and nothing else writes there meanwhile.
//!
//! Most layers mean the same whatever lies under them, so they are unpacked alone, in parallel. The result
//! says what that assumed. If the layers under it prove that wrong, it is unpacked again over them.

mod create;
mod links;
mod merged;
mod owners;
mod paths;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufRead};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_layers::{Attributes, Directory, Markers, Need, Time, remove_entry};
use execd_sys::fs::stat;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tar::EntryType;

use self::create::Content;
use self::merged::Merged;
use self::owners::Owners;
use crate::allowance::Allowance;
use crate::error::{ImageError, invalid};
use crate::tar_reader::{Entry, TarReader};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// A layer that implies more directories is unpacked over its lower layers, not checked against them.
const MAX_IMPLIED: usize = 1024;
/// The most memory for the paths and attributes of one layer's directories.
const MAX_DIRECTORY_BYTES: usize = 256 << 20;

/// How an unpacked layer relates to those under it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unpacked {
    /// Directories that hold entries but have none of their own, and so got the default attributes.
    implied: Vec<PathBuf>,
    /// It must be unpacked again over the layers under it, whatever they hold.
    pub needs_lowers: bool,
    /// Its root is opaque. An overlay ignores that, so the layers under it must be left out.
    pub hides_lowers: bool,
}

impl Unpacked {
    /// Whether a layer that was unpacked alone is right on top of `lowers`, which are top first.
    pub(crate) fn fits(&self, lowers: &[PathBuf]) -> io::Result<bool> {
        if self.needs_lowers || self.implied.is_empty() {
            return Ok(!self.needs_lowers);
        }
        let root = Merged::open(lowers, Markers::of_this_daemon())?;
        for path in &self.implied {
            let is_symlink = root.find_path(path)?.is_some_and(|found| found.meta.kind.is_symlink());
            let shown = root.descend(path)?.top().map(Directory::attributes).transpose()?;
            if is_symlink || shown.is_some_and(|shown| !is_default(&shown)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn default_attributes() -> Attributes {
    Attributes { mode: 0o755, uid: 0, gid: 0, xattrs: Vec::new() }
}

fn is_default(attributes: &Attributes) -> bool {
    let is_roots = (attributes.uid, attributes.gid) == Owners::of_this_daemon().root();
    attributes.mode == 0o755 && is_roots && attributes.xattrs.is_empty()
}

/// Unpacks `tar` into the empty directory `root`: alone, or over `lowers`, which are top first.
/// It may stop before the end of its input.
pub fn unpack(
    tar: impl BufRead,
    root: &Path,
    lowers: Option<&[PathBuf]>,
    allowance: &Allowance,
) -> Result<Unpacked, ImageError> {
    let layers = [&[root.to_owned()], lowers.unwrap_or_default()].concat();
    let owners = Owners::of_this_daemon();
    let markers = Markers::of_this_daemon();
    let unpacker = Unpacker {
        root: Directory::open(root, Need::Write)?,
        stack: Merged::open(&layers, markers)?,
        markers,
        owners,
        layers,
        is_alone: lowers.is_none(),
        allowance,
        last_parent: None,
        directories: BTreeMap::new(),
        directory_bytes: 0,
        lower_names: Default::default(),
        outcome: Unpacked::default(),
    };
    owners.enter(|| unpacker.run(TarReader::new(tar)))?
}

/// What a directory gets once it is full. Its mode could shut out the daemon, its default ACL would pass to
/// its entries, and each new entry changes its time.
struct Deferred {
    attributes: Attributes,
    mtime: Time,
    is_implied: bool,
}

/// An open directory of the layer.
struct Parent {
    fd: OwnedFd,
    /// Without symlinks.
    path: PathBuf,
}

struct Unpacker<'a> {
    root: Directory,
    /// This layer, and then those under it.
    layers: Vec<PathBuf>,
    stack: Merged,
    owners: Owners,
    markers: Markers,
    is_alone: bool,
    allowance: &'a Allowance,
    /// The last entry's parent, by the name that the entry gave it.
    last_parent: Option<(PathBuf, Rc<Parent>)>,
    directories: BTreeMap<PathBuf, Deferred>,
    directory_bytes: usize,
    lower_names: links::LowerNames,
    outcome: Unpacked,
}

impl Unpacker<'_> {
    fn run(mut self, mut tar: TarReader<impl BufRead>) -> Result<Unpacked, ImageError> {
        let below = self.layers.get(1).map(|path| Directory::open(path, Need::Read)).transpose()?;
        self.imply(Path::new(""), below.as_ref())?;
        let read = |error| match error {
            ImageError::Source(error) => ImageError::Invalid(error.to_string()),
            other => other,
        };
        while let Some(entry) = tar.next_entry().map_err(read)? {
            self.allowance.spend_entry()?;
            self.allowance.check_bytes(entry.size)?;
            let name = OsStr::from_bytes(&entry.path);
            self.add(&entry, &mut tar).map_err(|error| read(error).within(format_args!("entry {name:?}")))?;
            if self.outcome.needs_lowers {
                return Ok(self.outcome);
            }
        }
        self.finish()
    }

    fn add(&mut self, entry: &Entry, content: &mut dyn BufRead) -> Result<(), ImageError> {
        let path = paths::clean(&entry.path)?;
        let deferred =
            || Deferred { attributes: entry.attributes.clone(), mtime: entry.mtime, is_implied: false };
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            if !entry.kind.is_dir() {
                invalid!("the layer's root must be a directory");
            }
            return self.defer(path, deferred());
        };
        // Such as the directories in which aufs kept its own records.
        let is_reserved = |name: &OsStr| name.as_bytes().starts_with(b".wh..wh.");
        if parent.iter().any(|name| name.as_bytes().starts_with(WHITEOUT_PREFIX))
            || is_reserved(name) && name.as_bytes() != OPAQUE_MARKER
        {
            return Ok(());
        }
        let parent = self.parent(parent)?;
        if name.as_bytes() == OPAQUE_MARKER {
            return self.make_opaque(&parent);
        }
        if let Some(deleted) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            return self.delete(&parent, OsStr::from_bytes(deleted));
        }
        let mut content = match entry.kind {
            EntryType::Directory => {
                self.make_directory(&parent, name)?;
                return self.defer(parent.path.join(name), deferred());
            }
            EntryType::Link => return self.link(&parent, name, &entry.link),
            // A sandbox has its own /dev. The node is left out, but it still hides what it replaced.
            EntryType::Char | EntryType::Block => return self.replace_with_whiteout(&parent, name),
            EntryType::Regular => Content::File(content),
            EntryType::Symlink => Content::Symlink(&entry.link),
            EntryType::Fifo => Content::Fifo,
            EntryType::GNUSparse => {
                invalid!("sparse entries are not supported; make the tar without --sparse")
            }
            kind => invalid!("it has the unknown type {:?}", char::from(kind.as_byte())),
        };
        let owners = self.owners;
        self.replace(&parent, name, || {
            create::leaf(&parent.fd, name, &mut content, &entry.attributes, entry.mtime, owners)
        })
    }

    fn open(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
        fs::openat2(&self.root, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    /// Opens the directory that an entry calls `path`, and makes it if need be.
    fn parent(&mut self, path: &Path) -> Result<Rc<Parent>, ImageError> {
        if let Some((last, parent)) = &self.last_parent
            && last.as_os_str() == path.as_os_str()
        {
            return Ok(parent.clone());
        }
        let parent = Rc::new(match self.open(path) {
            Ok(fd) => Parent { fd, path: path.into() },
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
                self.make_parents(&paths::resolve(&self.stack, path)?)?
            }
            Err(errno) => return Err(errno.into()),
        });
        self.last_parent = Some((path.into(), parent.clone()));
        Ok(parent)
    }

    /// `path` passes through no symlink.
    fn make_parents(&mut self, path: &Path) -> Result<Parent, ImageError> {
        let mut parent = Parent { fd: self.open(Path::new(""))?, path: PathBuf::new() };
        let mut shown = self.stack.clone();
        for name in path {
            let path = parent.path.join(name);
            shown = shown.child(name)?;
            match stat(&parent.fd, name) {
                Ok(meta) if meta.is_dir() => {}
                Ok(meta) if !meta.is_whiteout() => invalid!("{path:?} is not a directory"),
                Ok(_) | Err(Errno::NOENT) => {
                    self.allowance.spend_entry()?;
                    self.make_directory(&parent, name)?;
                    self.imply(&path, shown.top())?;
                }
                Err(errno) => return Err(errno.into()),
            }
            parent = Parent { fd: open_child(&parent, name)?, path };
        }
        Ok(parent)
    }

    /// Has a directory without an entry of its own keep the attributes that it has `below`.
    fn imply(&mut self, path: &Path, below: Option<&Directory>) -> Result<(), ImageError> {
        let (attributes, mtime) = match below {
            Some(below) => (below.attributes()?, below.meta()?.mtime),
            None => (default_attributes(), Time(0, 0)),
        };
        self.defer(path.into(), Deferred { attributes, mtime, is_implied: true })
    }

    fn defer(&mut self, path: PathBuf, deferred: Deferred) -> Result<(), ImageError> {
        let xattrs = deferred.attributes.xattrs.iter().map(|(name, value)| 48 + name.len() + value.len());
        self.directory_bytes +=
            size_of::<(PathBuf, Deferred)>() + path.as_os_str().len() + xattrs.sum::<usize>();
        if self.directory_bytes > MAX_DIRECTORY_BYTES {
            let limit = MAX_DIRECTORY_BYTES >> 20;
            return Err(ImageError::TooLarge(format!(
                "the paths of a layer's directories exceed {limit} MiB"
            )));
        }
        self.directories.insert(path, deferred);
        Ok(())
    }

    fn make_directory(&mut self, parent: &Parent, name: &OsStr) -> Result<(), ImageError> {
        match fs::mkdirat(&parent.fd, name, Mode::RWXU) {
            Err(Errno::EXIST) if stat(&parent.fd, name)?.is_dir() => Ok(()),
            Err(Errno::EXIST) => {
                self.remove(parent, name)?;
                fs::mkdirat(&parent.fd, name, Mode::RWXU)?;
                // What it replaces hid the lower layers.
                Ok(self.markers.make_opaque(open_child(parent, name)?)?)
            }
            made => Ok(made?),
        }
    }

    fn make_opaque(&mut self, directory: &Parent) -> Result<(), ImageError> {
        if directory.path.as_os_str().is_empty() {
            self.outcome.hides_lowers = true;
            self.stack.drop_lowers();
            return Ok(());
        }
        Ok(self.markers.make_opaque(&directory.fd)?)
    }

    /// Hides `name` in the lower layers. What this layer has there stays.
    fn delete(&mut self, parent: &Parent, name: &OsStr) -> Result<(), ImageError> {
        if matches!(name.as_bytes(), b"" | b"." | b"..") {
            invalid!("a whiteout must name an entry of its directory");
        }
        match stat(&parent.fd, name) {
            Ok(meta) if meta.is_dir() => Ok(self.markers.make_opaque(open_child(parent, name)?)?),
            Ok(_) => Ok(()),
            Err(Errno::NOENT) => self.replace_with_whiteout(parent, name),
            Err(errno) => Err(errno.into()),
        }
    }

    fn replace_with_whiteout(&mut self, parent: &Parent, name: &OsStr) -> Result<(), ImageError> {
        let create = || Ok(fs::mknodat(&parent.fd, name, FileType::CharacterDevice, Mode::empty(), 0)?);
        self.replace(parent, name, create)?;
        // Without this mark, an overlay lists the whiteouts of a directory that merges with no other.
        Ok(self.markers.mark_as_copy(&parent.fd)?)
    }

    /// Calls `create`, and again after removing whatever has the name.
    fn replace(
        &mut self,
        parent: &Parent,
        name: &OsStr,
        mut create: impl FnMut() -> Result<(), ImageError>,
    ) -> Result<(), ImageError> {
        match create() {
            Err(ImageError::Io(error)) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.remove(parent, name)?;
                create()
            }
            outcome => outcome,
        }
    }

    fn remove(&mut self, parent: &Parent, name: &OsStr) -> Result<(), ImageError> {
        self.last_parent = None;
        match fs::unlinkat(&parent.fd, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            removed => return Ok(removed?),
        }
        let path = parent.path.join(name);
        let below = self.directories.range(path.clone()..).map(|(below, _)| below);
        for below in below.take_while(|below| below.starts_with(&path)).cloned().collect::<Vec<_>>() {
            self.directories.remove(&below);
        }
        Ok(remove_entry(&Directory::reopen(parent.fd.try_clone()?, Need::Write)?, name)?)
    }

    fn finish(mut self) -> Result<Unpacked, ImageError> {
        // Children first, while their parents can still be searched.
        while let Some((path, Deferred { attributes, mtime, is_implied })) = self.directories.pop_last() {
            let finished = self
                .open(&path)
                .map_err(Into::into)
                .and_then(|fd| create::finish(fd, &attributes, mtime, self.owners));
            finished.map_err(|error| error.within(format_args!("entry {path:?}")))?;
            if !is_implied || !self.is_alone {
                continue;
            }
            // The list is stored as JSON.
            if self.outcome.implied.len() < MAX_IMPLIED && path.to_str().is_some() {
                self.outcome.implied.push(path);
            } else {
                self.outcome.needs_lowers = true;
            }
        }
        Ok(self.outcome)
    }
}

fn open_child(parent: &Parent, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    fs::openat(&parent.fd, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}
