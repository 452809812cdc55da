//! `cp`: files and directories, into and out of a session.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use execd_api::files::{self, EntriesByPath, EntryType, Mode, PermissionsByPath, UploadMetadata};
use execd_api::{ErrorCode, paths};
use indicatif::{HumanBytes, ProgressBar};
use serde_json::json;
use ureq::SendBody;
use uuid::Uuid;

use crate::client::{Client, Session, encoded, error_code};
use crate::show::{self, counted, plain};

/// The deepest listing that the daemon gives.
const ALL_LEVELS: u32 = 2048;
const BUFFER_BYTES: usize = 256 << 10;

/// What a copy needs to know of a file, on either side.
struct Entry {
    path: PathBuf,
    r#type: EntryType,
    size: u64,
    /// Without setuid and setgid, which a commit leaves out too.
    mode: u32,
}

impl From<files::Entry> for Entry {
    fn from(entry: files::Entry) -> Self {
        Self {
            path: entry.path.into(),
            r#type: entry.r#type,
            size: entry.size,
            mode: entry.mode.bits & 0o777,
        }
    }
}

fn with_mode(bits: u32) -> files::Permissions {
    files::Permissions { mode: Some(Mode { bits }), ..files::Permissions::default() }
}

/// Splits `SESSION:PATH`. A local name with a colon can be written `./a:b`.
fn in_session(argument: &str) -> Option<(&str, &str)> {
    let (session, path) = argument.split_once(':').filter(|(session, _)| !session.contains('/'))?;
    Some((session, if path.is_empty() { "." } else { path }))
}

