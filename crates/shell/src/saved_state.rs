//! A shell's saved state, kept in chunks that successive versions share.
//!
//! A run usually changes a few lines of it, so each checkpoint holds little of its own.

use std::collections::HashMap;
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use execd_budget::Reservation;

/// A saved state up to this size is one chunk, and so is a line that is longer.
const SMALL_BYTES: usize = 16 << 10;
/// The mean number of lines in a chunk.
const LINES_PER_CHUNK: u64 = 256;
/// The least size of a chunk that ends by its hash, so that bookkeeping stays a small part of it.
const MIN_CHUNK_BYTES: usize = 1 << 10;

/// A script that recreates a shell's directory, variables, functions and options.
#[derive(Clone)]
pub struct SavedState {
    chunks: Arc<[Arc<Chunk>]>,
    /// How many of them a shell wrote. `extended` has added the rest.
    own_chunks: usize,
    /// The variables that the rest sets as they are in `start_env`.
    pub(super) adopted: Arc<[String]>,
    /// The variables that its session started with, if they are known.
    pub(super) start_env: Option<StartEnv>,
}

/// The variables that a shell starts with. Sessions and saved states share them.
pub type StartEnv = Arc<[(OsString, OsString)]>;

struct Chunk {
    bytes: Box<[u8]>,
    _charge: Reservation,
}

impl SavedState {
    /// Chunks that `previous` also has are shared with it. The rest is charged even past the budget, since
    /// the run that made it is over; checkpoints are refused until there is room again.
    pub(super) fn new(script: &[u8], previous: Option<&Self>) -> Self {
        let old = previous.into_iter().flat_map(|previous| previous.chunks.iter());
        let known: HashMap<&[u8], &Arc<Chunk>> = old.map(|chunk| (&*chunk.bytes, chunk)).collect();
        let chunk = |bytes: &[u8]| match known.get(bytes) {
            Some(chunk) => Arc::clone(chunk),
            None => Arc::new(Chunk {
                bytes: bytes.into(),
                _charge: execd_budget::SHELL_STATE.charge(bytes.len() as u64),
            }),
        };
        let chunks: Arc<[_]> = split(script).into_iter().map(chunk).collect();
        Self { own_chunks: chunks.len(), chunks, adopted: Arc::default(), start_env: None }
    }

    /// This script with `code` at its end, which must begin with a newline. They share all the rest.
    pub(super) fn extended(&self, code: &[u8]) -> Self {
        let added = Self::new(code, None);
        Self { chunks: self.chunks.iter().chain(&*added.chunks).cloned().collect(), ..self.clone() }
    }

    /// Counts the chunks that it shares with others too.
    pub fn bytes(&self) -> usize {
        self.chunks().map(<[u8]>::len).sum()
    }

    /// Each chunk but the first begins with a newline, so a search for a newline and a line never spans two.
    pub(super) fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        self.chunks.iter().map(|chunk| &*chunk.bytes)
    }

    /// The script as a shell wrote it.
    pub(super) fn own_script(&self) -> Vec<u8> {
        self.chunks().take(self.own_chunks).collect::<Vec<_>>().concat()
    }

    /// The whole script, and then `code`.
    pub(super) fn followed_by(&self, code: &str) -> Vec<u8> {
        self.chunks().chain([code.as_bytes()]).collect::<Vec<_>>().concat()
    }
}

/// Cuts by the hash of each line, so that a change to one line leaves the other chunks alone.
fn split(script: &[u8]) -> Vec<&[u8]> {
    if script.len() <= SMALL_BYTES {
        return vec![script];
    }
    let mut cuts = vec![0];
    let mut line_start = 0;
    for line_end in memchr::memchr_iter(b'\n', script) {
        let line = &script[line_start..line_end];
        if line.len() > SMALL_BYTES {
            cuts.extend([line_start, line_end]);
        } else if line_end - cuts[cuts.len() - 1] >= MIN_CHUNK_BYTES {
            let mut hasher = DefaultHasher::new();
            hasher.write(line);
            if hasher.finish().is_multiple_of(LINES_PER_CHUNK) {
                cuts.push(line_end);
            }
        }
        line_start = line_end;
    }
    cuts.push(script.len());
    cuts.dedup();
    cuts.windows(2).map(|cut| &script[cut[0]..cut[1]]).collect()
}
