//! Waits for a file to change: written in place, renamed over, or reached through a swapped symlink.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use notify::event::{AccessKind, ModifyKind};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::poll::{Poller, is_remote};

/// An editor saves in several steps, and no event marks the last.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// The kernel's limit for one path.
const MAX_SYMLINKS: usize = 40;

pub enum ConfigWatcher {
    Events(Box<EventWatcher>),
    Polling(Poller),
}

impl ConfigWatcher {
    /// The paths are absolute.
    pub fn new(files: Vec<PathBuf>) -> Self {
        let cause = if files.iter().any(|file| is_remote(file)) {
            "it hears nothing from this filesystem".into()
        } else {
            match EventWatcher::new(files.clone()) {
                Ok(watcher) => return Self::Events(Box::new(watcher)),
                Err(error) => error.to_string(),
            }
        };
        tracing::info!(?files, cause, "inotify cannot watch these files, so they are polled");
        Self::Polling(Poller::new(files))
    }

    /// Returns when a file may have changed, and is not in the middle of being written.
    pub fn wait(&mut self) {
        match self {
            Self::Events(watcher) => watcher.wait(),
            Self::Polling(poller) => poller.wait(),
        }
    }
}

pub struct EventWatcher {
    files: Vec<PathBuf>,
    watcher: RecommendedWatcher,
    events: Receiver<notify::Result<Event>>,
    /// A change to any of these may change a file.
    names: BTreeSet<PathBuf>,
    watched: BTreeSet<PathBuf>,
}

impl EventWatcher {
    fn new(files: Vec<PathBuf>) -> notify::Result<Self> {
        let (sender, events) = channel();
        let kinds = Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let watcher = RecommendedWatcher::new(sender, kinds)?;
        let mut watch = Self { files, watcher, events, names: BTreeSet::new(), watched: BTreeSet::new() };
        watch.follow();
        Ok(watch)
    }

    /// Moves the watches to where the paths lead now.
    fn follow(&mut self) {
        for path in std::mem::take(&mut self.watched) {
            let _ = self.watcher.unwatch(&path);
        }
        self.names = self.files.iter().flat_map(|file| names_leading_to(file)).collect();
        // A file that is mounted into a container changes with no event in its directory.
        let files = self.names.iter().filter(|name| name.is_file() && !name.is_symlink()).cloned();
        self.watched =
            self.names.iter().flat_map(|name| name.parent()).map(Into::into).chain(files).collect();
        for path in &self.watched {
            if let Err(error) = self.watcher.watch(path, RecursiveMode::NonRecursive)
                && path.exists()
            {
                tracing::warn!(?path, %error, "a change to the configuration here will go unnoticed");
            }
        }
    }

    fn wait(&mut self) {
        let mut due = None::<Instant>;
        let mut being_written = false;
        loop {
            let event = match due.filter(|_| !being_written) {
                Some(due) => self.events.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
                None => self.events.recv().ok(),
            };
            match event {
                None => return self.follow(),
                Some(Ok(event)) if event.need_rescan() => being_written = false,
                Some(Ok(event)) if !event.paths.iter().any(|path| self.names.contains(path)) => continue,
                Some(Ok(event)) => match event.kind {
                    EventKind::Modify(ModifyKind::Data(_)) => being_written = true,
                    EventKind::Access(AccessKind::Close(_))
                    | EventKind::Modify(ModifyKind::Name(_))
                    | EventKind::Remove(_) => being_written = false,
                    _ => {}
                },
                Some(Err(_)) => {}
            }
            due = Some(Instant::now() + DEBOUNCE);
        }
    }
}

/// Each symlink on the way to `file`, then the real file or the first missing part, and its directory.
fn names_leading_to(file: &Path) -> Vec<PathBuf> {
    let mut names = Vec::new();
    let mut real = PathBuf::new();
    let mut rest = file.to_owned();
    while let Some(part) = rest.components().next() {
        let after: PathBuf = rest.components().skip(1).collect();
        match part {
            Component::ParentDir => {
                real.pop();
            }
            Component::CurDir => {}
            part => real.push(part),
        }
        rest = match real.read_link() {
            Ok(target) if names.len() < MAX_SYMLINKS => {
                names.push(real.clone());
                real.pop();
                target.join(after)
            }
            _ if real.exists() => after,
            _ => break,
        };
    }
    names.extend(real.ancestors().take(2).map(Into::into));
    names
}