pub fn run(client: &Client, source: &str, destination: &str, json: bool) -> Result<()> {
    let entries = match (in_session(source), in_session(destination)) {
        (None, Some((session, path))) => upload(&client.session(session)?, source, path)?,
        (Some((session, path)), None) => download(&client.session(session)?, path, destination)?,
        _ => bail!("exactly one of the two paths must be SESSION:PATH"),
    };
    let files = entries.iter().filter(|entry| entry.r#type == EntryType::File).count();
    let skipped =
        entries.iter().filter(|entry| matches!(entry.r#type, EntryType::Symlink | EntryType::Other));
    let skipped: Vec<_> = skipped.map(|entry| entry.path.to_string_lossy()).collect();
    for path in &skipped {
        show::note(format_args!("execctl: skipped {}, which is no file or directory", plain(path)));
    }
    let bytes = total_bytes(&entries);
    let summary = format!("Copied {}, {}.", counted(files, "file"), HumanBytes(bytes));
    show::outcome(json, &json!({ "files": files, "bytes": bytes, "skipped": skipped }), summary)
}

fn total_bytes(entries: &[Entry]) -> u64 {
    entries.iter().filter(|entry| entry.r#type == EntryType::File).map(|entry| entry.size).sum()
}

/// Where the top of the copy goes, by the rules of `cp -r`.
fn top(source: &str, destination: &str, is_directory: bool) -> PathBuf {
    let name = Path::new(source).file_name().filter(|_| !source.ends_with("/."));
    match name {
        Some(name) if is_directory || destination.ends_with('/') => Path::new(destination).join(name),
        _ => destination.into(),
    }
}

/// The place of `entry`, which lies in the tree at `root`, in the copy at `top`.
fn place(entry: &Entry, root: &Path, top: &Path) -> Result<PathBuf> {
    let is_plain = |rest: &&Path| rest.components().all(|part| matches!(part, Component::Normal(_)));
    let rest = entry.path.strip_prefix(root).ok().filter(is_plain);
    let rest = rest.with_context(|| format!("{:?} lies outside {root:?}", entry.path))?;
    Ok(top.components().chain(rest.components()).collect())
}

fn utf8(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{path:?} is not UTF-8"))
}

fn describe(session: &Session, path: &str) -> Result<Entry> {
    let url = format!("{}?path={}", session.file_url(paths::FILES_INFO), encoded(path));
    let mut entries: EntriesByPath = session.client.get(&url)?;
    Ok(entries.remove(path).with_context(|| format!("the daemon did not describe {path:?}"))?.into())
}

/// `path` and all below it, each directory before its content. Only `path` itself may be a symlink.
fn local_entries(path: &Path) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    execd_sys::fs::walk_path(path, |path, meta| -> Result<()> {
        let r#type = match meta.kind {
            kind if kind.is_file() => EntryType::File,
            kind if kind.is_dir() => EntryType::Directory,
            _ => EntryType::Other,
        };
        entries.push(Entry { path: utf8(path)?.into(), r#type, size: meta.size, mode: meta.mode & 0o777 });
        Ok(())
    })?;
    Ok(entries)
}

fn upload(session: &Session, source: &str, destination: &str) -> Result<Vec<Entry>> {
    let entries = local_entries(source.as_ref())?;
    ensure!(entries[0].r#type != EntryType::Other, "{source:?} is no file or directory");
    let is_directory = match describe(session, destination) {
        Err(error) if error_code(&error) == Some(ErrorCode::FileNotFound) => false,
        entry => entry?.r#type == EntryType::Directory,
    };
    let top = top(source, destination, is_directory);
    let bar = show::progress(source, Some(total_bytes(&entries)));
    for entry in &entries {
        let target = place(entry, Path::new(source), &top)?;
        match entry.r#type {
            EntryType::File => send_file(session, entry, utf8(&target)?, &bar)?,
            // Its owner must be able to fill it.
            EntryType::Directory => {
                let body =
                    PermissionsByPath::from([(utf8(&target)?.into(), Some(with_mode(0o700 | entry.mode)))]);
                session.client.submit(&session.file_url(paths::DIRECTORIES), &body)?;
            }
            EntryType::Symlink | EntryType::Other => {}
        }
    }
    Ok(entries)
}

fn send_file(session: &Session, entry: &Entry, target: &str, bar: &ProgressBar) -> Result<()> {
    let file = File::open(&entry.path).with_context(|| format!("cannot read {:?}", entry.path))?;
    let boundary = Uuid::new_v4();
    let metadata = serde_json::to_string(&UploadMetadata {
        path: Some(target.into()),
        permissions: with_mode(entry.mode),
    })?;
    let part = |name| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
    let head = format!("{}{metadata}\r\n{}", part("metadata"), part("file"));
    let tail = format!("\r\n--{boundary}--\r\n");
    let request = (session.client.request("POST", &session.file_url(paths::FILES_UPLOAD)))
        .header("Content-Type", format!("multipart/form-data; boundary={boundary}"));
    let mut form = head.as_bytes().chain(bar.wrap_read(file)).chain(tail.as_bytes());
    session.client.send(request, SendBody::from_reader(&mut form)).map(drop)
}

fn download(session: &Session, source: &str, destination: &str) -> Result<Vec<Entry>> {
    let mut entries = vec![describe(session, source)?];
    let root = entries[0].path.clone();
    match entries[0].r#type {
        EntryType::File => {}
        EntryType::Directory => {
            let list = session.file_url(paths::DIRECTORIES_LIST);
            let url = format!("{list}?path={}&depth={ALL_LEVELS}", encoded(source));
            entries.extend(session.client.get::<Vec<files::Entry>>(&url)?.into_iter().map(Entry::from));
        }
        EntryType::Symlink => bail!("{source:?} is a symlink; name what it leads to"),
        EntryType::Other => bail!("{source:?} is no file or directory"),
    }
    let top = top(source, destination, Path::new(destination).is_dir());
    let bar = show::progress(source, Some(total_bytes(&entries)));
    for entry in &entries {
        let target = place(entry, &root, &top)?;
        match entry.r#type {
            EntryType::File => {
                let url = format!(
                    "{}?path={}",
                    session.file_url(paths::FILES_DOWNLOAD),
                    encoded(utf8(&entry.path)?)
                );
                let body = session.client.open(&url)?.into_body().into_reader();
                save(bar.wrap_read(body), &target, Some(entry.mode))?;
            }
            EntryType::Directory => {
                fs::create_dir_all(&target).with_context(|| format!("cannot make {target:?}"))?
            }
            EntryType::Symlink | EntryType::Other => {}
        }
    }
    Ok(entries)
}

/// Writes a temporary file and renames it, so a broken transfer leaves the old file. Returns the size.
pub fn save(mut content: impl Read, path: &Path, mode: Option<u32>) -> Result<u64> {
    let mut write = || -> io::Result<u64> {
        // A rename would replace the likes of /dev/null or /dev/stdout.
        if path.metadata().is_ok_and(|meta| !meta.is_file()) {
            return io::copy(&mut content, &mut File::options().write(true).open(path)?);
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let directory = path.parent().unwrap_or(&path);
        fs::create_dir_all(directory)?;
        let mut temporary = tempfile::Builder::new();
        temporary.prefix(".execctl-").permissions(Permissions::from_mode(mode.unwrap_or(0o666)));
        let mut temporary = BufWriter::with_capacity(BUFFER_BYTES, temporary.tempfile_in(directory)?);
        let size = io::copy(&mut content, &mut temporary)?;
        temporary.into_inner()?.persist(&path)?;
        Ok(size)
    };
    write().with_context(|| format!("cannot save {path:?}"))
}
