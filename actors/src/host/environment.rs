//! The variables of a host process: the daemon's, the `EXECD_ENVS` file's, and `$NAME` in a path.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use execd_bwrap::launch::{Environment, inherited_environment};
use nix::unistd::{Uid, User};
use rustix::fs::{Mode, OFlags};

use crate::Error;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The kernel's limit on one argument, or one `NAME=value`, with its NUL.
pub const MAX_STRING_BYTES: usize = 128 << 10;

/// The daemon's variables, then those that `file` has now. This blocks.
///
/// A bad file only logs a warning: it takes a command to repair it.
pub fn load(file: &Path) -> Environment {
    let mut variables = inherited_environment();
    variables.insert("EXECD_ENVS".into(), file.into());
    match read(file) {
        Ok(text) => variables.extend(parse(&text, &variables)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => tracing::warn!(%error, ?file, "the EXECD_ENVS file is ignored"),
    }
    variables
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::from(rustix::fs::open(file, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
    let mut text = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it exceeds {MAX_FILE_BYTES} bytes")));
    }
    Ok(text)
}

/// Why no process could be given this variable.
fn flaw(name: &[u8], value: &[u8]) -> Option<&'static str> {
    if name.is_empty() || name.contains(&b'=') || name.contains(&0) {
        Some("is not a valid variable name")
    } else if value.contains(&0) {
        Some("holds a NUL character")
    } else {
        (name.len() + value.len() + 2 > MAX_STRING_BYTES).then_some("exceeds the kernel's limit of 128 KiB")
    }
}

/// Puts a request's `envs` on top of `variables`.
pub fn overlay(variables: &mut Environment, envs: &BTreeMap<String, String>) -> Result<(), Error> {
    for (name, value) in envs {
        if let Some(flaw) = flaw(name.as_bytes(), value.as_bytes()) {
            return Err(Error::Invalid(format!("envs: {name:?} {flaw}")));
        }
        variables.insert(name.into(), value.into());
    }
    Ok(())
}

fn parse(text: &[u8], known: &Environment) -> Environment {
    let mut rest = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let mut entries = Environment::new();
    let line_length = |text: &[u8]| text.iter().position(|byte| *byte == b'\n').unwrap_or(text.len());
    loop {
        rest = rest.trim_ascii_start();
        let line = &rest[..line_length(rest)];
        if line.is_empty() {
            return entries;
        }
        if let Some(equals) = line.iter().position(|byte| *byte == b'=').filter(|_| line[0] != b'#') {
            let name = line[..equals].strip_prefix(b"export ").unwrap_or(&line[..equals]).trim_ascii();
            let written = line[equals + 1..].trim_ascii_start();
            rest = &rest[line.len() - written.len()..];
            let value =
                quoted(&mut rest, known).unwrap_or_else(|| expand(written.trim_ascii(), known, false).0);
            match flaw(name, &value) {
                Some(flaw) => tracing::warn!(name = ?OsStr::from_bytes(name), "an EXECD_ENVS entry {flaw}"),
                None => drop(entries.insert(OsStr::from_bytes(name).into(), OsString::from_vec(value))),
            }
        }
        rest = &rest[line_length(rest)..];
    }
}

/// Takes a value in quotes off the front of `rest`. Only a comment may follow it on its line.
fn quoted(rest: &mut &[u8], known: &Environment) -> Option<Vec<u8>> {
    let (&quote, body) = rest.split_first().filter(|(first, _)| matches!(first, b'\'' | b'"'))?;
    let mut escaped = false;
    let end = body.iter().position(|byte| {
        let is_plain = !escaped;
        escaped = is_plain && quote == b'"' && *byte == b'\\';
        is_plain && *byte == quote
    })?;
    let (value, after) = (&body[..end], &body[end + 1..]);
    if !matches!(after.iter().find(|byte| !b" \t\r".contains(byte)), None | Some(b'\n' | b'#')) {
        return None;
    }
    *rest = after;
    Some(if quote == b'"' { expand(value, known, true).0 } else { value.into() })
}

/// The name in a leading `$NAME` or `${NAME}`, and what follows.
fn reference(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let text = text.strip_prefix(b"$")?;
    let (text, closing) = text.strip_prefix(b"{").map_or((text, &b""[..]), |inner| (inner, b"}"));
    let length = text.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_').count();
    let (name, rest) = text.split_at(length);
    (!name.first()?.is_ascii_digit()).then_some((name, rest.strip_prefix(closing)?))
}

/// Replaces variables, an unknown one by nothing. Also returns the first unknown name.
fn expand<'a>(mut text: &'a [u8], known: &Environment, escapes: bool) -> (Vec<u8>, Option<&'a [u8]>) {
    let (mut expanded, mut unknown) = (Vec::new(), None);
    // Nothing longer is of any use, and references could multiply the length.
    while let [first, rest @ ..] = text
        && expanded.len() < MAX_STRING_BYTES
    {
        if let Some((name, rest)) = reference(text) {
            match known.get(OsStr::from_bytes(name)) {
                Some(value) => expanded.extend_from_slice(value.as_bytes()),
                None => unknown = unknown.or(Some(name)),
            }
            text = rest;
            continue;
        }
        let (byte, rest) = match (escapes && *first == b'\\', rest) {
            (true, [b'n', rest @ ..]) => (b'\n', rest),
            (true, [b'r', rest @ ..]) => (b'\r', rest),
            (true, [b't', rest @ ..]) => (b'\t', rest),
            (true, [byte @ (b'\\' | b'"' | b'$'), rest @ ..]) => (*byte, rest),
            _ => (*first, rest),
        };
        expanded.push(byte);
        text = rest;
    }
    (expanded, unknown)
}

