//! Lines restore the stream, and do not depend on how it was cut into chunks.
#![no_main]

use execd::LineSplitter;

fn split<'a>(chunks: impl Iterator<Item = &'a [u8]>) -> Vec<Vec<u8>> {
    let mut splitter = LineSplitter::default();
    let mut lines = Vec::new();
    for mut chunk in chunks {
        while !chunk.is_empty() {
            splitter.push_line(&mut chunk, |line| lines.push(line.to_vec()));
        }
    }
    splitter.finish(|line| lines.push(line.to_vec()));
    lines
}

libfuzzer_sys::fuzz_target!(|input: (u8, u8, &[u8])| {
    let (chunk_bytes, shortfall, bytes) = input;
    // Some inputs follow an unfinished line that is nearly as long as one can be.
    let long = vec![b'x'; if shortfall < 8 { (512 << 10) - usize::from(shortfall) } else { 0 }];
    let chunks = std::iter::once(&long[..]).chain(bytes.chunks(usize::from(chunk_bytes) + 1));
    let lines = split(chunks);
    let whole = [&long, bytes].concat();
    assert!(lines.concat() == whole && lines.iter().all(|line| (1..=512 << 10).contains(&line.len())));
    assert!(lines == split(std::iter::once(&whole[..])));
});
