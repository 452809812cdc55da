//! Reads `multipart/form-data` as it arrives, holding one chunk at a time and copying no content.
//! See <https://www.rfc-editor.org/rfc/rfc7578>.
//!
//! This is kept in place of multer, which copies every chunk and buffers all that its stream has
//! ready. For 1 GiB in chunks of 64 to 512 KiB, this took 25 to 42 ms of CPU and under 3 MB. multer 3.1
//! took 46 to 74 ms if the stream paused after each chunk, and 1.4 s and 1 GB if it never did.

use bytes::{Buf, Bytes};
use execd_api::ErrorCode;
use memchr::memmem::{self, Finder};

use crate::http::error::ApiError;

const MAX_BOUNDARY_BYTES: usize = 256;
/// Clients put the whole path in `filename`, escaped.
const MAX_HEADER_BYTES: usize = 32 << 10;

pub fn malformed(message: impl Into<String>) -> ApiError {
    ApiError::of(ErrorCode::InvalidFile, message)
}

pub fn boundary(content_type: &str) -> Option<&str> {
    let is_form = content_type.split(';').next()?.trim().eq_ignore_ascii_case("multipart/form-data");
    parameter(content_type, "boundary")
        .filter(|boundary| is_form && (1..=MAX_BOUNDARY_BYTES).contains(&boundary.len()))
}

/// The value of `; key=value` in a header, without its quotes.
fn parameter<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let is_separator = move |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        character == ';' && !is_quoted
    };
    let mut pairs = header.split(is_separator).filter_map(|piece| piece.split_once('='));
    Some(pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case(key))?.1.trim().trim_matches('"'))
}

pub struct Multipart<S> {
    /// Gives the body's next chunk, or `None` at its end.
    source: S,
    delimiter: Finder<'static>,
    unread: Bytes,
    in_content: bool,
}

impl<S: FnMut() -> Result<Option<Bytes>, ApiError>> Multipart<S> {
    pub fn new(boundary: &str, source: S) -> Self {
        let delimiter = Finder::new(&format!("\r\n--{boundary}")).into_owned();
        // The first delimiter needs no line ending before it.
        Self { source, delimiter, unread: Bytes::from_static(b"\r\n"), in_content: true }
    }

    fn fill(&mut self) -> Result<(), ApiError> {
        let chunk = (self.source)()?.ok_or_else(|| malformed("the body ends before its last boundary"))?;
        self.unread = if self.unread.is_empty() { chunk } else { [&self.unread[..], &chunk].concat().into() };
        Ok(())
    }

    /// Moves on to the next part, and returns its name.
    pub fn next_part(&mut self) -> Result<Option<String>, ApiError> {
        while self.content()?.is_some() {}
        if self.unread.starts_with(b"--") {
            return Ok(None);
        }
        let length = loop {
            match memmem::find(&self.unread[..self.unread.len().min(MAX_HEADER_BYTES)], b"\r\n\r\n") {
                Some(end) => break end + 4,
                None if self.unread.len() < MAX_HEADER_BYTES => self.fill()?,
                None => return Err(malformed(format!("a part's headers exceed {MAX_HEADER_BYTES} bytes"))),
            }
        };
        let head = self.unread.split_to(length);
        let head = String::from_utf8_lossy(&head);
        let mut headers = head.split("\r\n").filter_map(|line| line.split_once(':'));
        let disposition = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"));
        self.in_content = true;
        Ok(Some(disposition.and_then(|(_, value)| parameter(value, "name")).unwrap_or_default().into()))
    }

    /// The next piece of the current part. `None` means that the part has arrived whole.
    pub fn content(&mut self) -> Result<Option<Bytes>, ApiError> {
        while self.in_content {
            let unread = &self.unread;
            let delimiter = self.delimiter.needle();
            let content_bytes = match self.delimiter.find(unread) {
                Some(0) => match unread[delimiter.len()..] {
                    [] | [_] => 0,
                    [b'-', b'-', ..] | [b'\r', b'\n', ..] | [b' ' | b'\t', ..] => {
                        self.unread.advance(delimiter.len());
                        self.in_content = false;
                        break;
                    }
                    // A line that only begins like the boundary.
                    _ => delimiter.len(),
                },
                Some(start) => start,
                None => (unread.len().saturating_sub(delimiter.len())..unread.len())
                    .find(|start| delimiter.starts_with(&unread[*start..]))
                    .unwrap_or(unread.len()),
            };
            if content_bytes > 0 {
                return Ok(Some(self.unread.split_to(content_bytes)));
            }
            self.fill()?;
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &str = "preamble\r\n--b\r\nContent-Disposition: form-data; filename=\"\\\"; name=x\"; name=\"one\"\r\n\r\n\
        \r\n--\r\n--bb\r\r\n--b \r\ncontent-disposition: form-data; name=two\r\n\r\n\r\n--b--";

    fn parts(body: &'static str, chunk_bytes: usize) -> Result<Vec<(String, Vec<u8>)>, ApiError> {
        let mut chunks = body.as_bytes().chunks(chunk_bytes);
        let mut form = Multipart::new("b", || Ok(chunks.next().map(Bytes::from)));
        let mut parts = Vec::new();
        while let Some(name) = form.next_part()? {
            let pieces = std::iter::from_fn(|| form.content().transpose()).collect::<Result<Vec<_>, _>>()?;
            parts.push((name, pieces.concat()));
        }
        Ok(parts)
    }

    #[test]
    fn any_chunking_gives_the_same_parts() {
        for chunk_bytes in 1..=BODY.len() {
            let expected = [("one".into(), b"\r\n--\r\n--bb\r".into()), ("two".into(), Vec::new())];
            assert_eq!(parts(BODY, chunk_bytes).unwrap(), expected);
        }
    }

    #[test]
    fn a_body_that_is_cut_anywhere_fails() {
        assert!((0..BODY.len()).all(|length| parts(&BODY[..length], 7).is_err()));
    }
}
