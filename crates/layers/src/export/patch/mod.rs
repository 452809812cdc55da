//! Exports a session's changes as a patch for `git apply`.
//! See "Generating patch text" in git-diff(1).

mod binary;
mod text;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::Meta;
use rustix::fs::FileType;
use sha1::{Digest, Sha1};

use super::changes::{Difference, Side};
use crate::directory::Need;
use crate::error::LayerError;
use crate::layer::Layer;

/// A larger file goes whole, as binary, so that memory stays bounded.
const MAX_TEXT_BYTES: u64 = 8 << 20;
const MAX_NAMED_SKIPS: usize = 1000;
const NO_BLOB: &str = "0000000000000000000000000000000000000000";

/// A layer that has passed the checks for a patch.
pub struct Patch {
    layer: Layer,
    protected: Vec<PathBuf>,
    max_bytes: u64,
    /// Lines that name what the patch leaves out. Git ignores them.
    preamble: String,
}

impl Layer {
    /// Finds what would make the export fail, and what it will skip, while there is still time to say so.
    pub fn patch(&self, protected: Vec<PathBuf>, max_bytes: u64) -> Result<Patch, LayerError> {
        let mut spent = 0;
        let mut skips = Vec::new();
        let mut unnamed = 0;
        self.compare(&protected, |difference| {
            spend(&mut spent, &difference, max_bytes)?;
            if let Some((path, what)) = left_out(&difference)? {
                let line = format!("# skipped {}: {what}\n", quote("", path));
                if skips.last() != Some(&line) {
                    if skips.len() < MAX_NAMED_SKIPS { skips.push(line) } else { unnamed += 1 }
                }
            }
            Ok(())
        })?;
        skips.extend((unnamed > 0).then(|| format!("# skipped {unnamed} more\n")));
        Ok(Patch { layer: self.clone(), protected, max_bytes, preamble: skips.concat() })
    }
}

fn spend(spent: &mut u64, difference: &Difference, limit: u64) -> Result<(), LayerError> {
    let sizes = blobs(difference).into_iter().flatten().map(|side| side.meta.size);
    *spent = sizes.fold(*spent, u64::saturating_add);
    if *spent > limit { Err(LayerError::TooLarge { limit }) } else { Ok(()) }
}

/// The repository's own directory, if `path` is or lies in one. Git refuses these, in any spelling.
fn git_directory(path: &Path) -> Option<&Path> {
    let is_git = |name: &[u8], spelling: &[u8]| {
        name.split_at_checked(spelling.len()).is_some_and(|(start, rest)| {
            start.eq_ignore_ascii_case(spelling) && rest.iter().all(|byte| b" .".contains(byte))
        })
    };
    let bytes = path.as_os_str().as_bytes();
    let mut end = 0;
    for name in bytes.split(|byte| *byte == b'/') {
        end += name.len() + 1;
        if name.len() > 3 && (is_git(name, b".git") || is_git(name, b"git~1")) {
            return Some(OsStr::from_bytes(&bytes[..end - 1]).as_ref());
        }
    }
    None
}

fn git_mode(meta: &Meta) -> Option<&'static str> {
    match meta.kind {
        FileType::RegularFile => Some(if meta.mode & 0o100 == 0 { "100644" } else { "100755" }),
        FileType::Symlink => Some("120000"),
        _ => None,
    }
}

/// The old side and the new, as far as git knows such things.
fn blobs<'a>(difference: &Difference<'a>) -> [Option<Side<'a>>; 2] {
    let is_known = |side: &Side| git_mode(side.meta).is_some() && git_directory(difference.path).is_none();
    [difference.old, difference.new].map(|side| side.filter(is_known))
}

/// What git cannot express of a difference.
fn left_out<'a>(
    &Difference { path, old, new, is_empty_directory }: &Difference<'a>,
) -> io::Result<Option<(&'a Path, &'static str)>> {
    if let Some(directory) = git_directory(path) {
        return Ok(Some((directory, "git's own files")));
    }
    let is_special = |side: &Side| !side.meta.is_dir() && git_mode(side.meta).is_none();
    let what = match (old, new) {
        _ if old.iter().chain(&new).any(is_special) => "a special file",
        (Some(old), Some(new)) if old.meta.kind == new.meta.kind => {
            let only_executable = !new.meta.is_dir() && (old.meta.mode ^ new.meta.mode) & !0o111 == 0;
            match () {
                () if (old.meta.uid, old.meta.gid) != (new.meta.uid, new.meta.gid) => "its owner",
                () if old.meta.mode != new.meta.mode && !only_executable => "its mode",
                () => return Ok(None),
            }
        }
        _ if is_empty_directory => "an empty directory",
        (Some(old), None)
            if old.meta.is_dir() && old.parent.existing_child(old.name, Need::Read)?.is_empty()? =>
        {
            "an empty directory"
        }
        _ => return Ok(None),
    };
    Ok(Some((path, what)))
}

