//! Stores a layer in one pass. The caller's thread reads, hashes and decompresses it, while another writes
//! its files.

use std::fs::{self, File};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;

use rustix::fs::{Advice, fadvise};

use super::layer::BlobFacts;
use crate::allowance::Allowance;
use crate::compression::{Compression, decompress};
use crate::digest::{Digest, Hasher};
use crate::error::{ImageError, invalid};
use crate::oci::Descriptor;
use crate::tar_reader::fill;
use crate::unpack::{Unpacked, unpack};

/// Below the size from which malloc maps each allocation anew.
const CHUNK_BYTES: usize = 120 << 10;
/// Enough to bridge a run of small files, which are quick to decompress and slow to create.
const QUEUED_CHUNKS: usize = 48;
/// A blob is sent to the disk in steps of this size, so that its flush has little left to wait for.
const WRITEBACK_BYTES: u64 = 8 << 20;

/// Copies `source` to the new file `blob`, flushed, and unpacks it alone into the new directory `tree`.
pub fn receive(
    source: impl Read,
    expected: Option<&Descriptor>,
    blob: &Path,
    tree: &Path,
    allowance: &Allowance,
) -> Result<(BlobFacts, Unpacked), ImageError> {
    let mut recorder = Recorder {
        source,
        file: File::create_new(blob)?,
        hasher: Hasher::default(),
        size: 0,
        written_back: 0,
        expected_size: expected.map(|expected| expected.size),
        allowance,
        failure: None,
    };
    let unpacked = unpack_hashing(&mut recorder, tree, None, allowance, true);
    // A wrong digest explains a malformed layer, so the rest is read for that too.
    if unpacked.is_ok() || expected.is_some() && matches!(unpacked, Err(ImageError::Invalid(_))) {
        let _ = io::copy(&mut recorder, &mut io::sink());
    }
    let Recorder { file, hasher, size, failure, .. } = recorder;
    failure.map_or(Ok(()), Err)?;
    let digest = hasher.finish();
    if let Some(expected) = expected
        && matches!(unpacked, Ok(_) | Err(ImageError::Invalid(_)))
    {
        if size < expected.size {
            invalid!("it is truncated: it has {size} of the {} bytes that its digest is for", expected.size);
        }
        expected.digest.check(&digest)?;
    }
    let (compression, diff_id, unpacked) = unpacked?;
    let diff_id = diff_id.unwrap_or_else(|| digest.clone());
    file.sync_all()?;
    Ok((BlobFacts { digest, size, compression, diff_id }, unpacked))
}

/// Unpacks a blob into the new directory `tree`. Also gives the digest of its tar.
pub fn unpack_stream(
    blob: impl Read,
    tree: &Path,
    lowers: Option<&[PathBuf]>,
    allowance: &Allowance,
) -> Result<(Compression, Digest, Unpacked), ImageError> {
    let (compression, diff_id, unpacked) = unpack_hashing(blob, tree, lowers, allowance, false)?;
    Ok((compression, diff_id.expect("it was asked for"), unpacked))
}

/// If the caller hashes the blob, an uncompressed tar is not hashed a second time.
fn unpack_hashing(
    blob: impl Read,
    tree: &Path,
    lowers: Option<&[PathBuf]>,
    allowance: &Allowance,
    is_blob_hashed: bool,
) -> Result<(Compression, Option<Digest>, Unpacked), ImageError> {
    fs::DirBuilder::new().mode(0o700).create(tree)?;
    let (compression, mut tar) = decompress(blob)?;
    let mut hasher = (compression != Compression::None || !is_blob_hashed).then(Hasher::default);
    let mut next_chunk = || {
        let mut chunk = vec![0; CHUNK_BYTES];
        let length = fill(&mut tar, &mut chunk)
            .map_err(|error| ImageError::Invalid(format!("it is truncated or damaged: {error}")))?;
        chunk.truncate(length);
        allowance.spend_bytes(length as u64)?;
        if let Some(hasher) = &mut hasher {
            hasher.update(&chunk);
        }
        Ok::<_, ImageError>(Some(chunk).filter(|_| length > 0))
    };
    let unpacked = thread::scope(|scope| {
        let (sender, receiver) = sync_channel(QUEUED_CHUNKS);
        let work = move || unpack(Chunks { receiver, chunk: Vec::new(), start: 0 }, tree, lowers, allowance);
        let unpacker = thread::Builder::new().name("unpack".into()).spawn_scoped(scope, work)?;
        while let Some(chunk) = next_chunk()?
            && sender.send(chunk).is_ok()
        {}
        drop(sender);
        unpacker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    // The digest also covers what follows the last entry.
    while next_chunk()?.is_some() {}
    Ok((compression, hasher.map(Hasher::finish), unpacked))
}

/// Hashes and stores what is read through it.
struct Recorder<'a, R> {
    source: R,
    file: File,
    hasher: Hasher,
    size: u64,
    written_back: u64,
    expected_size: Option<u64>,
    allowance: &'a Allowance,
    /// A decompressor would pass this off as its own.
    failure: Option<ImageError>,
}

impl<R: Read> Recorder<'_, R> {
    fn record(&mut self, buffer: &mut [u8]) -> Result<usize, ImageError> {
        let length = fill(&mut self.source, buffer).map_err(ImageError::Source)?;
        self.size += length as u64;
        self.allowance.check_bytes(self.size)?;
        if let Some(expected) = self.expected_size.filter(|expected| self.size > *expected) {
            invalid!("it is larger than the {expected} bytes that its digest is for");
        }
        self.hasher.update(&buffer[..length]);
        self.file.write_all(&buffer[..length])?;
        if self.size - self.written_back >= WRITEBACK_BYTES {
            // This starts to write the range's dirty pages, and does not wait for them.
            let _ = fadvise(&self.file, self.written_back, None, Advice::DontNeed);
            self.written_back = self.size;
        }
        Ok(length)
    }
}

impl<R: Read> Read for Recorder<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.failure.is_none() {
            match self.record(buffer) {
                Ok(length) => return Ok(length),
                Err(failure) => self.failure = Some(failure),
            }
        }
        Err(io::Error::other("the layer cannot be received"))
    }
}

struct Chunks {
    receiver: Receiver<Vec<u8>>,
    chunk: Vec<u8>,
    start: usize,
}

impl BufRead for Chunks {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.start == self.chunk.len() {
            self.chunk = self.receiver.recv().unwrap_or_default();
            self.start = 0;
        }
        Ok(&self.chunk[self.start..])
    }

    fn consume(&mut self, length: usize) {
        self.start += length;
    }
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}
