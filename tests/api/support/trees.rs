//! Looking at directory trees, and changing them as other tools would.

use std::fs::File;
use std::path::Path;

use super::host;

/// Renames with the system call, where `mv` would fall back to copying.
pub const RENAME: &str = "python3 -c 'import os, sys; os.rename(*sys.argv[1:])'";

/// Every path, sorted, on one line.
pub fn tree(directory: &Path) -> String {
    host(directory, "find . -mindepth 1 -printf '%P\\n' | sort | xargs")
}

/// How many seeds a property test runs.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("TEST_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

/// Applies an OCI layer as its specification says, with GNU tar doing the unpacking.
pub fn apply_layer(archive: &Path, target: &Path) {
    let remove = |path: &Path| drop(std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path)));
    let mut layer = tar::Archive::new(flate2::read::GzDecoder::new(File::open(archive).unwrap()));
    for entry in layer.entries().unwrap().map(Result::unwrap) {
        let path: std::path::PathBuf = target.join(entry.path().unwrap()).components().collect();
        let (parent, name) = (path.parent().unwrap(), path.file_name().unwrap().as_encoded_bytes());
        match name.strip_prefix(b".wh.") {
            Some(b".wh..opq") => {
                parent.read_dir().into_iter().flatten().for_each(|old| remove(&old.unwrap().path()))
            }
            Some(deleted) => {
                remove(&parent.join(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(deleted)))
            }
            None if entry.header().entry_type().is_dir()
                && path.symlink_metadata().is_ok_and(|old| old.is_dir()) =>
            {
                for name in ["user.k0", "user.k1"] {
                    let _ = rustix::fs::removexattr(&path, name);
                }
            }
            None => remove(&path),
        }
    }
    host(
        target,
        &format!(
            "tar xzpf {} --xattrs --numeric-owner --exclude '.wh.*' --delay-directory-restore",
            archive.display()
        ),
    );
}

#[track_caller]
pub fn assert_same(found: &str, seen: &str, fault: &str) {
    let only_in = |a: &str, b: &str| {
        a.lines().filter(|line| !b.lines().any(|other| other == *line)).collect::<Vec<_>>().join("\n")
    };
    assert!(
        found == seen,
        "{fault}\nmissing:\n{}\nunexpected:\n{}",
        only_in(seen, found),
        only_in(found, seen)
    );
}
