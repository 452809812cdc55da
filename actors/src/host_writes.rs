//! Records where the daemon may have written on the host.
//!
//! An overlay caches what it has read of its workspace. A writer only adds a record here, so it waits
//! for no session. Each session looks at the records before its next work, and refreshes its overlays.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tokio::sync::watch;

/// A session that is further behind than this refreshes without looking.
const KEPT_RECORDS: usize = 256;

static RECORDS: LazyLock<watch::Sender<Records>> = LazyLock::new(watch::Sender::default);

#[derive(Default)]
struct Records {
    /// How many were ever added.
    generation: u64,
    /// Newest first.
    paths: VecDeque<PathBuf>,
}

/// Records a write at or below `path`, which is free of symlinks. Call it before the client hears of the write.
pub(crate) fn record(path: &Path) {
    RECORDS.send_modify(|records| {
        records.generation += 1;
        records.paths.truncate(KEPT_RECORDS - 1);
        records.paths.push_front(path.into());
    });
}

/// As `record`, for work that may have written anywhere.
pub fn record_anywhere() {
    record(Path::new("/"));
}

pub(crate) fn generation() -> u64 {
    RECORDS.borrow().generation
}

/// Whether a write that came after `generation` may have changed `workspace`.
pub(crate) fn has_changed(workspace: &Path, generation: u64) -> bool {
    let records = RECORDS.borrow();
    let newer = usize::try_from(records.generation - generation).unwrap_or(usize::MAX);
    newer > records.paths.len() || records.paths.iter().take(newer).any(|path| overlap(path, workspace))
}

/// Resolves once there is a write that came after `generation`.
pub(crate) async fn after(generation: u64) {
    let _ = RECORDS.subscribe().wait_for(|records| records.generation > generation).await;
}

pub fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}
