//! `cp`: files and directories, into and out of a session.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar};
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::SendBody;
use uuid::Uuid;

use crate::client::{Client, Refusal, Session, encoded};
use crate::show::{self, counted, plain};

/// The deepest listing that the daemon gives.
const ALL_LEVELS: u32 = 2048;
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Deserialize)]
struct Entry {
    path: PathBuf,
    r#type: Kind,
    size: u64,
    /// Octal digits read as a decimal number, as the API has them.
    mode: u32,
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
    let files = entries.iter().filter(|entry| entry.r#type == Kind::File).count();
    let skipped = entries.iter().filter(|entry| matches!(entry.r#type, Kind::Symlink | Kind::Other));
    let skipped: Vec<_> = skipped.map(|entry| entry.path.to_string_lossy()).collect();
    for path in &skipped {
        show::note(format_args!("execctl: skipped {}, which is no file or directory", plain(path)));
    }
    let bytes = total_bytes(&entries);
    let summary = format!("Copied {}, {}.", counted(files, "file"), HumanBytes(bytes));
    show::outcome(json, &json!({ "files": files, "bytes": bytes, "skipped": skipped }), summary)
}

fn total_bytes(entries: &[Entry]) -> u64 {
    entries.iter().filter(|entry| entry.r#type == Kind::File).map(|entry| entry.size).sum()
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
    let mut entries: Value = session.get(&format!("/files/info?path={}", encoded(path)))?;
    Ok(serde_json::from_value(entries.get_mut(path).map(Value::take).unwrap_or_default())?)
}

/// Adds `path` and all below it, each directory before its content. Only the top follows a link.
fn walk(path: PathBuf, entries: &mut Vec<Entry>) -> Result<()> {
    let meta = if entries.is_empty() { path.metadata() } else { path.symlink_metadata() };
    let meta = meta.with_context(|| format!("cannot read {path:?}"))?;
    let r#type = match meta.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Directory,
        _ => Kind::Other,
    };
    utf8(&path)?;
    let mode = format!("{:o}", meta.permissions().mode() & 0o777).parse()?;
    entries.push(Entry { path: path.clone(), r#type, size: meta.len(), mode });
    if r#type == Kind::Directory {
        for child in fs::read_dir(&path).with_context(|| format!("cannot read {path:?}"))? {
            walk(child?.path(), entries)?;
        }
    }
    Ok(())
}

fn upload(session: &Session, source: &str, destination: &str) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    walk(source.into(), &mut entries)?;
    ensure!(entries[0].r#type != Kind::Other, "{source:?} is no file or directory");
    let is_directory = match describe(session, destination) {
        Err(error) if error.downcast_ref().is_some_and(|no: &Refusal| no.code == "FILE_NOT_FOUND") => false,
        entry => entry?.r#type == Kind::Directory,
    };
    let (top, bar) =
        (top(source, destination, is_directory), show::progress(source, Some(total_bytes(&entries))));
    for entry in &entries {
        let target = place(entry, Path::new(source), &top)?;
        match entry.r#type {
            Kind::File => send_file(session, entry, utf8(&target)?, &bar)?,
            // Its owner must be able to fill it.
            Kind::Directory => {
                let body = json!({ utf8(&target)?: { "mode": 700 + entry.mode % 100 } });
                session.client.submit(&session.url("/directories"), &body)?;
            }
            Kind::Symlink | Kind::Other => {}
        }
    }
    Ok(entries)
}

fn send_file(session: &Session, entry: &Entry, target: &str, bar: &ProgressBar) -> Result<()> {
    let file = File::open(&entry.path).with_context(|| format!("cannot read {:?}", entry.path))?;
    let (boundary, metadata) = (Uuid::new_v4(), json!({ "path": target, "mode": entry.mode }));
    let part = |name| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
    let (head, tail) =
        (format!("{}{metadata}\r\n{}", part("metadata"), part("file")), format!("\r\n--{boundary}--\r\n"));
    let request = (session.client.request("POST", &session.url("/files/upload")))
        .header("Content-Type", format!("multipart/form-data; boundary={boundary}"));
    let mut form = head.as_bytes().chain(bar.wrap_read(file)).chain(tail.as_bytes());
    session.client.send(request, SendBody::from_reader(&mut form)).map(drop)
}

fn download(session: &Session, source: &str, destination: &str) -> Result<Vec<Entry>> {
    let mut entries = vec![describe(session, source)?];
    let root = entries[0].path.clone();
    match entries[0].r#type {
        Kind::File => {}
        Kind::Directory => {
            entries.extend(session.get::<Vec<Entry>>(&format!(
                "/directories/list?path={}&depth={ALL_LEVELS}",
                encoded(source)
            ))?)
        }
        Kind::Symlink => bail!("{source:?} is a symlink; name what it leads to"),
        Kind::Other => bail!("{source:?} is no file or directory"),
    }
    let top = top(source, destination, Path::new(destination).is_dir());
    let bar = show::progress(source, Some(total_bytes(&entries)));
    for entry in &entries {
        let target = place(entry, &root, &top)?;
        match entry.r#type {
            Kind::File => {
                let url = session.url(&format!("/files/download?path={}", encoded(utf8(&entry.path)?)));
                let body = session.client.open(&url)?.into_body().into_reader();
                // Setuid and setgid stay behind, as they do in a commit.
                let mode = u32::from_str_radix(&entry.mode.to_string(), 8)? & 0o777;
                save(bar.wrap_read(body), &target, Some(mode))?;
            }
            Kind::Directory => {
                fs::create_dir_all(&target).with_context(|| format!("cannot make {target:?}"))?
            }
            Kind::Symlink | Kind::Other => {}
        }
    }
    Ok(entries)
}

/// Writes aside and renames, so a broken transfer leaves the old file. Returns the size.
pub fn save(mut content: impl Read, path: &Path, mode: Option<u32>) -> Result<u64> {
    let mut write = || -> io::Result<u64> {
        // A rename would replace the likes of /dev/null or /dev/stdout.
        if path.metadata().is_ok_and(|meta| !meta.is_file()) {
            return io::copy(&mut content, &mut File::options().write(true).open(path)?);
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let directory = path.parent().unwrap_or(&path);
        fs::create_dir_all(directory)?;
        let mut draft = tempfile::Builder::new();
        draft.prefix(".execctl-").permissions(Permissions::from_mode(mode.unwrap_or(0o666)));
        let mut draft = BufWriter::with_capacity(BUFFER_BYTES, draft.tempfile_in(directory)?);
        let size = io::copy(&mut content, &mut draft)?;
        draft.into_inner()?.persist(&path)?;
        Ok(size)
    };
    write().with_context(|| format!("cannot save {path:?}"))
}
