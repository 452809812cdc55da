//! The hunks of a unified diff. Only a line feed ends a line, as for git.

use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

const CONTEXT_LINES: usize = 3;
/// Past this, the hunks are still right, but may be longer than they need be.
const SEARCH_TIME: Duration = Duration::from_secs(1);

pub fn write_hunks(sink: &mut impl Write, old: &[u8], new: &[u8]) -> io::Result<()> {
    let [old, new] = [old, new].map(|text| text.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let edits =
        capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + SEARCH_TIME));
    // Counted here: the position that an edit gives for its other side is only a hint.
    let mut growth = 0_isize;
    for hunk in group_diff_ops(edits, CONTEXT_LINES) {
        let first_old = hunk.iter().map(|edit| edit.old_range()).find(|range| !range.is_empty());
        let start = first_old.map_or(0, |range| range.start);
        let removed: usize = hunk.iter().map(|edit| edit.old_range().len()).sum();
        let added: usize = hunk.iter().map(|edit| edit.new_range().len()).sum();
        let new_start = start.saturating_add_signed(growth);
        growth += added.cast_signed() - removed.cast_signed();
        writeln!(sink, "@@ -{} +{} @@", span(start..start + removed), span(new_start..new_start + added))?;
        for edit in hunk {
            if edit.tag() == DiffTag::Equal {
                write_lines(sink, b' ', &old[edit.old_range()])?;
            } else {
                write_lines(sink, b'-', &old[edit.old_range()])?;
                write_lines(sink, b'+', &new[edit.new_range()])?;
            }
        }
    }
    Ok(())
}

fn span(lines: Range<usize>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => lines.end.to_string(),
        count => format!("{},{count}", lines.start + 1),
    }
}

fn write_lines(sink: &mut impl Write, sign: u8, lines: &[&[u8]]) -> io::Result<()> {
    for line in lines {
        sink.write_all(&[sign])?;
        sink.write_all(line)?;
        if !line.ends_with(b"\n") {
            sink.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}
