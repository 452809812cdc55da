//! The session in which `try` runs its command: its overlays, and what was written to them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use execd_api::isolated::{self, Change, ChangeList, CreateRequest, Filters, MountRequest, Persist};
use execd_api::{ErrorCode, files, paths};
use execd_bwrap::{Root, git_directory_of};
use execd_sys::process::own_ids;
use rustix::fs::{Access, access};

use crate::client::{Client, Session, error_code};
use crate::filters;
use crate::show::plain;

/// How many discarded paths are named. `--json` has them all.
const NAMED_DISCARDS: usize = 8;

/// Finds out what a command wrote to the places whose writes are never committed.
pub struct Discards {
    /// Absent if the home has no overlay of its own.
    home: Option<String>,
    /// The mount points that `/tmp` began with. Absent if it is the workspace.
    in_tmp: Option<BTreeSet<String>>,
}

/// Creates a session from `request`, with `workspace` and the overlays that go with it.
pub fn create<'a>(
    client: &'a Client,
    workspace: &Path,
    request: CreateRequest,
) -> Result<(Session<'a>, Discards)> {
    let stored = Persist::Retained { enabled: Some(true), retain_seconds: None, max_size_bytes: None };
    let overlay = |path: &Path, persist| {
        Some(MountRequest { path: path.to_str()?.into(), persist: Some(persist), ..MountRequest::default() })
    };
    let is_apart = |path: &PathBuf| !path.starts_with(workspace);
    let git_directory = git_directory_of(workspace).filter(|path| {
        is_apart(path) && !workspace.starts_with(path) && access(path, Access::WRITE_OK).is_ok()
    });
    let request = CreateRequest {
        workspace: Some(overlay(workspace, stored).with_context(|| format!("{workspace:?} is not UTF-8"))?),
        overlays: Some(git_directory.and_then(|path| overlay(&path, stored)).into_iter().collect()),
        ..request
    };
    // Nobody expects the writes to an image to be kept.
    let is_on_host = request.image.is_none();
    let watch = |session: Session<'a>, home| {
        let in_tmp = names_in_tmp(&session).filter(|_| is_on_host && workspace != Path::new("/tmp"));
        (session, Discards { home, in_tmp })
    };
    // The daemon lists the changes to an overlay in memory, and can never commit them.
    let home = std::env::var_os("HOME").and_then(|home| Root::Host.usable_home(home.as_ref(), own_ids().0));
    if let Some(home) = home
        .filter(|home| is_on_host && is_apart(home))
        .and_then(|path| overlay(&path, Persist::Switch(false)))
    {
        let mut with_home = request.clone();
        with_home.overlays.get_or_insert_default().push(home.clone());
        // Where a home cannot be overlaid, a session gets an empty one.
        if let Ok((session, _)) = client.create(&with_home) {
            return Ok(watch(session, Some(home.path)));
        }
    }
    let (session, _) = client.create(&request).map_err(|error| match error_code(&error) {
        Some(ErrorCode::ServiceUnavailable | ErrorCode::NotSupported) => {
            anyhow!("{error}; `execctl doctor --local` says how to fix that")
        }
        _ => error,
    })?;
    Ok(watch(session, None))
}

fn names_in_tmp(session: &Session) -> Option<BTreeSet<String>> {
    let url = format!("{}?path=/tmp", session.file_url(paths::DIRECTORIES_LIST));
    let entries: Vec<files::Entry> = session.client.get(&url).ok()?;
    Some(entries.into_iter().map(|entry| entry.path).collect())
}

impl Discards {
    /// The paths that were written to, each standing for all below it. The session must be live.
    pub fn find(&self, session: &Session) -> Vec<String> {
        let mut found = self.home.as_deref().map_or(Vec::new(), |home| written_in_home(session, home));
        if let Some(before) = &self.in_tmp {
            found.extend(names_in_tmp(session).into_iter().flatten().filter(|name| !before.contains(name)));
        }
        found
    }
}

/// For each entry of the home, the deepest path that holds all the changes in it.
fn written_in_home(session: &Session, home: &str) -> Vec<String> {
    let filters = Filters { path: Some(home.into()), ..Filters::default() };
    // This fails if there are too many changes to list, or a job is still making them.
    let Ok(changes) = list(session, &filters) else { return vec!["~".into()] };
    let mut by_entry = BTreeMap::<&str, &Path>::new();
    for Change { path, .. } in &changes {
        let common = by_entry.entry(path.split('/').next().unwrap_or_default()).or_insert(Path::new(path));
        *common = common.ancestors().find(|above| Path::new(path).starts_with(above)).unwrap_or(common);
    }
    by_entry.values().map(|path| format!("~/{}", path.display())).collect()
}

/// The sentence that reports these discarded paths, if there are any.
pub fn describe_discards(paths: &[String]) -> Option<String> {
    let named: Vec<_> = paths.iter().take(NAMED_DISCARDS).map(|path| plain(path)).collect();
    let rest = match paths.len() - named.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    (!paths.is_empty())
        .then(|| format!("Writes outside this directory were discarded: {}{rest}", named.join(", ")))
}

fn list(session: &Session, filters: &Filters) -> Result<Vec<Change>> {
    let list: ChangeList = session.client.get(&filters::url(session, paths::CHANGES, filters, &[]))?;
    Ok(list.changes)
}

/// The workspace comes first.
fn stored_overlays(session: &Session) -> Result<Vec<PathBuf>> {
    let described: isolated::Session = session.get(paths::SESSION)?;
    let is_image = |path: &Path| described.image.is_some() && path.parent().is_none();
    Ok(described
        .overlays
        .into_iter()
        .filter(|mount| mount.persist == Some(true) && !is_image(&mount.path))
        .map(|mount| mount.path)
        .collect())
}

/// All that a commit with `filters` would write, named from the workspace.
pub fn changes(session: &Session, filters: &Filters) -> Result<Vec<Change>> {
    let overlays = stored_overlays(session)?;
    let mut all = Vec::new();
    for overlay in overlays.iter().skip(1) {
        let prefix = relative(&overlays[0], overlay);
        let filters = Filters { path: Some(overlay.to_string_lossy().into()), ..filters.clone() };
        let prefixed =
            |change: Change| Change { path: format!("{}/{}", prefix.display(), change.path), ..change };
        all.extend(list(session, &filters)?.into_iter().map(prefixed));
    }
    all.extend(list(session, filters)?);
    Ok(all)
}

/// The way from one absolute path to another.
fn relative(from: &Path, to: &Path) -> PathBuf {
    let common = from.components().zip(to.components()).take_while(|(from, to)| from == to).count();
    from.components()
        .skip(common)
        .map(|_| std::path::Component::ParentDir)
        .chain(to.components().skip(common))
        .collect()
}
