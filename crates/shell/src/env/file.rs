//! The syntax of the `EXECD_ENVS` file, and of `$NAME` in its values.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use execd_sys::process::host::Environment;

/// The kernel's limit on one argument, or one `NAME=value`, with its NUL.
pub const MAX_STRING_BYTES: usize = 128 << 10;

/// Why no process could be given this variable.
pub fn flaw(name: &[u8], value: &[u8]) -> Option<&'static str> {
    if name.is_empty() || name.contains(&b'=') || name.contains(&0) {
        Some("is not a valid variable name")
    } else if value.contains(&0) {
        Some("holds a NUL character")
    } else {
        (name.len() + value.len() + 2 > MAX_STRING_BYTES).then_some("exceeds the kernel's limit of 128 KiB")
    }
}

/// Undoes other systems' ways: a byte order mark, UTF-16, and CRLF or CR, also inside quotes.
///
/// An ending is kept unless every line has it, since it may be part of one value.
fn as_unix_text(text: &[u8]) -> Vec<u8> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units).into_bytes()
    };
    let text = match text {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => rest.to_vec(),
    };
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

pub fn parse(text: &[u8], known: &Environment) -> Environment {
    let text = as_unix_text(text);
    let (mut rest, mut entries) = (&text[..], Environment::new());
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
pub fn expand<'a>(mut text: &'a [u8], known: &Environment, escapes: bool) -> (Vec<u8>, Option<&'a [u8]>) {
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
