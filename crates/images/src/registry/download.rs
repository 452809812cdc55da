//! Streams a blob to the thread that unpacks it, and resumes it where a connection is cut.

use std::io::{self, Read};
use std::time::Duration;

use bytes::{Buf, Bytes};
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE};
use reqwest::{Method, Response, StatusCode};
use tokio::sync::mpsc;

use super::progress::Reporter;
use super::repository::{Repository, Request};
use super::retry::Backoff;
use super::{ErrorKind, RegistryError, Result};
use crate::Descriptor;

const CHUNKS_IN_FLIGHT: usize = 4;
/// A connection that brought some bytes does not count as a failed attempt, up to this many times.
const MAX_RESUMES: u32 = 100;

/// The blocking end. If the download fails, it gives an error in place of the end of the blob.
pub struct BlobReader {
    chunks: mpsc::Receiver<Bytes>,
    chunk: Bytes,
    left: u64,
}

impl Read for BlobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() && self.left > 0 {
            self.chunk =
                self.chunks.blocking_recv().ok_or_else(|| io::Error::other("the download stopped"))?;
            self.left -= self.chunk.len() as u64;
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

pub struct Download<'a> {
    repository: &'a Repository<'a>,
    blob: &'a Descriptor,
    reporter: &'a Reporter,
    chunks: mpsc::Sender<Bytes>,
    received: u64,
}

impl<'a> Download<'a> {
    pub fn new(
        repository: &'a Repository<'a>,
        blob: &'a Descriptor,
        reporter: &'a Reporter,
    ) -> (Self, BlobReader) {
        let (sender, receiver) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let reader = BlobReader { chunks: receiver, chunk: Bytes::new(), left: blob.size };
        (Self { repository, blob, reporter, chunks: sender, received: 0 }, reader)
    }

    /// It also ends well if the reader has gone, which then has an error of its own to give.
    pub async fn run(mut self) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut resumes = 0;
        loop {
            let before = self.received;
            let Err(mut error) = self.attempt().await else { return Ok(()) };
            if self.received == self.blob.size && self.received > 0 && error.kind == ErrorKind::Registry {
                return Ok(());
            }
            if self.received > before && resumes < MAX_RESUMES {
                resumes += 1;
                backoff = Backoff::default();
            }
            // With part of the layer here, it is worth waiting for a registry that restarts.
            if self.received > 0 && error.kind == ErrorKind::Registry && error.retry_after.is_none() {
                error = error.transient(Duration::ZERO);
            }
            backoff.after(error).await?;
        }
    }

    async fn attempt(&mut self) -> Result<()> {
        let mut request =
            Request::new(Method::GET, self.repository.url(&format!("blobs/{}", self.blob.digest)));
        if self.received > 0 {
            request = request.header(RANGE, format!("bytes={}-", self.received))?;
        }
        let mut response = self.repository.send(&request).await?;
        // A server may ignore the range, and start from the beginning.
        let mut position =
            first_byte(&response).filter(|first| *first <= self.received).ok_or_else(|| {
                RegistryError::new(ErrorKind::Registry, "the registry sent another range than was asked for")
            })?;
        while let Some(mut chunk) = self.repository.next_chunk(&mut response).await? {
            let repeated = usize::try_from(self.received - position).unwrap_or(usize::MAX).min(chunk.len());
            position += chunk.len() as u64;
            if position > self.blob.size {
                let message =
                    format!("it is longer than the {} bytes that the manifest states", self.blob.size);
                return Err(RegistryError::new(ErrorKind::Invalid, message));
            }
            chunk.advance(repeated);
            self.received += chunk.len() as u64;
            self.reporter.advance(chunk.len());
            if !chunk.is_empty() && self.chunks.send(chunk).await.is_err() {
                return Ok(());
            }
        }
        if self.received < self.blob.size {
            let message = format!("it is truncated: {} of {} bytes came", self.received, self.blob.size);
            let error = RegistryError::new(ErrorKind::Invalid, message);
            // Where only the connection's end marks the body's, a cut looks like a short blob.
            let has_length = response.headers().contains_key(CONTENT_LENGTH);
            return Err(if has_length { error } else { error.transient(Duration::ZERO) });
        }
        Ok(())
    }
}

/// The offset in the blob at which the body of `response` starts.
fn first_byte(response: &Response) -> Option<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0);
    }
    response
        .headers()
        .get(CONTENT_RANGE)?
        .to_str()
        .ok()?
        .strip_prefix("bytes ")?
        .split_once('-')?
        .0
        .parse()
        .ok()
}
