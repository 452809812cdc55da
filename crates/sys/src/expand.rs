//! The syntax of `$NAME`, `${NAME}` and `~`, for paths in requests and for values in the env file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// Appends `text` to `output`, with each `$NAME` and `${NAME}` replaced by `value_of(NAME)`.
///
/// `value_of` also decides what an unknown name does: `None` keeps the reference as it was written,
/// and an empty value removes it. References can multiply the length, so this stops once `output`
/// holds `max_bytes`.
pub fn variables(
    mut text: &[u8],
    output: &mut Vec<u8>,
    max_bytes: usize,
    mut value_of: impl FnMut(&OsStr) -> Option<OsString>,
) {
    while let [first, rest @ ..] = text
        && output.len() < max_bytes
    {
        match leading_reference(text).and_then(|(name, after)| Some((value_of(name)?, after))) {
            Some((value, after)) => {
                output.extend_from_slice(value.as_bytes());
                text = after;
            }
            None => {
                output.push(*first);
                text = rest;
            }
        }
    }
}

/// The name in a leading `$NAME` or `${NAME}`, and the text after the reference.
fn leading_reference(text: &[u8]) -> Option<(&OsStr, &[u8])> {
    let text = text.strip_prefix(b"$")?;
    let (text, closing) = text.strip_prefix(b"{").map_or((text, &b""[..]), |inner| (inner, b"}"));
    let length = text.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_').count();
    let (name, rest) = text.split_at(length);
    (length > 0).then_some((OsStr::from_bytes(name), rest.strip_prefix(closing)?))
}

/// If `path` is `~` or begins with `~/`, the part after the `~`, to be appended to the home directory.
pub fn after_tilde(path: &[u8]) -> Option<&[u8]> {
    path.strip_prefix(b"~").filter(|rest| matches!(rest, [] | [b'/', ..]))
}
