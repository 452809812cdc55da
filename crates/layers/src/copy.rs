//! Copies, compares and hashes one entry of a layer that is not a directory, with its attributes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;

use execd_sys::fd::fd_path;
use execd_sys::fs::{Meta, copy_file, for_each_extent, set_times};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use xxhash_rust::xxh3::Xxh3Default;

use crate::attributes::Attributes;
use crate::directory::Directory;
use crate::frame::Leaf;

const CHUNK_BYTES: usize = 128 << 10;

/// Creates `to_name` in `to`, as a copy of `leaf`. Returns the new file if it is a regular one.
pub fn copy(leaf: &Leaf, to: &Directory, to_name: &OsStr) -> io::Result<Option<File>> {
    copy_with(leaf, to, to_name, |file, attributes| attributes.apply(file).map(drop))
}

/// As `copy`, but `set_attributes` gives a regular file the original's attributes, or some of them.
pub fn copy_with(
    leaf: &Leaf,
    to: &Directory,
    to_name: &OsStr,
    set_attributes: impl FnOnce(&File, Attributes) -> io::Result<()>,
) -> io::Result<Option<File>> {
    let from = &leaf.parent.directory;
    let name = &leaf.name;
    let meta = &leaf.meta;
    match meta.kind {
        FileType::RegularFile => {
            let (original, meta, attributes) = from.open_file(name)?;
            let file = copy_file(&original, &meta, to, to_name, u64::MAX, |_| io::Result::Ok(()))?;
            set_attributes(&file, attributes)?;
            set_times(&file, meta.times())?;
            return Ok(Some(file));
        }
        FileType::Symlink => fs::symlinkat(from.read_link(name)?, to, to_name)?,
        kind => fs::mknodat(to, to_name, kind, Mode::empty(), fs::makedev(meta.rdev.0, meta.rdev.1))?,
    }
    // Opening these for real would follow the link, block, or wake a driver.
    let path_fd = fs::openat(to, to_name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    fs::chownat(
        &path_fd,
        "",
        Some(Uid::from_raw(meta.uid)),
        Some(Gid::from_raw(meta.gid)),
        AtFlags::EMPTY_PATH,
    )?;
    if meta.kind != FileType::Symlink {
        fs::chmod(fd_path(&path_fd), Mode::from_raw_mode(meta.mode))?;
    }
    fs::utimensat(to, to_name, &meta.times().into(), AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(None)
}

/// Whether two entries have the same kind and content. Holes in both are not read.
pub fn same_content(leaf: &Leaf, directory: &Directory, other: &Meta) -> io::Result<bool> {
    let ours = &leaf.parent.directory;
    let name = &leaf.name;
    let meta = &leaf.meta;
    if (meta.kind, meta.size, meta.rdev) != (other.kind, other.size, other.rdev) {
        return Ok(false);
    }
    match meta.kind {
        FileType::Symlink => Ok(ours.read_link(name)? == directory.read_link(name)?),
        FileType::RegularFile => {
            let a = ours.open_file(name)?.0;
            let b = directory.open_file(name)?.0;
            Ok(agrees(&a, meta, &b)? && (!meta.may_have_holes() || agrees(&b, other, &a)?))
        }
        _ => Ok(true),
    }
}

/// Whether `other` has the same bytes wherever `file` has no hole.
fn agrees(file: &File, meta: &Meta, other: &File) -> io::Result<bool> {
    let mut same = true;
    let mut theirs = Vec::new();
    for_each_extent(file, meta, |mut offset, data| {
        let mut reader = BufReader::with_capacity(CHUNK_BYTES, data);
        while same && let chunk @ [_, ..] = reader.fill_buf()? {
            theirs.resize(chunk.len(), 0);
            same = other.read_exact_at(&mut theirs, offset).is_ok() && theirs == chunk;
            offset += theirs.len() as u64;
            reader.consume(theirs.len());
        }
        io::Result::Ok(())
    })?;
    Ok(same)
}

/// A hash of all that `copy` carries over, apart from times. The ledger stores it.
pub fn digest(from: &Directory, name: &OsStr, meta: &Meta) -> io::Result<u128> {
    let mut hash = Xxh3Default::new();
    let status = (meta.kind.as_raw_mode(), meta.mode, meta.uid, meta.gid, meta.size, meta.rdev);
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
            io::Result::Ok(())
        })?;
    }
    Ok(hash.digest128())
}
