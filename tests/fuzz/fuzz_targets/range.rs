//! A range that is accepted holds a byte and lies inside the file.
#![no_main]

use execd::first_range;

libfuzzer_sys::fuzz_target!(|input: (u64, &str)| {
    let (size, ranges) = input;
    if let Some(range) = first_range(&format!("bytes={ranges}"), size) {
        assert!(range.start < range.end && range.end <= size);
    }
});
