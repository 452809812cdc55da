//! Reads git's index files, and compares them by what they stage. See gitformat-index(5).
//!
//! An index also caches each file's times, inode and size, so even `git status` rewrites it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::sync::LazyLock;

use execd_sys::fs::{Meta, Time};
use parking_lot::Mutex;
use sha1::{Digest as _, Sha1};
use sha2::{Digest as _, Sha256};
use xxhash_rust::xxh3::Xxh3Default;

use crate::copy::same_content;
use crate::directory::{Directory, Need};
use crate::frame::{Frame, Leaf};

/// The index of a repository at the workspace's root.
pub const ROOT_INDEX: &str = ".git/index";
/// Room for about two million entries. A larger index is just a file.
const MAX_BYTES: u64 = 256 << 20;
const MAX_NAME_BYTES: u64 = 64 << 10;
const MAX_CACHED_DIGESTS: usize = 1024;
/// The untracked cache, the file system monitor's state, and two tables of offsets.
const CACHE_EXTENSIONS: [&[u8; 4]; 4] = [b"UNTR", b"FSMN", b"EOIE", b"IEOT"];

/// XXH3 of an index without its caches, in two halves because JSON has no 128-bit numbers.
pub type IndexDigest = [u64; 2];

/// What an index stages.
#[derive(Default)]
pub struct Index {
    pub entries: Vec<IndexEntry>,
    pub split: Option<Split>,
}

/// The `link` extension of an index that holds only what has changed since a shared one.
pub struct Split {
    pub shared_id: Vec<u8>,
    /// Which of the shared entries are deleted, and then which are replaced.
    bitmaps: Vec<u8>,
}

impl Split {
    /// All entries, unsorted. The first of `own` have no names, and replace shared ones in order.
    pub fn merge(&self, own: Vec<IndexEntry>, mut shared: Vec<IndexEntry>) -> io::Result<Vec<IndexEntry>> {
        let mut own = own.into_iter();
        let mut input = self.bitmaps.as_slice();
        if !input.is_empty() {
            let deleted = read_bitmap(&mut input, shared.len())?;
            let replaced = read_bitmap(&mut input, shared.len())?;
            for (entry, _) in shared.iter_mut().zip(replaced).filter(|(_, is_replaced)| *is_replaced) {
                let new = own.next().ok_or(io::ErrorKind::InvalidData)?;
                *entry = IndexEntry { name: std::mem::take(&mut entry.name), ..new };
            }
            let mut deleted = deleted.into_iter();
            shared.retain(|_| deleted.next() != Some(true));
        }
        shared.extend(own);
        Ok(shared)
    }
}

/// At most `limit` bits of an EWAH bitmap. See git's technical/bitmap-format.
fn read_bitmap(input: &mut &[u8], limit: usize) -> io::Result<Vec<bool>> {
    let _bit_count: [u8; 4] = bytes(input)?;
    let mut bits = Vec::new();
    let mut literals = 0;
    for _ in 0..u32::from_be_bytes(bytes(input)?) {
        let word = u64::from_be_bytes(bytes(input)?);
        let room = limit - bits.len();
        if literals > 0 {
            literals -= 1;
            bits.extend((0..64).map(|bit| word >> bit & 1 == 1).take(room));
        } else {
            // One bit, the number of words that are full of it, and the number of literal words that follow.
            let run = usize::try_from((word >> 1 & 0xffff_ffff) * 64).unwrap_or(usize::MAX);
            bits.extend(std::iter::repeat_n(word & 1 == 1, run.min(room)));
            literals = word >> 33;
        }
    }
    let _last_marker: [u8; 4] = bytes(input)?;
    Ok(bits)
}

pub struct IndexEntry {
    pub name: Vec<u8>,
    pub id: Vec<u8>,
    pub mode: u32,
    /// Whether git is told not to look at the file, by `--assume-unchanged` or `--skip-worktree`.
    pub is_assumed_unchanged: bool,
}

/// Whether git keeps an index at `path`: that of a repository, a submodule or a linked worktree.
pub fn is_index_path(path: &Path) -> bool {
    if path.file_name() != Some("index".as_ref()) {
        return false;
    }
    let is_in_worktrees = path.iter().nth_back(2) == Some("worktrees".as_ref());
    // An overlay may be on a git directory itself.
    path == "index" || is_in_worktrees || path.iter().any(|name| name == ".git")
}

