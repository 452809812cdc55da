//! Recognises a stream's compression by its first bytes, since media types are often wrong about it.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::GzDecoder;
use serde::{Deserialize, Serialize};

use crate::error::{ImageError, invalid};

const BUFFER_BYTES: usize = 120 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::None => "application/vnd.oci.image.layer.v1.tar",
            Self::Gzip => "application/vnd.oci.image.layer.v1.tar+gzip",
            Self::Zstd => "application/vnd.oci.image.layer.v1.tar+zstd",
        }
    }
}

/// Up to `count` bytes from the start of `input`.
pub fn read_head(input: &mut impl Read, count: u64) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    input.take(count).read_to_end(&mut head)?;
    Ok(head)
}

pub fn decompress<'a>(mut input: impl Read + 'a) -> Result<(Compression, Box<dyn Read + 'a>), ImageError> {
    let head = read_head(&mut input, 10).map_err(ImageError::Source)?;
    let compression = match head[..] {
        [0x1f, 0x8b, ..] => Compression::Gzip,
        // The second is a frame to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => invalid!("it is compressed with xz; use gzip or zstd"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
            invalid!("it is compressed with bzip2; use gzip or zstd")
        }
        _ => Compression::None,
    };
    let input = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(head).chain(input));
    let plain: Box<dyn Read + 'a> = match compression {
        Compression::None => Box::new(input),
        Compression::Gzip => Box::new(GzipMembers(Some(GzDecoder::new(input)))),
        Compression::Zstd => Box::new(zstd::stream::read::Decoder::with_buffer(input)?),
    };
    Ok((compression, plain))
}

/// Reads one gzip member after another. Like gzip, it stops at the zeros with which bsdtar pads its output.
struct GzipMembers<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for GzipMembers<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            let has_next = matches!(member.get_mut().fill_buf()?, [1..=u8::MAX, ..]);
            self.0 = self.0.take().filter(|_| has_next).map(|ended| GzDecoder::new(ended.into_inner()));
        }
        Ok(0)
    }
}
