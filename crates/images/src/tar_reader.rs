//! Reads a tar stream, as Go's `archive/tar` does.
//!
//! The tar crate decodes the header's fields. Its own reader is not used: it holds a long name of any
//! size in memory, and loses a PAX record whose value has a newline, as a file's capabilities may.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStringExt;

use execd_layers::{Attributes, Time};
use tar::{EntryType, Header};

use crate::error::{ImageError, invalid};

const BLOCK_BYTES: u64 = 512;
/// The most bytes of long names and PAX records for one entry. Go has the same limit.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const TRUNCATED: &str = "the tar archive is truncated";

pub struct Entry {
    pub kind: EntryType,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    pub size: u64,
    pub attributes: Attributes,
    pub mtime: Time,
}

/// As a reader, it gives the content of the last entry.
pub struct TarReader<R> {
    input: R,
    unread: u64,
    padding: u64,
}

/// PAX records, and GNU's long names under the same keys.
type Records = BTreeMap<Vec<u8>, Vec<u8>>;

impl<R: BufRead> TarReader<R> {
    pub fn new(input: R) -> Self {
        Self { input, unread: 0, padding: 0 }
    }

    pub fn into_inner(self) -> R {
        self.input
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>, ImageError> {
        let mut records = Records::new();
        let mut extension_bytes = 0_u64;
        while let Some(header) = self.next_header()? {
            let kind = header.entry_type();
            let size = field(&header.as_old().size, header.entry_size())?;
            let is_pax = matches!(kind, EntryType::XHeader | EntryType::XGlobalHeader);
            if !is_pax && !matches!(kind, EntryType::GNULongName | EntryType::GNULongLink) {
                let entry = describe(&header, size, records)?;
                self.begin_content(entry.size);
                return Ok(Some(entry));
            }
            extension_bytes = extension_bytes.saturating_add(size.max(BLOCK_BYTES));
            if extension_bytes > MAX_EXTENSION_BYTES {
                invalid!("a tar entry's name and attributes exceed {MAX_EXTENSION_BYTES} bytes");
            }
            self.begin_content(size);
            if kind == EntryType::XGlobalHeader {
                continue;
            }
            let mut body = Vec::new();
            self.read_to_end(&mut body).map_err(ImageError::Source)?;
            if kind == EntryType::XHeader {
                parse_pax(&body, &mut records).ok_or_else(|| malformed("PAX header"))?;
            } else {
                body.truncate(body.iter().position(|byte| *byte == 0).unwrap_or(body.len()));
                let key = if kind == EntryType::GNULongName { "path" } else { "linkpath" };
                records.entry(key.into()).or_insert(body);
            }
        }
        if !records.is_empty() {
            invalid!("{TRUNCATED}");
        }
        Ok(None)
    }

    fn begin_content(&mut self, size: u64) {
        self.unread = size;
        self.padding = size.wrapping_neg() % BLOCK_BYTES;
    }

    /// Some tools write neither the last file's padding nor the blocks that end an archive.
    fn next_header(&mut self) -> Result<Option<Header>, ImageError> {
        while let length @ 1.. = self.fill_buf().map_err(ImageError::Source)?.len() {
            self.consume(length);
        }
        let padding = usize::try_from(std::mem::take(&mut self.padding)).expect("it is less than a block");
        let mut header = Header::new_old();
        let block = header.as_mut_bytes();
        fill(&mut self.input, &mut block[..padding]).map_err(ImageError::Source)?;
        let length = fill(&mut self.input, block).map_err(ImageError::Source)?;
        if block[..length].iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        if length < block.len() {
            invalid!("it is not a tar archive, or a truncated one");
        }
        let mut summed = header.clone();
        summed.set_cksum();
        if header.cksum().ok() != summed.cksum().ok() {
            invalid!("it is not a tar archive, or a damaged one: a header has the wrong checksum");
        }
        Ok(Some(header))
    }
}

impl<R: BufRead> BufRead for TarReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread == 0 {
            return Ok(&[]);
        }
        let available = self.input.fill_buf()?;
        if available.is_empty() {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, TRUNCATED));
        }
        Ok(&available[..available.len().min(self.unread.try_into().unwrap_or(usize::MAX))])
    }

    fn consume(&mut self, length: usize) {
        self.unread -= length as u64;
        self.input.consume(length);
    }
}

