//! Lets tests cause a panic at a named place. A release build has none of this.

/// Panics once for each file named `place` in the directory that `EXECD_FAILPOINTS` names.
#[cfg(debug_assertions)]
pub fn hit(place: &str) {
    use std::path::PathBuf;
    use std::sync::LazyLock;

    static DIRECTORY: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os("EXECD_FAILPOINTS").map(Into::into));
    let is_set = |directory: &PathBuf| std::fs::remove_file(directory.join(place)).is_ok();
    assert!(!DIRECTORY.as_ref().is_some_and(is_set), "a test set the failpoint {place}");
}

#[cfg(not(debug_assertions))]
#[inline(always)]
pub fn hit(_place: &str) {}
