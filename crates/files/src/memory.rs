//! Counts the memory that a listing holds. It has to read a directory whole in order to sort it.

use std::any::Any;

use crate::error::{Error, Result};

/// Reserves bytes of the daemon's budget until the result is dropped, or says why it cannot.
pub type Reserve = fn(u64) -> Result<Box<dyn Any>, String>;

/// Memory is reserved in steps of this size. The first is free, so that a small listing always works.
const STEP_BYTES: usize = 64 << 10;

/// The memory that one listing holds. Its peak stays reserved until it ends.
pub(crate) struct ListingMemory {
    reserve: Reserve,
    reservations: Vec<Box<dyn Any>>,
    pub held: usize,
}

impl ListingMemory {
    pub fn new(reserve: Reserve) -> Self {
        Self { reserve, reservations: Vec::new(), held: 0 }
    }

    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.held += bytes;
        while self.held > (self.reservations.len() + 1) * STEP_BYTES {
            self.reservations.push((self.reserve)(STEP_BYTES as u64).map_err(Error::TooMany)?);
        }
        Ok(())
    }
}