/// Absent for anything but a well-formed index that can be read.
pub fn digest(parent: &Directory, name: &OsStr, meta: &Meta) -> Option<IndexDigest> {
    parse_file(parent, name, meta, false).map(|(digest, _)| digest)
}

/// Likewise.
pub fn read(parent: &Directory, name: &OsStr, meta: &Meta) -> Option<Index> {
    parse_file(parent, name, meta, true).map(|(_, index)| index)
}

fn parse_file(
    parent: &Directory,
    name: &OsStr,
    meta: &Meta,
    keeps_entries: bool,
) -> Option<(IndexDigest, Index)> {
    if !meta.kind.is_file() || meta.size > MAX_BYTES {
        return None;
    }
    let (file, meta, _) = parent.open_file(name).ok().filter(|(_, meta, _)| meta.size <= MAX_BYTES)?;
    // Only the repository's configuration names its hash, but only one of them fits the checksum.
    [false, true].into_iter().find_map(|is_sha256| parse(&file, meta.size, is_sha256, keeps_entries).ok())
}

/// The digest of `ROOT_INDEX`. Every create asks, so each version is read only once.
pub fn root_digest(workspace: &Directory) -> Option<IndexDigest> {
    type Version = (u64, Time, u64);
    static CACHE: LazyLock<Mutex<HashMap<Version, Option<IndexDigest>>>> = LazyLock::new(Mutex::default);
    let cache = || CACHE.lock();

    let git = workspace.child(".git", Need::Read).ok()??;
    let name = OsStr::new("index");
    let meta = git.stat(name).ok()??;
    let version = (meta.inode, meta.ctime, meta.size);
    if let Some(known) = cache().get(&version) {
        return *known;
    }
    let found = digest(&git, name, &meta);
    if !meta.has_coarse_times() {
        let mut cache = cache();
        if cache.len() >= MAX_CACHED_DIGESTS {
            cache.clear();
        }
        cache.insert(version, found);
    }
    found
}

/// Whether `leaf`, at `path`, is the base's index with other cached times.
pub fn is_refreshed(frame: &Frame, path: &Path, leaf: &Leaf) -> bool {
    let compare = || {
        let (holder, old) = frame.base.entry(&leaf.name).ok()??;
        let holder = &*holder.directory;
        let is_same =
            digest(&leaf.parent.directory, &leaf.name, &leaf.meta)? == digest(holder, &leaf.name, &old)?;
        // Git's own rewrite may change the owner and mode. Without one, someone has changed them on purpose.
        Some(is_same && (old.has_mode_and_owner_of(&leaf.meta) || !same_content(leaf, holder, &old).ok()?))
    };
    // At the overlay's root, only a `HEAD` beside it tells git's index from a user's file of that name.
    let has_head = || frame.base.entry("HEAD".as_ref()).is_ok_and(|head| head.is_some());
    is_index_path(path) && (path != "index" || has_head()) && compare() == Some(true)
}

/// The two crates implement different versions of `Digest`.
pub enum Checksum {
    Sha1(Sha1),
    Sha256(Sha256),
}

impl Checksum {
    pub fn new(is_sha256: bool) -> Self {
        if is_sha256 { Self::Sha256(Sha256::new()) } else { Self::Sha1(Sha1::new()) }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha1(hash) => hash.update(bytes),
            Self::Sha256(hash) => hash.update(bytes),
        }
    }

    pub fn finish(self) -> Vec<u8> {
        match self {
            Self::Sha1(hash) => hash.finalize().to_vec(),
            Self::Sha256(hash) => hash.finalize().to_vec(),
        }
    }
}

/// Hashes all that is read through it.
struct Checksummed<R>(R, Checksum);

impl<R: Read> Read for Checksummed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.update(&buffer[..length]);
        Ok(length)
    }
}

fn require(holds: bool) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

