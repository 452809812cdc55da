//! Replaces text in a file of any size, in bounded memory.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{Read, Seek};

use memchr::memmem::Finder;
use parking_lot::{Mutex, MutexGuard};

use crate::draft::Draft;
use crate::error::{Error, Result, with_context};
use crate::lookup::{FinalSymlink, ResolvedPath};
use crate::permissions::ModeAndOwner;
use crate::read::BLOCK_BYTES;
use crate::target::FileOps;

/// Two replacements in one file must not overlap, or the later would undo the earlier.
fn lock_file(resolved: &ResolvedPath) -> MutexGuard<'static, ()> {
    static LOCKS: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];
    let directory = &resolved.directory.meta;
    let hash =
        BuildHasherDefault::<DefaultHasher>::new().hash_one((directory.dev, directory.inode, &resolved.name));
    LOCKS[usize::from(hash.to_le_bytes()[0])].lock()
}

impl FileOps {
    /// Replaces every `old` by `new`, and returns how many there were.
    pub fn replace(&self, path: &str, old: &[u8], new: &[u8]) -> Result<u64> {
        let path = self.absolute(path)?;
        if old.is_empty() {
            return Err(Error::Invalid(format!("`old` is empty for {path:?}")));
        }
        with_context("edit", &path, || {
            let mut resolved = self.find(&path, FinalSymlink::Follow)?;
            self.ensure_writable(&resolved)?;
            let _lock = lock_file(&resolved);
            let node = self.open_resolved(&resolved)?;
            let mut file = File::from(node.fd.try_clone()?);
            let has_other_names = node.meta.links > 1;
            // A file without a match is not written, so it does not enter an overlay's layer.
            if rewrite(&mut file, old, b"", |_| self.ensure_alive())? == 0 {
                return Ok(0);
            }
            file.rewind()?;
            resolved.node = Some(node);
            let mut draft = Draft::begin(self, resolved, ModeAndOwner::default(), has_other_names)?;
            let count =
                rewrite(&mut file, old, new, |bytes| self.ensure_alive().and_then(|()| draft.write(bytes)))?;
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
    let finder = Finder::new(old);
    let block = BLOCK_BYTES.max(old.len());
    let mut input = Vec::new();
    let mut output = Vec::new();
    let mut count = 0;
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
            let text = format!("{}ababa-aba", "x".repeat(padding)).repeat(2);
            let mut result = Vec::new();
            let count = rewrite(text.as_bytes(), b"aba", b"<aba>", |bytes| {
                result.extend_from_slice(bytes);
                Ok(())
            });
            assert_eq!(count.unwrap(), 4);
            assert!(result == text.replace("aba", "<aba>").as_bytes(), "after {padding} bytes");
        }
    }
}
