//! Reads a `Range` header.

use std::ops::Range;

/// The first range that holds a byte, if the whole header is well formed.
pub fn first_range(header: &str, size: u64) -> Option<Range<u64>> {
    let parse = |range: &str| match range.split_once('-').map(|(start, end)| (start.trim(), end.trim()))? {
        ("", last) => Some(size.saturating_sub(last.parse().ok()?)..size),
        (start, "") => Some(start.parse().ok()?..size),
        (start, end) => {
            let (start, end): (u64, u64) = (start.parse().ok()?, end.parse().ok()?);
            (start <= end).then(|| start..end.saturating_add(1).min(size))
        }
    };
    let ranges = header.strip_prefix("bytes=")?.split(',').filter(|range| !range.trim().is_empty());
    ranges.map(parse).collect::<Option<Vec<_>>>()?.into_iter().find(|range| !range.is_empty())
}