fn bytes<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn parse(
    mut file: &File,
    size: u64,
    is_sha256: bool,
    keeps_entries: bool,
) -> io::Result<(IndexDigest, Index)> {
    let checksum = Checksum::new(is_sha256);
    let id_bytes = if is_sha256 { 32 } else { 20 };
    let mut index = Index::default();
    let mut kept_bytes = 0;
    file.rewind()?;
    let mut input = BufReader::new(Checksummed(file.take(size.saturating_sub(id_bytes as u64)), checksum));
    let mut staged = Xxh3Default::new();
    require(bytes(&mut input)? == *b"DIRC")?;
    let version = u32::from_be_bytes(bytes(&mut input)?);
    let count = u32::from_be_bytes(bytes(&mut input)?);
    require((2..=4).contains(&version))?;
    staged.update(&count.to_be_bytes());

    let mut id = vec![0; id_bytes];
    let mut name = Vec::new();
    for _ in 0..count {
        // Ten numbers from `stat`, of which only the mode is staged.
        let status: [u8; 40] = bytes(&mut input)?;
        input.read_exact(&mut id)?;
        let flags = u16::from_be_bytes(bytes(&mut input)?);
        let is_extended = flags & 0x4000 != 0;
        let extended_flags = if is_extended { bytes(&mut input)? } else { [0; 2] };
        let kept = if version == 4 { name.len().checked_sub(read_offset(&mut input)?) } else { Some(0) };
        name.truncate(kept.ok_or(io::ErrorKind::InvalidData)?);
        let room = MAX_NAME_BYTES.saturating_sub(name.len() as u64);
        input.by_ref().take(room).read_until(0, &mut name)?;
        require(name.pop() == Some(0) && name.len().min(0xfff) == usize::from(flags & 0xfff))?;
        if version < 4 {
            let length = status.len() + id_bytes + if is_extended { 4 } else { 2 } + name.len() + 1;
            input.read_exact(&mut [0; 8][..length.next_multiple_of(8) - length])?;
        }
        for part in [&status[24..28], &id, &flags.to_be_bytes(), &extended_flags, &name, &[0]] {
            staged.update(part);
        }
        if keeps_entries {
            // Version 4 compresses names, so the file's size does not bound them.
            kept_bytes += (size_of::<IndexEntry>() + name.len() + id_bytes) as u64;
            require(kept_bytes <= MAX_BYTES)?;
            index.entries.push(IndexEntry {
                name: name.clone(),
                id: id.clone(),
                mode: u32::from_be_bytes(status.as_chunks().0[6]),
                is_assumed_unchanged: flags & 0x8000 != 0 || extended_flags[0] & 0x40 != 0,
            });
        }
    }
    while !input.fill_buf()?.is_empty() {
        let content = read_extension(&mut input, &mut staged, keeps_entries.then_some(*b"link"))?;
        if let Some((shared_id, bitmaps)) = content.split_at_checked(id_bytes) {
            index.split = Some(Split { shared_id: shared_id.into(), bitmaps: bitmaps.into() });
        }
    }

    // With `index.skipHash`, git writes zeros.
    file.read_exact(&mut id)?;
    require(id.iter().all(|byte| *byte == 0) || input.into_inner().1.finish() == id)?;
    let digest = staged.digest128().to_le_bytes();
    Ok(([0, 1].map(|half| u64::from_le_bytes(digest.as_chunks().0[half])), index))
}

/// How many bytes to drop from the previous name, in the encoding of gitformat-pack(5).
fn read_offset(input: &mut impl Read) -> io::Result<usize> {
    let mut offset = 0;
    for _ in 0..4 {
        let [byte] = bytes(input)?;
        offset = offset << 7 | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Ok(offset);
        }
        offset += 1;
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// Returns its content if it has the signature `wanted`, and otherwise nothing.
fn read_extension(
    input: &mut impl BufRead,
    staged: &mut Xxh3Default,
    wanted: Option<[u8; 4]>,
) -> io::Result<Vec<u8>> {
    let signature = bytes(input)?;
    let length = u32::from_be_bytes(bytes(input)?);
    require(signature.iter().all(u8::is_ascii_alphabetic))?;
    let mut content = Xxh3Default::new();
    let mut data = input.take(length.into());
    let mut kept = Vec::new();
    if wanted == Some(signature) {
        data.read_to_end(&mut kept)?;
        content.update(&kept);
    }
    while let chunk @ [_, ..] = data.fill_buf()? {
        let length = chunk.len();
        content.update(chunk);
        data.consume(length);
    }
    if !CACHE_EXTENSIONS.contains(&&signature) {
        staged.update(&signature);
        staged.update(&content.digest128().to_le_bytes());
    }
    require(data.limit() == 0).map(|()| kept)
}
