//! No pattern panics or takes long, and a pattern of plain letters finds just that name.
#![no_main]

use std::ffi::OsStr;

use execd_files::{Glob, Selector};

libfuzzer_sys::fuzz_target!(|input: (&str, &str)| {
    let (pattern, path) = input;
    let Ok(glob) = Glob::new(pattern) else { return };
    let mut names = path.split('/').map(OsStr::new);
    let file = names.next_back().unwrap();
    let reached = names.try_fold(glob.start(), |progress, name| progress.inside(name));
    let is_found = reached.is_some_and(|progress| progress.wants(file, false));
    if pattern.chars().all(char::is_alphanumeric) {
        assert_eq!(is_found, file == pattern);
    }
});
