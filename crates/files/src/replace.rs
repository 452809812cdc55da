//! Replaces text in a file of any size, in bounded memory.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{Read, Seek};

use memchr::memmem::Finder;
use parking_lot::{Mutex, MutexGuard};

use crate::draft::Draft;
use crate::error::{Error, Result, attempt};
use crate::lookup::{Link, ResolvedPath};
use crate::permissions::Change;
use crate::read::BLOCK_BYTES;
use crate::site::FileOps;

/// Two replacements in one file take turns, or the later would undo the earlier.
fn take_turn(place: &ResolvedPath) -> MutexGuard<'static, ()> {
    static TURNS: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];
    let stat = &place.directory.stat;
    let hash =
        BuildHasherDefault::<DefaultHasher>::new().hash_one((stat.stx_dev_minor, stat.stx_ino, &place.name));
    TURNS[usize::from(hash.to_le_bytes()[0])].lock()
}

impl FileOps {
    /// Replaces every `old` by `new`, and returns how many there were.
    pub fn replace(&self, path: &str, old: &[u8], new: &[u8]) -> Result<u64> {
        let path = self.absolute(path)?;
        if old.is_empty() {
            return Err(Error::Invalid(format!("`old` is empty for {path:?}")));
        }
        attempt("edit", &path, || {
            let mut place = self.find(&path, Link::Follow)?;
            self.ensure_writable(&place)?;
            let _turn = take_turn(&place);
            let node = self.read_place(&place)?;
            let (mut file, has_other_names) = (File::from(node.fd.try_clone()?), node.stat.stx_nlink > 1);
            // A file without a match is not written, so it does not enter an overlay's layer.
            if rewrite(&mut file, old, b"", |_| self.proceed())? == 0 {
                return Ok(0);
            }
            file.rewind()?;
            place.node = Some(node);
            let mut draft = Draft::begin(self, place, Change::default(), has_other_names)?;
            let count =
                rewrite(&mut file, old, new, |bytes| self.proceed().and_then(|()| draft.write(bytes)))?;
            draft.finish().map(|()| count)
        })
    }
}

fn rewrite(
    mut source: impl Read,
    old: &[u8],
    new: &[u8],
    mut emit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    let (finder, block) = (Finder::new(old), BLOCK_BYTES.max(old.len()));
    let (mut input, mut output, mut count) = (Vec::new(), Vec::new(), 0);
    loop {
        let is_last = source.by_ref().take(block as u64).read_to_end(&mut input)? < block;
        let mut done = 0;
        for start in finder.find_iter(&input) {
            output.extend_from_slice(&input[done..start]);
            output.extend_from_slice(new);
            (done, count) = (start + old.len(), count + 1);
            if output.len() >= BLOCK_BYTES {
                emit(&output)?;
                output.clear();
            }
        }
        // The end may be the start of a match.
        let settled = if is_last { input.len() } else { done.max(input.len() + 1 - old.len()) };
        output.extend_from_slice(&input[done..settled]);
        emit(&output)?;
        if is_last {
            return Ok(count);
        }
        output.clear();
        input.drain(..settled);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_are_found_across_blocks() {
        for padding in BLOCK_BYTES - 6..=BLOCK_BYTES {
            let (text, mut result) = (format!("{}ababa-aba", "x".repeat(padding)).repeat(2), Vec::new());
            let count = rewrite(text.as_bytes(), b"aba", b"<aba>", |bytes| {
                result.extend_from_slice(bytes);
                Ok(())
            });
            assert_eq!(count.unwrap(), 4);
            assert!(result == text.replace("aba", "<aba>").as_bytes(), "after {padding} bytes");
        }
    }
}
