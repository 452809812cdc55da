//! The parts do not depend on how the body was cut into chunks.
#![no_main]

#[path = "../../src/routes/files/multipart.rs"]
mod multipart;

/// In place of the daemon's, which would bring in the whole HTTP stack.
mod error {
    #[derive(Debug, PartialEq)]
    pub struct ApiError;

    impl ApiError {
        pub fn invalid(_: impl Into<String>) -> Self {
            Self
        }

        pub fn with_code(self, _: &str) -> Self {
            self
        }
    }
}

fn parts(body: &[u8], chunk_bytes: usize) -> Result<Vec<(String, Vec<u8>)>, error::ApiError> {
    let mut chunks = body.chunks(chunk_bytes).map(bytes::Bytes::copy_from_slice);
    let (mut form, mut parts) = (multipart::Multipart::new("b", || Ok(chunks.next())), Vec::new());
    while let Some(name) = form.next_part()? {
        let pieces = std::iter::from_fn(|| form.content().transpose()).collect::<Result<Vec<_>, _>>()?;
        parts.push((name, pieces.concat()));
    }
    Ok(parts)
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (chunk_bytes, middle) = input;
    let content_type = format!("multipart/form-data{}", String::from_utf8_lossy(middle));
    assert_ne!(multipart::boundary(&content_type), Some(""));
    let body = [b"--b\r\nContent-Disposition: form-data", middle, b"\r\n--b--"].concat();
    assert_eq!(parts(&body, usize::from(chunk_bytes) + 1), parts(&body, body.len()));
});