impl<R: BufRead> Read for TarReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// Reads until `buffer` is full or the input ends.
pub fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match input.read(&mut buffer[length..]) {
            Ok(0) => break,
            Ok(count) => length += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(length)
}

fn malformed(what: &str) -> ImageError {
    ImageError::Invalid(format!("a tar entry has a malformed {what}"))
}

/// A numeric field that is left blank means 0.
fn field<T: Default>(raw: &[u8], parsed: io::Result<T>) -> Result<T, ImageError> {
    match parsed {
        Ok(value) => Ok(value),
        Err(_) if raw.iter().all(|byte| matches!(byte, 0 | b' ')) => Ok(T::default()),
        Err(_) => Err(malformed("number")),
    }
}

fn decimal<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Each record is `<length> <key>=<value>\n`, and its length counts all of that.
fn parse_pax(mut body: &[u8], records: &mut Records) -> Option<()> {
    while !body.is_empty() {
        let space = body.iter().position(|byte| *byte == b' ')?;
        let (record, rest) = body.split_at_checked(decimal(&body[..space])?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|byte| *byte == b'=')?;
        records.insert(pair[..equals].into(), pair[equals + 1..].into());
        body = rest;
    }
    Some(())
}

fn parse_time(text: &[u8]) -> Option<Time> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    if text.starts_with('-') && nanoseconds > 0 {
        return Some(Time(seconds.checked_sub(1)?, 1_000_000_000 - nanoseconds));
    }
    Some(Time(seconds, nanoseconds))
}

fn describe(header: &Header, size: u64, mut records: Records) -> Result<Entry, ImageError> {
    let raw = header.as_old();
    let mut record = |key: &str| records.remove(key.as_bytes()).filter(|value| !value.is_empty());
    let path = record("path").unwrap_or_else(|| header.path_bytes().into());
    let link = record("linkpath").or_else(|| header.link_name_bytes().map(Into::into)).unwrap_or_default();
    let mtime = match record("mtime") {
        Some(text) => parse_time(&text).ok_or_else(|| malformed("time"))?,
        None => Time(field(&raw.mtime, header.mtime())?.cast_signed(), 0),
    };
    let mut number = |key: &str, otherwise: Result<u64, ImageError>| match record(key) {
        Some(text) => decimal(&text).ok_or_else(|| malformed(key)),
        None => otherwise,
    };
    let size = number("size", Ok(size))?;
    // To the kernel, the largest id means "no change".
    let id = |id: u64| u32::try_from(id).ok().filter(|id| *id != u32::MAX).ok_or_else(|| malformed("owner"));
    let uid = id(number("uid", field(&raw.uid, header.uid()))?)?;
    let gid = id(number("gid", field(&raw.gid, header.gid()))?)?;
    let mode = field(&raw.mode, header.mode())? & 0o7777;

    let kind = match header.entry_type() {
        _ if records.keys().any(|key| key.starts_with(b"GNU.sparse.")) => EntryType::GNUSparse,
        EntryType::Regular if path.ends_with(b"/") && size == 0 => EntryType::Directory,
        EntryType::Continuous => EntryType::Regular,
        kind => kind,
    };
    let has_no_content = kind.is_hard_link()
        || kind.is_symlink()
        || kind.is_dir()
        || kind.is_fifo()
        || kind.is_character_special()
        || kind.is_block_special();
    let xattr = |(key, value): (Vec<u8>, Vec<u8>)| {
        let name = key.strip_prefix(b"SCHILY.xattr.")?;
        // GNU tar's escapes for the two characters that a record's key cannot hold.
        let name = match str::from_utf8(name) {
            Ok(text) => text.replace("%3D", "=").replace("%25", "%").into(),
            Err(_) => OsString::from_vec(name.into()),
        };
        Some((name, value))
    };
    let attributes = Attributes { mode, uid, gid, xattrs: records.into_iter().filter_map(xattr).collect() };
    Ok(Entry { kind, path, link, size: if has_no_content { 0 } else { size }, attributes, mtime })
}
