//! The limits on what one pull or load may unpack. All its layers count against them together.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::ImageError;

pub struct Allowance {
    max_bytes: u64,
    max_entries: u64,
    bytes: AtomicU64,
    entries: AtomicU64,
}

impl Allowance {
    pub fn new(max_bytes: u64, max_entries: u64) -> Self {
        Self { max_bytes, max_entries, bytes: 0.into(), entries: 0.into() }
    }

    /// The same limits, with nothing spent.
    pub(crate) fn renewed(&self) -> Self {
        Self::new(self.max_bytes, self.max_entries)
    }

    /// Refuses if a single part of this size would pass the limit.
    pub(crate) fn check_bytes(&self, bytes: u64) -> Result<(), ImageError> {
        if bytes > self.max_bytes {
            let limit = self.max_bytes;
            return Err(ImageError::TooLarge(format!("the image's size exceeds max_image_bytes ({limit})")));
        }
        Ok(())
    }

    pub(crate) fn spend_bytes(&self, bytes: u64) -> Result<(), ImageError> {
        self.check_bytes(self.bytes.fetch_add(bytes, Relaxed).saturating_add(bytes))
    }

    pub(crate) fn spend_entry(&self) -> Result<(), ImageError> {
        if self.entries.fetch_add(1, Relaxed) >= self.max_entries {
            let limit = self.max_entries;
            return Err(ImageError::TooLarge(format!(
                "the image has more entries than max_image_entries ({limit})"
            )));
        }
        Ok(())
    }
}
