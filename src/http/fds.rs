//! The budget of file descriptors. The kernel keeps the count and enforces the limit.

use std::io;

use execd_budget::DESCRIPTORS;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// Whether `count` more can be opened now.
pub fn can_open(count: usize) -> bool {
    (0..count).map(|_| eventfd(0, EventfdFlags::CLOEXEC)).collect::<Result<Vec<_>, _>>().is_ok()
}

/// The refusal that stands for a failure, if its cause was a lack of descriptors. It goes by the
/// message, because many failures reach their route only as text.
pub fn refusal_for(message: &str) -> Option<String> {
    let is_cause = |errno| message.contains(&io::Error::from(errno).to_string());
    (is_cause(Errno::MFILE) || is_cause(Errno::NFILE)).then(|| format!("{}: {message}", DESCRIPTORS.refuse()))
}