/// As git writes a name: in quotes, with C escapes, unless it is plain.
fn quote(prefix: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\');
    if bytes.iter().all(is_plain) {
        return format!("{prefix}{}", path.display());
    }
    let escape = |byte: &u8| {
        if is_plain(byte) || *byte == b' ' { char::from(*byte).into() } else { format!("\\{byte:03o}") }
    };
    format!("\"{prefix}{}\"", bytes.iter().map(escape).collect::<String>())
}

/// A file's content, or a symlink's target.
enum Blob {
    Small(Vec<u8>),
    Large(File, u64),
}

impl Blob {
    fn read(side: Option<Side>) -> io::Result<Self> {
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

    fn size(&self) -> u64 {
        match self {
            Self::Small(bytes) => bytes.len() as u64,
            Self::Large(_, size) => *size,
        }
    }

    fn text(&self) -> Option<&[u8]> {
        match self {
            Self::Small(bytes) if !bytes.contains(&0) => Some(bytes),
            _ => None,
        }
    }

    fn for_each_chunk(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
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
    fn id(&self) -> io::Result<String> {
        let mut hash = Sha1::new_with_prefix(format!("blob {}\0", self.size()));
        self.for_each_chunk(|chunk| {
            hash.update(chunk);
            Ok(())
        })?;
        Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

impl Patch {
    /// After an error, `sink` holds a part, which the caller must not pass off as the whole.
    pub fn write_to(self, mut sink: impl Write) -> Result<(), LayerError> {
        sink.write_all(self.preamble.as_bytes())?;
        let mut spent = 0;
        self.layer.compare(&self.protected, |difference| {
            // The session may be running, so the first pass proves nothing about this one.
            spend(&mut spent, &difference, self.max_bytes)?;
            let path = difference.path;
            let [old, new] = blobs(&difference);
            match old.zip(new) {
                Some((from, to)) if from.meta.kind != to.meta.kind => write_file(&mut sink, path, old, None)
                    .and_then(|()| write_file(&mut sink, path, None, new)),
                _ => write_file(&mut sink, path, old, new),
            }
            .context(format_args!("export {path:?}"))
            .map_err(Into::into)
        })?;
        Ok(sink.flush()?)
    }
}

fn write_file(sink: &mut impl Write, path: &Path, old: Option<Side>, new: Option<Side>) -> io::Result<()> {
    let from = Blob::read(old)?;
    let to = Blob::read(new)?;
    let id = |side: Option<Side>, blob: &Blob| side.map_or(Ok(NO_BLOB.into()), |_| blob.id());
    let from_id = id(old, &from)?;
    let to_id = id(new, &to)?;
    let (modes, same_mode) = match [old, new].map(|side| git_mode(side?.meta)) {
        [Some(from), Some(to)] if from == to => (String::new(), format!(" {to}")),
        [Some(from), Some(to)] => (format!("old mode {from}\nnew mode {to}\n"), String::new()),
        [Some(from), None] => (format!("deleted file mode {from}\n"), String::new()),
        [None, Some(to)] => (format!("new file mode {to}\n"), String::new()),
        [None, None] => return Ok(()),
    };
    if modes.is_empty() && from_id == to_id {
        return Ok(());
    }
    let a = quote("a/", path);
    let b = quote("b/", path);
    write!(sink, "diff --git {a} {b}\n{modes}")?;
    if from_id == to_id {
        return Ok(());
    }
    writeln!(sink, "index {from_id}..{to_id}{same_mode}")?;
    match from.text().zip(to.text()) {
        Some(([], [])) => Ok(()),
        Some((from, to)) => {
            writeln!(
                sink,
                "--- {}\n+++ {}",
                old.map_or("/dev/null", |_| &a),
                new.map_or("/dev/null", |_| &b)
            )?;
            text::write_hunks(sink, from, to)
        }
        None => {
            sink.write_all(b"GIT binary patch\n")?;
            // The second is for `git apply --reverse`.
            [to, from].iter().try_for_each(|blob| binary::write_literal(sink, blob))
        }
    }
}
