//! Exports a layer as a gzipped tar that is a valid OCI image layer.
//! See <https://github.com/opencontainers/image-spec/blob/main/layer.md>.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::{Meta, Time};
use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::fs::FileType;
use tar::{Builder, EntryType, Header};

use crate::error::LayerError;
use crate::frame::Leaf;
use crate::git_index;
use crate::layer::Layer;
use crate::ledger::{Ledger, Stamp};
use crate::walk::{Visit, Walk};

const WHITEOUT_PREFIX: &str = ".wh.";
pub(super) const OPAQUE_MARKER: &str = ".wh..wh..opq";
const BLOCK_BYTES: u64 = 512;

/// A layer that has passed the checks for an export.
pub struct Export {
    layer: Layer,
    protected: Vec<PathBuf>,
    max_bytes: u64,
}

impl Layer {
    /// Finds what would make an export fail, while there is still time to say so.
    pub fn export(&self, protected: Vec<PathBuf>, max_bytes: u64) -> Result<Export, LayerError> {
        let mut walk = Walk::new(self, &protected)?;
        let mut limit = SizeLimit::new(max_bytes);
        let mut links = HardLinks::default();
        while let Some(visit) = walk.next()? {
            match visit {
                Visit::Enter => limit.admit(walk.path(), 0)?,
                Visit::Deleted(name, _) => limit.admit(&walk.path().join(name), 0)?,
                Visit::Leaf(leaf) => {
                    let path = walk.path().join(&leaf.name);
                    limit.admit(
                        &path,
                        if links.earlier_name(&leaf, &path).is_some() { 0 } else { leaf.meta.size },
                    )?;
                }
                Visit::Leave => {}
            }
        }
        Ok(Export { layer: self.clone(), protected, max_bytes })
    }
}

pub(super) struct SizeLimit {
    limit: u64,
    spent: u64,
}

impl SizeLimit {
    pub(super) fn new(limit: u64) -> Self {
        Self { limit, spent: 0 }
    }

    pub(super) fn check_name(path: &Path) -> Result<(), LayerError> {
        if path.file_name().is_some_and(|name| name.as_bytes().starts_with(WHITEOUT_PREFIX.as_bytes())) {
            return Err(LayerError::Refused(format!(
                "an OCI layer cannot hold {path:?}: its name marks a deletion"
            )));
        }
        Ok(())
    }

    pub(super) fn admit(&mut self, path: &Path, bytes: u64) -> Result<(), LayerError> {
        Self::check_name(path)?;
        self.spent = self.spent.saturating_add(bytes).saturating_add(BLOCK_BYTES);
        if self.spent > self.limit { Err(LayerError::TooLarge { limit: self.limit }) } else { Ok(()) }
    }
}

#[derive(Default)]
pub(super) struct HardLinks(HashMap<(usize, u64), PathBuf>);

impl HardLinks {
    pub(super) fn earlier_name(&mut self, leaf: &Leaf, path: &Path) -> Option<&Path> {
        Some(self.0.entry(leaf.link_key()?).or_insert_with(|| path.into()).as_path())
            .filter(|first| *first != path)
    }
}

/// The encoder and the tar builder both write their trailers when dropped. Closing this first
/// keeps a failed export from looking complete.
pub(super) struct Closable<W>(Option<W>);

impl<W: Write> Write for Closable<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.flush()
    }
}

/// Writes the archive that `fill` makes. After an error, `sink` holds a gzip stream without its end.
pub(super) fn write_gzipped<W: Write>(
    sink: W,
    fill: impl FnOnce(&mut Archive<GzEncoder<Closable<W>>>) -> Result<(), LayerError>,
) -> Result<(), LayerError> {
    let mut archive = Archive(Builder::new(GzEncoder::new(Closable(Some(sink)), Compression::new(4))));
    if let Err(error) = fill(&mut archive) {
        archive.0.get_mut().get_mut().0 = None;
        return Err(error);
    }
    Ok(archive.0.into_inner()?.finish()?.flush()?)
}

impl Export {
    /// After an error, `sink` holds a gzip stream without its end.
    pub fn write_to(self, sink: impl Write) -> Result<(), LayerError> {
        write_gzipped(sink, |archive| self.append_all(archive))
    }

    fn append_all(&self, archive: &mut Archive<impl Write>) -> Result<(), LayerError> {
        let mut walk = Walk::new(&self.layer, &self.protected)?;
        let ledger = self.layer.directory().map(Ledger::load).transpose()?.unwrap_or_default();
        // The session may be running, so the first pass proves nothing about this one.
        let mut limit = SizeLimit::new(self.max_bytes);
        let mut links = HardLinks::default();
        // Without the workspace, nothing shows that a whiteout or an opaque directory hides nothing.
        let is_lost = self.layer.origin.lower.is_left_out();
        while let Some(visit) = walk.next()? {
            let frame = walk.frame();
            let directory = walk.path();
            match visit {
                Visit::Enter => {
                    limit.admit(directory, 0)?;
                    let attributes = frame.attributes()?;
                    if !walk.is_at_root() || attributes != self.layer.origin.root {
                        let name =
                            if walk.is_at_root() { Path::new("./").into() } else { directory.join("") };
                        archive.append(
                            &name,
                            EntryType::Directory,
                            &frame.meta,
                            b"",
                            &attributes.xattrs,
                            io::empty(),
                        )?;
                    }
                    let hid_before = ledger.directory(directory).is_some_and(|stamp| stamp.hid_entries);
                    if frame.hidden_since.is_some()
                        && (is_lost || hid_before || !frame.hidden_names()?.is_empty())
                    {
                        archive.append_marker(&directory.join(OPAQUE_MARKER))?;
                    }
                }
                // It came and went within the layers.
                Visit::Deleted(name, covered_since)
                    if !is_lost
                        && covered_since != Time::MAX
                        && frame.existing(&name)?.is_none()
                        && ledger.get(&directory.join(&name)) != Some(&Stamp::Deleted(true)) => {}
                // Tar has no sockets, but what one replaced is gone all the same.
                Visit::Deleted(name, _)
                | Visit::Leaf(Leaf { name, meta: Meta { kind: FileType::Socket, .. }, .. }) => {
                    limit.admit(&directory.join(&name), 0)?;
                    archive.append_whiteout(&directory.join(name))?;
                }
                Visit::Leaf(leaf) => {
                    let path = directory.join(&leaf.name);
                    // One that was committed stays in the diff, as every file does.
                    if git_index::is_refreshed(frame, &path, &leaf) && ledger.leaf(&path).is_none() {
                        continue;
                    }
                    let earlier = links.earlier_name(&leaf, &path);
                    limit.admit(&path, if earlier.is_some() { 0 } else { leaf.meta.size })?;
                    archive.append_leaf(&leaf, &path, earlier).context(format_args!("export {path:?}"))?;
                }
                Visit::Leave => {}
            }
        }
        Ok(())
    }
}

