//! Uploads and downloads.

mod buffers;
mod multipart;
mod range;
mod response_writer;

pub use self::buffers::Buffers;
pub use self::multipart::{Multipart, boundary, malformed};
pub use self::range::first_range;
pub use self::response_writer::{CHUNK_BYTES, ResponseWriter};
