//! Uploads and downloads.

mod buffers;
mod chunks;
mod multipart;
mod range;
mod response_writer;

pub use self::chunks::{Chunk, receive_chunks};
pub use self::multipart::{Multipart, boundary, malformed};
pub use self::range::{first_range, is_in_bytes};
pub use self::response_writer::{CHUNK_BYTES, ResponseWriter};
