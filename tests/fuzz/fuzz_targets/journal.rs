//! Any file gives records or an error, and one that is cut short never reads as done.
#![no_main]

use execd_layers::Journals;

/// A record with a valid checksum, which the fuzzer would never guess.
fn record(body: &[u8]) -> Vec<u8> {
    let header = [body.len() as u64, xxhash_rust::xxh3::xxh3_64(body)].map(u64::to_le_bytes);
    [header.as_flattened(), body].concat()
}

libfuzzer_sys::fuzz_target!(|input: (u16, &[u8], &[u8])| {
    let (cut, targets, steps) = input;
    let _ = Journals::says_done(steps);
    let journal = [targets, steps, &[]].map(record).concat();
    assert!(!matches!(Journals::says_done(&journal), Ok(false)));
    assert!(!matches!(Journals::says_done(&journal[..usize::from(cut) % journal.len()]), Ok(true)));
});
