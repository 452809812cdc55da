//! Exports a session's changes as a patch for `git apply`.
//! See "Generating patch text" in git-diff(1).

mod binary;
mod text;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;

use crate::blob::{Blob, hex};
use crate::compare::{Comparison, Difference, Side};
use crate::directory::Need;
use crate::error::LayerError;
use crate::filter::{Staging, git_mode};

const MAX_NAMED_SKIPS: usize = 1000;
/// The most that the paths kept between the two passes may add up to.
const MAX_KEPT_PATH_BYTES: usize = 256 << 10;

/// A comparison that has passed the checks for a patch.
pub struct Patch {
    comparison: Comparison,
    max_bytes: u64,
    /// Lines that name what the patch leaves out. Git ignores them.
    preamble: String,
    changed: ChangedPaths,
}

/// The paths that differ, and the directories above them. If they are few, the second pass looks at no others.
#[derive(Default)]
struct ChangedPaths {
    paths: HashSet<PathBuf>,
    bytes: usize,
}

impl ChangedPaths {
    fn add(&mut self, path: &Path) {
        for path in path.ancestors() {
            if self.bytes > MAX_KEPT_PATH_BYTES || !self.paths.insert(path.into()) {
                break;
            }
            self.bytes += path.as_os_str().len();
        }
    }

    fn if_complete(&self) -> Option<&HashSet<PathBuf>> {
        (self.bytes <= MAX_KEPT_PATH_BYTES).then_some(&self.paths)
    }
}

impl Comparison {
    /// Finds what would make the export fail, and what it will skip, while there is still time to say so.
    pub fn patch(self, max_bytes: u64) -> Result<Patch, LayerError> {
        let mut spent = 0;
        let mut skips = Vec::new();
        let mut unnamed = 0;
        let mut skip = |path: &Path, what: &str| {
            let line = format!("# skipped {}: {what}\n", quote("", path));
            if skips.last() != Some(&line) {
                if skips.len() < MAX_NAMED_SKIPS { skips.push(line) } else { unnamed += 1 }
            }
        };
        let mut changed = ChangedPaths::default();
        let findings = self.for_each(|difference| {
            changed.add(difference.path);
            let path = &self.patch_name(difference.path);
            let difference = Difference { path, ..difference };
            spend(&mut spent, &difference, max_bytes)?;
            if let Some(directory) = git_directory(path) {
                skip(directory, "git's own files");
            } else if let Some(attribute) = difference.staging.unapplied_attribute {
                skip(path, &format!("the conversion for its `{attribute}` attribute"));
            } else if !self.filters().git
                && let Some(what) = left_out(&difference)?
            {
                skip(path, what);
            }
            Ok(())
        })?;
        findings.repositories.iter().for_each(|path| skip(&self.patch_name(path), "another repository"));
        skips.extend((unnamed > 0).then(|| format!("# skipped {unnamed} more\n")));
        Ok(Patch { comparison: self, max_bytes, preamble: skips.concat(), changed })
    }

    fn patch_name(&self, path: &Path) -> PathBuf {
        self.checked.patch_prefix().join(self.name(path))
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

/// The old side and the new, as far as git knows such things.
fn blobs<'a>(difference: &Difference<'a>) -> [Option<Side<'a>>; 2] {
    let is_known = |side: &Side| git_mode(side.meta).is_some() && git_directory(difference.path).is_none();
    [difference.old, difference.new].map(|side| side.filter(is_known))
}

/// What git cannot express of a difference.
fn left_out(
    &Difference { old, new, is_empty_directory, .. }: &Difference,
) -> io::Result<Option<&'static str>> {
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
    Ok(Some(what))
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

impl Patch {
    /// After an error, `sink` holds a part, which the caller must not pass off as the whole.
    pub fn write_to(self, mut sink: impl Write) -> Result<(), LayerError> {
        sink.write_all(self.preamble.as_bytes())?;
        let mut spent = 0;
        self.comparison.for_each_among(self.changed.if_complete(), |difference| {
            let path = &self.comparison.patch_name(difference.path);
            let difference = Difference { path, ..difference };
            // The session may be running, so the first pass proves nothing about this one.
            spend(&mut spent, &difference, self.max_bytes)?;
            let mut write = |old, new| write_file(&mut sink, path, difference.staging, old, new);
            let [old, new] = blobs(&difference);
            match old.zip(new) {
                Some((from, to)) if from.meta.kind != to.meta.kind => {
                    write(old, None).and_then(|()| write(None, new))
                }
                _ => write(old, new),
            }
            .context(format_args!("export {path:?}"))
            .map_err(Into::into)
        })?;
        Ok(sink.flush()?)
    }
}

fn write_file(
    sink: &mut impl Write,
    path: &Path,
    staging: &Staging,
    old: Option<Side>,
    new: Option<Side>,
) -> io::Result<()> {
    let [from, to] = staging.blobs(old, new)?;
    let id = |side: Option<Side>, blob: &Blob| {
        let id = blob.id(staging.uses_sha256)?;
        io::Result::Ok(if side.is_some() { hex(&id) } else { "00".repeat(id.len()) })
    };
    let from_id = id(old, &from)?;
    let to_id = id(new, &to)?;
    let (modes, same_mode) = match [old, new].map(|side| staging.mode(side?.meta)) {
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
