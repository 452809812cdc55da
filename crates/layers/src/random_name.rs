//! Random names for what the daemon makes in the state directory.

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};

pub fn random_name() -> String {
    let [high, low] = [(); 2].map(|()| RandomState::new().hash_one(()));
    format!("{high:016x}{low:016x}")
}

/// A clean-up removes only what has such a name, in case the directory holds someone else's files.
pub fn is_random_name(name: &OsStr) -> bool {
    name.len() == 32 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit)
}