pub(super) struct Archive<W: Write>(pub(super) Builder<W>);

impl<W: Write> Archive<W> {
    pub(super) fn append_leaf(&mut self, leaf: &Leaf, path: &Path, earlier: Option<&Path>) -> io::Result<()> {
        let parent = &leaf.parent.directory;
        let (kind, link) = match (earlier, leaf.meta.kind) {
            (Some(first), _) => (EntryType::Link, first.as_os_str().as_bytes().to_vec()),
            (None, FileType::Symlink) => (EntryType::Symlink, parent.read_link(&leaf.name)?),
            (None, FileType::Fifo) => (EntryType::Fifo, Vec::new()),
            (None, FileType::CharacterDevice) => (EntryType::Char, Vec::new()),
            (None, FileType::BlockDevice) => (EntryType::Block, Vec::new()),
            (None, _) => {
                let (file, _, attributes) = parent.open_file(&leaf.name)?;
                // A file that grows is cut where its header says. One that shrinks fails the export.
                let mut content = file.take(leaf.meta.size);
                self.append(path, EntryType::Regular, &leaf.meta, b"", &attributes.xattrs, &mut content)?;
                return if content.limit() == 0 {
                    Ok(())
                } else {
                    Err(io::Error::other("it shrank while being read"))
                };
            }
        };
        self.append(path, kind, &leaf.meta, &link, &[], io::empty())
    }

    pub(super) fn append(
        &mut self,
        path: &Path,
        kind: EntryType,
        meta: &Meta,
        link: &[u8],
        xattrs: &[(OsString, Vec<u8>)],
        content: impl Read,
    ) -> io::Result<()> {
        let mut header = blank_header(kind);
        header.set_mode(meta.mode);
        header.set_uid(meta.uid.into());
        header.set_gid(meta.gid.into());
        header.set_mtime(meta.mtime.0.try_into().unwrap_or(0));
        header.set_size(if kind.is_file() { meta.size } else { 0 });
        header.set_device_major(meta.rdev.0)?;
        header.set_device_minor(meta.rdev.1)?;

        let mut records = Vec::new();
        match meta.mtime {
            Time(0.., 0) => {}
            Time(seconds @ 0.., nanoseconds) => {
                records.push(("mtime".into(), format!("{seconds}.{nanoseconds:09}").into()))
            }
            Time(seconds, _) => records.push(("mtime".into(), seconds.to_string().into())),
        }
        for (name, value) in xattrs {
            // GNU tar's escapes for the two characters that a record's key cannot hold.
            let name = name.to_string_lossy().replace('%', "%25").replace('=', "%3D");
            records.push((format!("SCHILY.xattr.{name}"), value.clone()));
        }
        self.append_named(header, path, link, records, content)
    }

    pub(super) fn append_marker(&mut self, path: &Path) -> io::Result<()> {
        self.append_named(blank_header(EntryType::Regular), path, b"", Vec::new(), io::empty())
    }

    /// Marks `path` as deleted.
    pub(super) fn append_whiteout(&mut self, path: &Path) -> io::Result<()> {
        let name = [WHITEOUT_PREFIX.as_ref(), path.file_name().unwrap_or_default()].join(OsStr::new(""));
        self.append_marker(&path.with_file_name(name))
    }

    /// Names go in as raw bytes, since the crate's setters would tidy a link's target.
    fn append_named(
        &mut self,
        mut header: Header,
        path: &Path,
        link: &[u8],
        mut records: Vec<(String, Vec<u8>)>,
        content: impl Read,
    ) -> io::Result<()> {
        let fields = header.as_old_mut();
        for (key, field, value) in [
            ("path", &mut fields.name, path.as_os_str().as_bytes()),
            ("linkpath", &mut fields.linkname, link),
        ] {
            let fits = value.len().min(field.len());
            field[..fits].copy_from_slice(&value[..fits]);
            if fits < value.len() {
                records.push((key.into(), value.to_vec()));
            }
        }
        // Without this, a reader takes the names in records for UTF-8, and libarchive fails.
        if records
            .iter()
            .any(|(key, value)| matches!(key.as_str(), "path" | "linkpath") && str::from_utf8(value).is_err())
        {
            records.insert(0, ("hdrcharset".into(), "BINARY".into()));
        }
        header.set_cksum();
        self.0.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;
        self.0.append(&header, content)
    }
}

fn blank_header(kind: EntryType) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    header
}
