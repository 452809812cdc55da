//! The file that holds the full blocks of all logs, each in a slot of its own.
//!
//! It has no name, so it goes when the daemon does, however that ends. It is closed when it is empty.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use execd_sys::fs::removals;
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{FallocateFlags, fallocate};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::block::BLOCK_BYTES;

const SLOT_BYTES: u64 = BLOCK_BYTES as u64;
/// A full log frees a slot for each that it fills, and overwriting one is faster than punching a hole.
const PUNCH_DELAY: Duration = Duration::from_millis(100);

/// The threads of the blocking pool that all logs together may use.
static THREADS: Semaphore = Semaphore::const_new(4);
static CURRENT: Mutex<Weak<LogFile>> = Mutex::new(Weak::new());

struct LogFile {
    file: File,
    runtime: Handle,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    count: u64,
    /// Free, and still taking up disk space.
    unpunched: BTreeSet<u64>,
    holes: BTreeSet<u64>,
    is_punch_scheduled: bool,
}

impl LogFile {
    /// This blocks.
    fn current(directory: &Path) -> io::Result<Arc<Self>> {
        let mut current = CURRENT.lock();
        if let Some(file) = current.upgrade() {
            return Ok(file);
        }
        let file = tempfile::tempfile_in(directory)?;
        let file = Arc::new(Self { file, runtime: Handle::current(), slots: Mutex::default() });
        *current = Arc::downgrade(&file);
        Ok(file)
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock()
    }

    fn allocate(&self) -> u64 {
        let mut slots = self.slots();
        slots.unpunched.pop_first().or_else(|| slots.holes.pop_first()).unwrap_or_else(|| {
            slots.count += 1;
            slots.count - 1
        })
    }

    /// Gives the space of free slots back to the filesystem. This blocks.
    fn punch_holes(&self) {
        let free: Vec<u64> = {
            let mut slots = self.slots();
            slots.is_punch_scheduled = false;
            std::mem::take(&mut slots.unpunched).into_iter().collect()
        };
        for adjacent in free.chunk_by(|first, second| first + 1 == *second) {
            let length = adjacent.len() as u64 * SLOT_BYTES;
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // Where the filesystem has no holes, the slots are still used again.
            let _ =
                removals::count(length, || fallocate(&self.file, flags, adjacent[0] * SLOT_BYTES, length));
            self.slots().holes.extend(adjacent);
        }
    }
}

/// The place of one block. Dropping it frees the place, and never blocks.
pub struct FileSlot {
    file: Arc<LogFile>,
    index: u64,
    length: usize,
}

impl FileSlot {
    /// `bytes` are at most a block. The file is made in `directory` if there is none.
    pub async fn write(directory: PathBuf, bytes: Bytes) -> io::Result<Self> {
        on_thread(move || {
            let file = LogFile::current(&directory)?;
            let slot = Self { index: file.allocate(), file, length: bytes.len() };
            slot.file.file.write_all_at(&bytes, slot.index * SLOT_BYTES)?;
            Ok(slot)
        })
        .await
    }

    pub async fn read(self: Arc<Self>) -> io::Result<Bytes> {
        on_thread(move || {
            let mut bytes = vec![0; self.length];
            self.file.file.read_exact_at(&mut bytes, self.index * SLOT_BYTES)?;
            Ok(bytes.into())
        })
        .await
    }
}

impl Drop for FileSlot {
    fn drop(&mut self) {
        let mut slots = self.file.slots();
        slots.unpunched.insert(self.index);
        if !std::mem::replace(&mut slots.is_punch_scheduled, true) {
            // The task keeps the file open, so closing it also happens on a blocking thread.
            let file = self.file.clone();
            self.file.runtime.spawn(async move {
                tokio::time::sleep(PUNCH_DELAY).await;
                spawn_blocking(move || file.punch_holes());
            });
        }
    }
}

async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let permit = THREADS.acquire().await.expect("the semaphore is never closed");
    spawn_blocking(move || {
        let _permit = permit;
        work()
    })
    .await?
}
