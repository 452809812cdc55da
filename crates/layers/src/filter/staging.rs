//! A file's mode and content as git would store them. The rules for line endings are those of git's
//! `convert.c`.

use std::io;

use execd_sys::fs::Meta;
use rustix::fs::FileType;

use crate::blob::Blob;
use crate::compare::Side;

const EXECUTABLE: &str = "100755";
const REGULAR: &str = "100644";

/// Absent for a kind of file that git does not store.
pub fn git_mode(meta: &Meta) -> Option<&'static str> {
    match meta.kind {
        FileType::RegularFile => Some(if meta.mode & 0o100 == 0 { REGULAR } else { EXECUTABLE }),
        FileType::Symlink => Some("120000"),
        _ => None,
    }
}

/// Whether CRLF becomes LF.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LineEndings {
    #[default]
    Keep,
    Convert,
    /// Only in a file that looks like text, and that was not stored with CRLF before.
    ConvertText,
}

/// How one path is staged. The default takes a file as it is.
#[derive(Default)]
pub struct Staging {
    pub line_endings: LineEndings,
    /// The id of its blob in the index.
    pub staged_id: Option<Vec<u8>>,
    /// Set where the repository does not trust the file's own mode.
    pub is_executable: Option<bool>,
    pub uses_sha256: bool,
    /// An attribute by which git would change the content further, as it does for LFS.
    pub unapplied_attribute: Option<&'static str>,
}

impl Staging {
    pub fn mode(&self, meta: &Meta) -> Option<&'static str> {
        match self.is_executable.filter(|_| meta.kind.is_file()) {
            Some(is_executable) => Some(if is_executable { EXECUTABLE } else { REGULAR }),
            None => git_mode(meta),
        }
    }

    pub fn may_convert(&self) -> bool {
        self.line_endings != LineEndings::Keep
    }

    /// The old content and the new. A side that is absent is empty.
    pub fn blobs(&self, old: Option<Side>, new: Option<Side>) -> io::Result<[Blob; 2]> {
        let [mut from, mut to] = [Blob::read(old)?, Blob::read(new)?];
        let is_file = |side: Option<Side>| side.is_some_and(|side| side.meta.kind.is_file());
        let mut was_stored_with_crlf = false;
        if is_file(old)
            && (self.may_convert() || self.staged_id.is_some())
            && let Some(converted) = without_crlf(&from)
        {
            // The index tells what the repository has, even if the attributes have changed since.
            if self.is_staged(&from)? {
                was_stored_with_crlf = looks_like_text(&from);
            } else if self.converts(&from) || self.is_staged(&converted)? {
                from = converted;
            }
        }
        if is_file(new)
            && self.converts(&to)
            && !(was_stored_with_crlf && self.line_endings == LineEndings::ConvertText)
        {
            to = without_crlf(&to).unwrap_or(to);
        }
        Ok([from, to])
    }

    fn is_staged(&self, blob: &Blob) -> io::Result<bool> {
        self.staged_id.as_ref().map_or(Ok(false), |id| Ok(*id == blob.id(self.uses_sha256)?))
    }

    fn converts(&self, blob: &Blob) -> bool {
        match self.line_endings {
            LineEndings::Keep => false,
            LineEndings::Convert => true,
            LineEndings::ConvertText => looks_like_text(blob),
        }
    }
}

/// `None` if it has no CRLF, or is too large to be held in memory.
fn without_crlf(blob: &Blob) -> Option<Blob> {
    let Blob::Small(bytes) = blob else { return None };
    if !bytes.contains(&b'\r') {
        return None;
    }
    let mut converted = Vec::with_capacity(bytes.len());
    for line in bytes.split_inclusive(|byte| *byte == b'\n') {
        match line.strip_suffix(b"\r\n") {
            Some(text) => converted.extend(text.iter().chain(b"\n")),
            None => converted.extend(line),
        }
    }
    (converted.len() < bytes.len()).then_some(Blob::Small(converted))
}

/// Whether it has no NUL, no CR without an LF, and few control characters.
fn looks_like_text(blob: &Blob) -> bool {
    let Blob::Small(bytes) = blob else { return false };
    // DOS ends a text file with Ctrl-Z.
    let bytes = bytes.strip_suffix(b"\x1a").unwrap_or(bytes);
    let mut printable = 0_usize;
    let mut control = 0;
    for (index, byte) in bytes.iter().enumerate() {
        match byte {
            0 => return false,
            b'\r' if bytes.get(index + 1) != Some(&b'\n') => return false,
            b'\r' | b'\n' => {}
            0x08 | b'\t' | 0x0c | 0x1b => printable += 1,
            1..0x20 | 0x7f => control += 1,
            _ => printable += 1,
        }
    }
    printable / 128 >= control
}
