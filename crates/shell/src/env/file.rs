//! The syntax of the `EXECD_ENVS` file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use execd_sys::expand;
use execd_sys::process::host::Environment;

/// The kernel's limit on one argument, or one `NAME=value`, with its NUL.
pub const MAX_STRING_BYTES: usize = 128 << 10;

/// Says why this variable cannot be given to a process, or `None` if it can.
pub fn why_invalid(name: &[u8], value: &[u8]) -> Option<&'static str> {
    if name.is_empty() || name.contains(&b'=') || name.contains(&0) {
        Some("is not a valid variable name")
    } else if value.contains(&0) {
        Some("holds a NUL character")
    } else {
        (name.len() + value.len() + 2 > MAX_STRING_BYTES).then_some("exceeds the kernel's limit of 128 KiB")
    }
}

/// Turns CRLF or CR line endings into LF, also inside quotes.
///
/// An ending is kept unless every line has it, since it may be part of one value.
fn with_unix_line_endings(text: Vec<u8>) -> Vec<u8> {
    if !text.contains(&b'\n') {
        return text.into_iter().map(|byte| if byte == b'\r' { b'\n' } else { byte }).collect();
    }
    let lines = || text.split_inclusive(|byte| *byte == b'\n');
    if !lines().all(|line| line.ends_with(b"\r\n") || !line.ends_with(b"\n")) {
        return text;
    }
    let parts = lines().flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |line| [line, b"\n"]));
    parts.flatten().copied().collect()
}

/// The entries of an env file. Their values may refer to the variables in `known`.
pub fn parse(file: &[u8], known: &Environment) -> Environment {
    let text = with_unix_line_endings(execd_sys::text::to_utf8(file));
    let mut rest = &text[..];
    let mut entries = Environment::new();
    let line_length = |text: &[u8]| text.iter().position(|byte| *byte == b'\n').unwrap_or(text.len());
    loop {
        rest = rest.trim_ascii_start();
        let line = &rest[..line_length(rest)];
        if line.is_empty() {
            return entries;
        }
        if let Some(equals) = line.iter().position(|byte| *byte == b'=').filter(|_| line[0] != b'#') {
            let name = line[..equals].trim_ascii();
            let exported = name.strip_prefix(b"export").filter(|rest| matches!(rest, [b' ' | b'\t', ..]));
            let name = exported.map_or(name, <[u8]>::trim_ascii);
            let written = line[equals + 1..].trim_ascii_start();
            rest = &rest[line.len() - written.len()..];
            let value = quoted(&mut rest, known).unwrap_or_else(|| expand_plain(written.trim_ascii(), known));
            match why_invalid(name, &value) {
                Some(cause) => tracing::warn!(name = ?OsStr::from_bytes(name), "an EXECD_ENVS entry {cause}"),
                None => {
                    entries.insert(OsStr::from_bytes(name).into(), OsString::from_vec(value));
                }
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
    Some(if quote == b'"' { expand_escaped(value, known) } else { value.into() })
}

/// Appends `text` to `output` with its variables replaced, and an unknown one by nothing. Returns the
/// first unknown name.
pub fn expand_into(output: &mut Vec<u8>, text: &[u8], known: &Environment) -> Option<OsString> {
    let mut unknown = None;
    expand::variables(text, output, MAX_STRING_BYTES, |name| {
        // `$1` is a shell's parameter, not a variable.
        if name.as_bytes().first().is_some_and(u8::is_ascii_digit) {
            return None;
        }
        let value = known.get(name);
        if value.is_none() {
            unknown.get_or_insert_with(|| name.to_owned());
        }
        Some(value.cloned().unwrap_or_default())
    });
    unknown
}

fn expand_plain(text: &[u8], known: &Environment) -> Vec<u8> {
    let mut value = Vec::new();
    expand_into(&mut value, text, known);
    value
}

/// Replaces variables and backslash escapes, as between double quotes.
fn expand_escaped(mut text: &[u8], known: &Environment) -> Vec<u8> {
    let mut value = Vec::new();
    while let Some(backslash) = memchr::memchr(b'\\', text) {
        expand_into(&mut value, &text[..backslash], known);
        let (byte, rest) = match &text[backslash + 1..] {
            [b'n', rest @ ..] => (b'\n', rest),
            [b'r', rest @ ..] => (b'\r', rest),
            [b't', rest @ ..] => (b'\t', rest),
            [byte @ (b'\\' | b'"' | b'$'), rest @ ..] => (*byte, rest),
            rest => (b'\\', rest),
        };
        value.push(byte);
        text = rest;
    }
    expand_into(&mut value, text, known);
    value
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

    #[test]
    fn the_way_a_file_is_saved_changes_nothing() {
        let clean = "# note\nA=1\nexport B='two\nlines'\nC=\"é\"\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
        let spaced = "\n  # note\n\tA\t= 1 \n\n export\t B  = 'two\nlines' \nC =\t\"é\"";
        let expected = variables(&[("A", "1"), ("B", "two\nlines"), ("C", "é")]);
        for text in [
            clean.into(),
            clean.replace('\n', "\r").into(),
            spaced.into(),
            windows.clone().into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            let text: Vec<u8> = text;
            assert_eq!(parse(&text, &Environment::new()), expected, "{}", text.escape_ascii());
        }
    }
}
