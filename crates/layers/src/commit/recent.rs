//! A bounded table in memory, keyed by absolute path, that forgets its oldest entries.
//!
//! `history` and `effects` keep in it what the commits of all sessions have done to the workspaces.
//! When an entry is forgotten, or the daemon restarts, they fall back on the files' own timestamps.

use std::collections::HashMap;
use std::path::Path;
use std::sync::LazyLock;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128;

/// A table keeps at least this many entries, and at most twice as many.
const KEPT_ENTRIES: usize = 50_000;

/// Two generations of entries. When the newer is full, it replaces the older. A key is the `hash` of a
/// path, so that all entries have one size.
pub struct RecentPaths<T>(LazyLock<Mutex<[HashMap<u128, T>; 2]>>);

pub fn hash(path: &Path) -> u128 {
    xxh3_128(path.as_os_str().as_encoded_bytes())
}

impl<T: Copy> RecentPaths<T> {
    pub const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    pub fn get(&self, key: u128) -> Option<T> {
        self.0.lock().iter().find_map(|map| map.get(&key)).copied()
    }

    pub fn update(&self, key: u128, change: impl FnOnce(Option<T>) -> T) {
        let [newer, older] = &mut *self.0.lock();
        let value = change(newer.get(&key).or_else(|| older.get(&key)).copied());
        if newer.len() >= KEPT_ENTRIES {
            *older = std::mem::take(newer);
        }
        newer.insert(key, value);
    }
}
