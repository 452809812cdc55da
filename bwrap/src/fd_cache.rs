//! Keeps the directories of recently used sandboxes open, and closes the others.
//!
//! Init holds each of these fds too, so the daemon can copy it again when it is needed. An idle sandbox
//! then costs the daemon little more than its sockets.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Arc, Weak};

use execd_sys::{IoContext, is_out_of_fds};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::init_handle::InitHandle;

/// The cache has one entry for this many fds that the daemon may open. An entry holds about two.
const FDS_PER_ENTRY: u64 = 16;
const MIN_ENTRIES: u64 = 16;
const MAX_ENTRIES: u64 = 4096;

/// In the order in which they were opened.
static OPEN: Mutex<VecDeque<Weak<dyn Close>>> = Mutex::new(VecDeque::new());

trait Close: Send + Sync {
    /// Returns false if it must be tried again.
    fn close(&self) -> bool;
}

/// A value made of fds. Whoever has got it keeps it open, whatever the cache does.
pub struct Cached<T>(Place<T>);

enum Place<T> {
    Pinned(Arc<T>),
    Entry(Arc<Entry<T>>),
}

type Build<T> = Box<dyn Fn(Vec<OwnedFd>) -> io::Result<T> + Send + Sync>;

struct Entry<T> {
    value: Mutex<Option<Arc<T>>>,
    init: Arc<InitHandle>,
    numbers: Vec<RawFd>,
    build: Build<T>,
}

impl<T: Send + Sync + 'static> Cached<T> {
    /// One that is never closed.
    pub fn pinned(value: Arc<T>) -> Self {
        Self(Place::Pinned(value))
    }

    /// `fds` are copies of those that init has at `numbers`. It must keep them there for as long as this exists.
    pub(crate) fn new(
        init: &Arc<InitHandle>,
        numbers: Vec<RawFd>,
        fds: Vec<OwnedFd>,
        build: impl Fn(Vec<OwnedFd>) -> io::Result<T> + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let value = Mutex::new(Some(Arc::new(build(fds)?)));
        let entry = Arc::new(Entry { value, init: init.clone(), numbers, build: Box::new(build) });
        enqueue(&entry);
        Ok(Self(Place::Entry(entry)))
    }

    /// Takes the value out of the cache, if it is open there.
    pub fn take_open(&self) -> Option<Arc<T>> {
        match &self.0 {
            Place::Pinned(_) => None,
            Place::Entry(entry) => entry.value.lock().take(),
        }
    }

    /// Itself, unless it is pinned and someone else has the value, who will then be the one to close it.
    pub fn unless_shared(self) -> Option<Self> {
        match self.0 {
            Place::Pinned(value) => Arc::into_inner(value).map(|value| Self::pinned(Arc::new(value))),
            Place::Entry(_) => Some(self),
        }
    }

    /// The kernel answers from memory, so this does not block.
    pub fn get(&self) -> io::Result<Arc<T>> {
        let entry = match &self.0 {
            Place::Pinned(value) => return Ok(value.clone()),
            Place::Entry(entry) => entry,
        };
        let mut value = entry.value.lock();
        if let Some(value) = &*value {
            return Ok(value.clone());
        }
        let fds = entry.init.copy_fds(&entry.numbers).context("open the sandbox's directories")?;
        let opened = value.insert(Arc::new((entry.build)(fds)?)).clone();
        // First, since this may close any entry, and so take its lock.
        drop(value);
        enqueue(entry);
        Ok(opened)
    }
}

impl<T: Send + Sync> Close for Entry<T> {
    fn close(&self) -> bool {
        match self.init.copy_fds(&self.numbers[..1]) {
            Ok(_) => drop(self.value.lock().take()),
            Err(error) if is_out_of_fds(&error) => return false,
            // Where the daemon may not trace init, as in a default container, it could not open them again.
            Err(_) => {}
        }
        true
    }
}

fn enqueue<T: Send + Sync + 'static>(entry: &Arc<Entry<T>>) {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let capacity = (limit / FDS_PER_ENTRY).clamp(MIN_ENTRIES, MAX_ENTRIES);
    let oldest = {
        let mut open = OPEN.lock();
        open.push_back(Arc::<Entry<T>>::downgrade(entry));
        let surplus = open.len().saturating_sub(capacity.try_into().unwrap_or(usize::MAX));
        open.drain(..surplus).collect::<Vec<_>>()
    };
    for entry in oldest.into_iter().filter(|entry| entry.upgrade().is_some_and(|entry| !entry.close())) {
        OPEN.lock().push_front(entry);
    }
}