/// Expands a leading `~`, `$NAME` and `${NAME}` in a request's `cwd`. All else stays text. This blocks.
pub fn expand_directory(cwd: &str, known: &Environment) -> Result<PathBuf, Error> {
    if cwd.contains('\0') {
        return Err(Error::Invalid("cwd holds a NUL character".into()));
    }
    let undefined = |name: &[u8]| {
        Error::Invalid(format!("cwd {cwd:?} uses the undefined variable ${}", String::from_utf8_lossy(name)))
    };
    let (mut path, rest) = match cwd.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'))
    {
        Some(rest) => {
            let of_account = || Some(User::from_uid(Uid::effective()).ok()??.dir.into());
            (
                known
                    .get(OsStr::new("HOME"))
                    .cloned()
                    .or_else(of_account)
                    .ok_or_else(|| undefined(b"HOME"))?,
                rest,
            )
        }
        None => (OsString::new(), cwd),
    };
    match expand(rest.as_bytes(), known, false) {
        (_, Some(name)) => return Err(undefined(name)),
        (rest, None) => path.push(OsStr::from_bytes(&rest)),
    }
    Ok(path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(entries: &[(&str, &str)]) -> Environment {
        entries.iter().map(|(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn every_form_of_entry_is_read() {
        let text = "\u{feff}A=first\r\n\r\n  # B=1\r\nno entry\nA = $X:${X}y:$NONE:$1:$(x) \r\nexport B='$X\n#\\n\"'\n\
                    C=\"it's\\n\\t\\\\\\\"$X\\$X\\q\" # note\r\nD=\nE='open\nF='a'b\n=x\nG=a\0b\nH=a=b#c";
        let expected = [
            ("A", "x:xy::$1:$(x)"),
            ("B", "$X\n#\\n\""),
            ("C", "it's\n\t\\\"x$X\\q"),
            ("D", ""),
            ("E", "'open"),
            ("F", "'a'b"),
            ("H", "a=b#c"),
        ];
        assert_eq!(parse(text.as_bytes(), &variables(&[("X", "x")])), variables(&expected));
    }
}
