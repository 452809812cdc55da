//! A whole file in a git patch: deflated, then in lines of git's own base 85.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;

use crate::blob::Blob;

const LINE_BYTES: usize = 52;
const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

pub fn write_literal(sink: &mut impl Write, blob: &Blob) -> io::Result<()> {
    writeln!(sink, "literal {}", blob.size())?;
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::fast());
    blob.for_each_chunk(|chunk| {
        deflater.write_all(chunk)?;
        let whole_lines = deflater.get_ref().len() / LINE_BYTES * LINE_BYTES;
        write_lines(sink, deflater.get_mut().drain(..whole_lines).as_slice())
    })?;
    write_lines(sink, &deflater.finish()?)?;
    writeln!(sink)
}

fn write_lines(sink: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    for line in bytes.chunks(LINE_BYTES) {
        // Its length is a letter, from A for 1 to z for 52.
        let mut text = vec![DIGITS[9 + line.len()]];
        for group in line.chunks(4) {
            let value = u32::from_be_bytes(std::array::from_fn(|index| *group.get(index).unwrap_or(&0)));
            text.extend((0..5).rev().map(|place| DIGITS[(value / 85_u32.pow(place) % 85) as usize]));
        }
        text.push(b'\n');
        sink.write_all(&text)?;
    }
    Ok(())
}
