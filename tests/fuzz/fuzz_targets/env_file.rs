//! Every entry can be given to a process, and a byte order mark and CRLF change none.
#![no_main]

use std::os::unix::ffi::OsStrExt;

use execd_shell::env::{parse, why_invalid};

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let known = [("X".into(), "x".repeat(50_000).into())].into();
    let entries = parse(text, &known);
    for (name, value) in &entries {
        assert_eq!(why_invalid(name.as_bytes(), value.as_bytes()), None);
    }
    if let Ok(text) = str::from_utf8(text)
        && !text.contains(['\r', '\u{feff}'])
    {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(parse(windows.as_bytes(), &known), entries);
    }
});
