//! A range that is accepted holds a byte and lies inside the file.
#![no_main]

#[path = "../../src/routes/files/range.rs"]
mod range;

libfuzzer_sys::fuzz_target!(|input: (u64, &str)| {
    let (size, ranges) = input;
    if let Some(range) = range::first_range(&format!("bytes={ranges}"), size) {
        assert!(range.start < range.end && range.end <= size);
    }
});
