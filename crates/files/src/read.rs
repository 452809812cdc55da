//! Opens files for reading, and cuts lines out of them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};

use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use crate::entry::Entry;
use crate::error::{Error, Result, with_context};
use crate::lookup::{FinalSymlink, ResolvedPath};
use crate::node::Node;
use crate::target::FileOps;

pub(crate) const BLOCK_BYTES: usize = 128 << 10;

/// Reading or writing a FIFO or a device may never end, and merely opening one can act on it.
pub(crate) fn ensure_regular(node: &Node) -> Result<()> {
    match node.kind() {
        FileType::RegularFile => Ok(()),
        FileType::Directory => Err(Error::other("it is a directory")),
        _ => Err(Error::other("it is not a regular file")),
    }
}

impl FileOps {
    /// Opens what was a regular file a moment ago, if it still is.
    pub(crate) fn open_regular(&self, directory: &Node, name: &OsStr, flags: OFlags) -> Result<Node> {
        let node = self.child(directory, name, flags)?.ok_or(Errno::NOENT)?;
        ensure_regular(&node).map(|()| node)
    }

    pub(crate) fn open_resolved(&self, resolved: &ResolvedPath) -> Result<Node> {
        ensure_regular(resolved.existing()?)?;
        self.open_regular(&resolved.directory, &resolved.name, OFlags::RDONLY)
    }

    /// Opens a regular file, following symlinks.
    pub fn read(&self, path: &str) -> Result<(File, Entry)> {
        let path = self.absolute(path)?;
        with_context("read", &path, || {
            let node = match self.own_file(&path, OFlags::RDONLY)? {
                Some(node) => node,
                None => self.open_resolved(&self.find(&path, FinalSymlink::Follow)?)?,
            };
            Ok((node.fd.into(), self.describe(&path, &node.meta)))
        })
    }
}

/// Copies `count` lines after the first `skipped`, without their endings and joined by `\n`. A
/// line may be of any length.
pub fn copy_lines(file: impl Read, skipped: u64, count: u64, sink: &mut impl Write) -> io::Result<()> {
    let mut file = BufReader::with_capacity(BLOCK_BYTES, file);
    for _ in 0..skipped {
        if file.skip_until(b'\n')? == 0 {
            return Ok(());
        }
    }
    for line in 0..count {
        if file.fill_buf()?.is_empty() {
            break;
        }
        if line > 0 {
            sink.write_all(b"\n")?;
        }
        copy_line(&mut file, sink)?;
    }
    Ok(())
}

fn copy_line(file: &mut impl BufRead, sink: &mut impl Write) -> io::Result<()> {
    // Carriage returns wait until it is known whether text follows them.
    let mut returns = 0;
    loop {
        let block = file.fill_buf()?;
        let end = memchr::memchr(b'\n', block);
        let piece = &block[..end.unwrap_or(block.len())];
        let text = piece.iter().rposition(|byte| *byte != b'\r').map_or(0, |last| last + 1);
        if text > 0 {
            (0..std::mem::take(&mut returns)).try_for_each(|_| sink.write_all(b"\r"))?;
            sink.write_all(&piece[..text])?;
        }
        returns += piece.len() - text;
        let used = end.map_or(block.len(), |end| end + 1);
        file.consume(used);
        if end.is_some() || used == 0 {
            return Ok(());
        }
    }
}
