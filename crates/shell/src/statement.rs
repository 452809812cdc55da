//! Reads the statements in which bash and sh print their variables.

/// Gives the first statement of `script` with its newline, its text without quotes, and the rest.
pub fn read_statement(script: &[u8]) -> (&[u8], Vec<u8>, &[u8]) {
    let mut text = Vec::new();
    let mut rest = script;
    // The character that opened the present quotes, which is `$` for `$'…'`.
    let mut quotes = None;
    loop {
        rest = match (quotes, rest) {
            (_, []) => break,
            (None, [b'\n', after @ ..]) => {
                rest = after;
                break;
            }
            (None, [opening @ b'$', b'\'', after @ ..] | [opening @ (b'\'' | b'"'), after @ ..]) => {
                quotes = Some(*opening);
                after
            }
            (Some(b'\'' | b'$'), [b'\'', after @ ..]) | (Some(b'"'), [b'"', after @ ..]) => {
                quotes = None;
                after
            }
            (
                Some(b'$'),
                [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', after @ ..],
            ) => {
                text.push((high - b'0') * 64 + (middle - b'0') * 8 + (low - b'0'));
                after
            }
            (Some(b'$'), [b'\\', letter, after @ ..]) => {
                let known = b"abEefnrtv".iter().position(|known| known == letter);
                text.push(known.map_or(*letter, |index| b"\x07\x08\x1b\x1b\x0c\n\r\t\x0b"[index]));
                after
            }
            (Some(b'"'), [b'\\', byte @ (b'$' | b'`' | b'"' | b'\\'), after @ ..])
            | (None, [b'\\', byte, after @ ..])
            | (_, [byte, after @ ..]) => {
                text.push(*byte);
                after
            }
        };
    }
    (&script[..script.len() - rest.len()], text, rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_are_removed_and_only_a_newline_outside_them_ends_a_statement() {
        for (statement, expected) in [
            ("A=\"a\\\"\n\\$'\\n\"\n", "A=a\"\n$'\\n"),
            ("A=$'\\303\\251\\n\\E\\'\\\\'\n", "A=é\n\x1b'\\"),
            ("A='a\\'\"'\"'\n'\\''$'\n", "A=a\\'\n'$"),
        ] {
            let script = format!("{statement}next\n");
            let expected = (statement.as_bytes(), expected.as_bytes().to_vec(), &b"next\n"[..]);
            assert_eq!(read_statement(script.as_bytes()), expected);
        }
    }
}
