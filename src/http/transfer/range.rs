//! Reads a `Range` header.

use std::ops::Range;

const UNIT: &str = "bytes";

/// A header in any other unit must be ignored.
pub fn is_in_bytes(header: &[u8]) -> bool {
    header.split(|byte| *byte == b'=').next().is_some_and(|unit| unit.eq_ignore_ascii_case(UNIT.as_bytes()))
}

/// A position may have any number of digits.
fn position(digits: &str) -> Option<u64> {
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| digits.parse().unwrap_or(u64::MAX))
}

/// The first range that holds a byte, if the whole header is well formed.
pub fn first_range(header: &str, size: u64) -> Option<Range<u64>> {
    let parse = |range: &str| match range.split_once('-').map(|(start, end)| (start.trim(), end.trim()))? {
        ("", last) => Some(size.saturating_sub(position(last)?)..size),
        (start, "") => Some(position(start)?..size),
        (start, end) => {
            let start = position(start)?;
            let end = position(end)?;
            (start <= end).then(|| start..end.saturating_add(1).min(size))
        }
    };
    let (_, ranges) = header.split_once('=').filter(|_| is_in_bytes(header.as_bytes()))?;
    let ranges = ranges.split(',').filter(|range| !range.trim().is_empty());
    ranges.map(parse).collect::<Option<Vec<_>>>()?.into_iter().find(|range| !range.is_empty())
}
