//! The parts do not depend on how the body was cut into chunks.
#![no_main]

use execd::{Multipart, boundary};

/// `None` if the body is refused.
fn parts(body: &[u8], chunk_bytes: usize) -> Option<Vec<(String, Vec<u8>)>> {
    let mut chunks = body.chunks(chunk_bytes).map(bytes::Bytes::copy_from_slice);
    let mut form = Multipart::new("b", || Ok(chunks.next()));
    let mut parts = Vec::new();
    while let Some(name) = form.next_part().ok()? {
        let pieces = std::iter::from_fn(|| form.content().transpose()).collect::<Result<Vec<_>, _>>().ok()?;
        parts.push((name, pieces.concat()));
    }
    Some(parts)
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (chunk_bytes, middle) = input;
    let content_type = format!("multipart/form-data{}", String::from_utf8_lossy(middle));
    assert_ne!(boundary(&content_type), Some(""));
    let body = [b"--b\r\nContent-Disposition: form-data", middle, b"\r\n--b--"].concat();
    assert_eq!(parts(&body, usize::from(chunk_bytes) + 1), parts(&body, body.len()));
});
