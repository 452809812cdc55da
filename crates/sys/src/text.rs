//! Reads a text file that any editor may have saved.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Removes a byte order mark, and converts the UTF-16 that one announces. Other bytes pass unchanged,
/// even if they are not UTF-8. Malformed UTF-16 becomes U+FFFD.
pub fn to_utf8(bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(bytes.len());
    let mut decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    decoder.read_to_end(&mut text).expect("reading from memory cannot fail");
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_marked_encoding_gives_the_same_text() {
        for text in ["", "a", "é=😀\r\n", &"long é😀\n".repeat(5000)] {
            let marked = format!("\u{feff}{text}");
            let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
            for file in [text.into(), marked.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
            {
                assert!(to_utf8(&file) == text.as_bytes(), "{:.80}", file.escape_ascii().to_string());
            }
        }
    }

    #[test]
    fn bytes_that_are_not_utf8_pass_unchanged() {
        assert_eq!(to_utf8(b"A=caf\xe9"), b"A=caf\xe9");
        assert_eq!(to_utf8(b"\xef\xbb\xbfA=caf\xe9"), b"A=caf\xe9");
    }
}
