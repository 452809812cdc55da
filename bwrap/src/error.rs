//! Names the failed step in an I/O error.

use std::fmt::Display;
use std::io;

pub trait Context<T> {
    /// Prefixes the error with "cannot <step>", keeping its kind.
    fn step(self, step: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn step(self, step: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {step}: {error}"))
        })
    }
}
