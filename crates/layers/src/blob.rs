//! The content that git stores for a file or a symlink.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;

use crate::compare::Side;
use crate::git_index::Checksum;

/// A larger file is not held in memory. A patch gives it whole, as binary.
const MAX_TEXT_BYTES: u64 = 8 << 20;

/// A file's content, or a symlink's target.
pub enum Blob {
    Small(Vec<u8>),
    Large(File, u64),
}

impl Blob {
    pub fn read(side: Option<Side>) -> io::Result<Self> {
        let Some(Side { parent, name, meta }) = side else { return Ok(Self::Small(Vec::new())) };
        if meta.kind == FileType::Symlink {
            return parent.read_link(name).map(Self::Small);
        }
        let (file, meta, _) = parent.open_file(name)?;
        if meta.size > MAX_TEXT_BYTES {
            return Ok(Self::Large(file, meta.size));
        }
        let mut bytes = Vec::new();
        file.take(meta.size).read_to_end(&mut bytes).map(|_| Self::Small(bytes))
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Small(bytes) => bytes.len() as u64,
            Self::Large(_, size) => *size,
        }
    }

    pub fn text(&self) -> Option<&[u8]> {
        match self {
            Self::Small(bytes) if !bytes.contains(&0) => Some(bytes),
            _ => None,
        }
    }

    pub fn for_each_chunk(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let (file, size) = match self {
            Self::Small(bytes) => return take(bytes),
            Self::Large(file, size) => (file, *size),
        };
        let mut buffer = vec![0; 128 << 10];
        let mut offset = 0;
        while offset < size {
            buffer.truncate((size - offset).try_into().unwrap_or(usize::MAX));
            file.read_exact_at(&mut buffer, offset).and_then(|()| take(&buffer))?;
            offset += buffer.len() as u64;
        }
        Ok(())
    }

    /// Its name in a git repository.
    pub fn id(&self, uses_sha256: bool) -> io::Result<Vec<u8>> {
        let mut hash = Checksum::new(uses_sha256);
        hash.update(format!("blob {}\0", self.size()).as_bytes());
        self.for_each_chunk(|chunk| {
            hash.update(chunk);
            Ok(())
        })?;
        Ok(hash.finish())
    }
}

pub fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}
