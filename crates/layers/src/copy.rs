//! Copies one file, symlink or special file with all that belongs to it, compares it or fingerprints it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use execd_sys::fd::fd_path;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use xxhash_rust::xxh3::Xxh3Default;

use crate::commit::CommitReport;
use crate::directory::Directory;
use crate::frame::Leaf;
use crate::meta::{self, Attributes, Meta, is_privileged_xattr};

const CHUNK_BYTES: usize = 128 << 10;
const SET_ID_BITS: u32 = 0o6000;

/// Takes away what would grant privilege on the host, and reports it.
pub struct Filter<'a> {
    pub privileged: bool,
    pub path: &'a Path,
    pub report: &'a mut CommitReport,
}

impl Filter<'_> {
    fn set_id_bits(&mut self, attributes: &mut Attributes) {
        if !self.privileged && attributes.mode & SET_ID_BITS != 0 {
            attributes.mode &= !SET_ID_BITS;
            self.report.note_drop(self.path, "setuid or setgid bit");
        }
    }

    pub fn xattrs(&mut self, attributes: &mut Attributes) {
        let dropped =
            attributes.xattrs.extract_if(.., |(name, _)| !self.privileged && is_privileged_xattr(name));
        let names = dropped.map(|(name, _)| name).collect();
        self.note_xattrs(names);
    }

    pub fn note_xattrs(&mut self, names: Vec<OsString>) {
        for name in names {
            self.report.note_drop(self.path, format!("attribute {}", name.display()));
        }
    }
}

/// Creates `to_name` in `to`. Returns the new file if it is a regular one.
pub fn copy(
    leaf: &Leaf,
    to: &Directory,
    to_name: &OsStr,
    filter: Option<Filter>,
) -> io::Result<Option<File>> {
    let (from, name, meta) = (&leaf.source.directory, &leaf.name, &leaf.meta);
    match meta.kind {
        FileType::RegularFile => {
            let (source, meta, mut attributes) = from.open_file(name)?;
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(fs::openat(to, to_name, flags, Mode::RUSR | Mode::WUSR)?);
            copy_content(&source, &meta, &file)?;
            match filter {
                Some(mut filter) => {
                    filter.set_id_bits(&mut attributes);
                    filter.xattrs(&mut attributes);
                    filter.note_xattrs(attributes.apply(&file)?);
                }
                None => drop(attributes.apply(&file)?),
            }
            meta::set_times(&file, meta.times())?;
            return Ok(Some(file));
        }
        FileType::Symlink => fs::symlinkat(from.read_link(name)?, to, to_name)?,
        kind => fs::mknodat(to, to_name, kind, Mode::empty(), fs::makedev(meta.device.0, meta.device.1))?,
    }
    // Opening these for real would follow the link, block, or wake a driver.
    let pinned = fs::openat(to, to_name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    fs::chownat(
        &pinned,
        "",
        Some(Uid::from_raw(meta.uid)),
        Some(Gid::from_raw(meta.gid)),
        AtFlags::EMPTY_PATH,
    )?;
    if meta.kind != FileType::Symlink {
        fs::chmod(fd_path(&pinned), Mode::from_raw_mode(meta.mode))?;
    }
    fs::utimensat(to, to_name, &meta.times().into(), AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(None)
}

/// Holes stay holes.
fn copy_content(source: &File, meta: &Meta, mut file: &File) -> io::Result<()> {
    for_each_extent(source, meta, |start, data| {
        file.seek(SeekFrom::Start(start))?;
        io::copy(data, &mut file).map(drop)
    })?;
    file.set_len(meta.size)
}

/// Gives `take` each stretch of a file that is not a hole, with its offset.
fn for_each_extent(
    mut file: &File,
    meta: &Meta,
    mut take: impl FnMut(u64, &mut io::Take<&File>) -> io::Result<()>,
) -> io::Result<()> {
    if meta.allocated >= meta.size {
        return take(0, &mut file.take(meta.size));
    }
    let mut end = 0;
    loop {
        let start = match fs::seek(file, fs::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            found => found?,
        };
        end = fs::seek(file, fs::SeekFrom::Hole(start))?;
        file.seek(SeekFrom::Start(start))?;
        take(start, &mut file.take(end - start))?;
    }
}

/// Whether two entries have the same kind and content. Holes in both are not read.
pub fn same_content(leaf: &Leaf, directory: &Directory, other: &Meta) -> io::Result<bool> {
    let (ours, name, meta) = (&leaf.source.directory, &leaf.name, &leaf.meta);
    if (meta.kind, meta.size, meta.device) != (other.kind, other.size, other.device) {
        return Ok(false);
    }
    match meta.kind {
        FileType::Symlink => Ok(ours.read_link(name)? == directory.read_link(name)?),
        FileType::RegularFile => {
            let (a, b) = (ours.open_file(name)?.0, directory.open_file(name)?.0);
            Ok(agrees(&a, meta, &b)? && (meta.allocated >= meta.size || agrees(&b, other, &a)?))
        }
        _ => Ok(true),
    }
}

/// Whether `other` has the same bytes wherever `file` has no hole.
fn agrees(file: &File, meta: &Meta, other: &File) -> io::Result<bool> {
    let (mut same, mut theirs) = (true, Vec::new());
    for_each_extent(file, meta, |mut offset, data| {
        let mut reader = BufReader::with_capacity(CHUNK_BYTES, data);
        while same && let chunk @ [_, ..] = reader.fill_buf()? {
            theirs.resize(chunk.len(), 0);
            same = other.read_exact_at(&mut theirs, offset).is_ok() && theirs == chunk;
            offset += theirs.len() as u64;
            reader.consume(theirs.len());
        }
        Ok(())
    })?;
    Ok(same)
}

/// A fingerprint of all that `copy` carries over, apart from times. The ledger stores it.
pub fn digest(from: &Directory, name: &OsStr, meta: &Meta) -> io::Result<u128> {
    let mut hash = Xxh3Default::new();
    let status = (meta.kind.as_raw_mode(), meta.mode, meta.uid, meta.gid, meta.size, meta.device);
    hash.update(&postcard::to_stdvec(&status).map_err(io::Error::other)?);
    if meta.kind == FileType::Symlink {
        hash.update(&from.read_link(name)?);
    } else if meta.kind == FileType::RegularFile {
        let (file, _, attributes) = from.open_file(name)?;
        hash.update(&postcard::to_stdvec(&attributes).map_err(io::Error::other)?);
        for_each_extent(&file, meta, |start, data| {
            hash.update(&start.to_le_bytes());
            let mut reader = BufReader::with_capacity(CHUNK_BYTES, data);
            while let chunk @ [_, ..] = reader.fill_buf()? {
                let length = chunk.len();
                hash.update(chunk);
                reader.consume(length);
            }
            Ok(())
        })?;
    }
    Ok(hash.digest128())
}
