//! Watches the directories of one upper layer. Those of the workspace need no watch, since the overlay
//! brings a directory into the layer before anything in it changes.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_layers::{ChangeKind, EntryKind, Layer, UpperInspector};
use notify::event::ModifyKind;
use notify::{Config, ErrorKind, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::file_watch::WatchEvent;

/// How many changed paths wait for a slow client.
const MAX_PENDING: usize = 16_384;

#[derive(Default)]
struct Pending {
    /// The value is true if the name was added or removed, and false if only the content changed.
    paths: BTreeMap<PathBuf, bool>,
    missed: Option<String>,
}

#[derive(Default)]
struct Inbox {
    pending: Mutex<Pending>,
    changed: Notify,
}

impl Inbox {
    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock()
    }

    fn note(&self, path: PathBuf, is_renamed: bool) {
        let mut pending = self.pending();
        if pending.paths.len() < MAX_PENDING {
            *pending.paths.entry(path).or_default() |= is_renamed;
        } else {
            pending
                .missed
                .get_or_insert_with(|| format!("more than {MAX_PENDING} paths were waiting to be read"));
        }
        self.changed.notify_one();
    }

    fn miss(&self, reason: impl ToString) {
        self.pending().missed.get_or_insert_with(|| reason.to_string());
        self.changed.notify_one();
    }
}

/// Its methods block, except `changed`.
pub struct UpperWatcher {
    watcher: RecommendedWatcher,
    inspector: UpperInspector,
    inbox: Arc<Inbox>,
}

impl UpperWatcher {
    /// If `is_new`, all that is in the upper layer already is reported as a change.
    pub fn start(layer: &Layer, is_new: bool) -> io::Result<Self> {
        let inspector = layer.inspector()?;
        let inbox = Arc::new(Inbox::default());
        let root = inspector.root();
        let sink = inbox.clone();
        let on_event = move |event: notify::Result<notify::Event>| match event {
            Err(error) => sink.miss(error),
            Ok(event) if event.need_rescan() => sink.miss("the kernel's queue of events overflowed"),
            Ok(event) => {
                let is_renamed =
                    !matches!(event.kind, EventKind::Modify(ModifyKind::Data(_) | ModifyKind::Metadata(_)));
                let paths = event.paths.iter().flat_map(|path| path.strip_prefix(&root));
                paths
                    .filter(|path| path.file_name().is_some())
                    .for_each(|path| sink.note(path.into(), is_renamed));
            }
        };
        let config = Config::default().with_follow_symlinks(false).with_event_kinds(EventKindMask::CORE);
        let watcher = RecommendedWatcher::new(on_event, config)
            .map_err(|error| io::Error::other(format!("cannot watch: {error}")))?;
        let mut this = Self { watcher, inspector, inbox: inbox.clone() };
        this.watch_tree(Path::new(""), |path| {
            if is_new {
                inbox.note(path, true)
            }
        });
        Ok(this)
    }

    /// Resolves when there is something to read.
    pub async fn changed(&self) {
        self.inbox.changed.notified().await;
    }

    /// Each directory is watched before it is listed, so nothing falls between the two.
    fn watch_tree(&mut self, start: &Path, mut found: impl FnMut(PathBuf)) {
        let mut watch = |path: &Path| match self
            .watcher
            .watch(&self.inspector.root().join(path), RecursiveMode::NonRecursive)
        {
            Err(error) if !matches!(error.kind, ErrorKind::PathNotFound) => {
                self.inbox.miss(format!("{path:?} cannot be watched: {}", notify::Error::new(error.kind)));
            }
            _ => {}
        };
        watch(start);
        let listed = self.inspector.list(start, |path, kind| {
            if kind == EntryKind::Directory {
                watch(&path);
            }
            found(path);
        });
        if let Err(error) = listed {
            self.inbox.miss(format!("{start:?} cannot be listed: {error}"));
        }
    }

    /// Takes the pending changes. With `drain_kernel_queue`, that includes those that inotify still holds.
    pub fn read(&mut self, drain_kernel_queue: bool) -> Vec<WatchEvent> {
        // The watcher's thread reads all waiting events between two requests.
        for _ in 0..if drain_kernel_queue { 2 } else { 0 } {
            let _ = self.watcher.configure(Config::default());
        }
        let Pending { mut paths, missed } = std::mem::take(&mut *self.inbox.pending());
        let mut events = Vec::new();
        let mut watched = None::<PathBuf>;
        while let Some((path, is_renamed)) = paths.pop_first() {
            let kind = self.inspector.find(&path);
            let is_directory = kind == Some(EntryKind::Directory);
            let is_new = is_renamed
                && (!self.inspector.exists_below_upper(&path).unwrap_or(false)
                    || is_directory && self.inspector.replaces(&path).unwrap_or(true));
            if is_directory && is_renamed && !watched.as_ref().is_some_and(|above| path.starts_with(above)) {
                self.watch_tree(&path, |below| paths.extend([(below, true)]));
                watched = Some(path.clone());
            }
            let change = match kind {
                None if is_renamed => ChangeKind::Deleted,
                Some(_) if is_new => ChangeKind::Added,
                Some(_) if !is_directory => ChangeKind::Modified,
                // A file with no name, or a directory that the overlay copied up or marked.
                _ => continue,
            };
            events.push(WatchEvent::Change { path, change, kind });
        }
        events.extend(missed.map(WatchEvent::Missed));
        events
    }
}
