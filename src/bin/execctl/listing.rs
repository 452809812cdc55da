//! Lists changes for a person to read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufWriter, Write};

use console::Style;
use execd_api::isolated::{Change, ChangeKind, FileType};
use indicatif::HumanBytes;

use crate::show::{counted, name_of, plain};

#[derive(Clone, Copy)]
pub enum Detail {
    /// A line for each change.
    All,
    /// A directory that was added or deleted is one line.
    Brief,
    /// As `Brief`, in at most this many lines. The directories with the most lines become one line first.
    Lines(usize),
}

/// The changes that one line stands for, by its path. A directory's own change comes first.
type Lines<'a> = BTreeMap<&'a str, Vec<&'a Change>>;

/// Writes the lines, then the totals. `base` says which stream `output` is.
pub fn write(changes: &[Change], detail: Detail, output: impl Write, base: &Style) -> io::Result<()> {
    let mut output = BufWriter::new(output);
    let (lines, limit) = match detail {
        Detail::All => (group(changes, &HashSet::new()), usize::MAX),
        Detail::Brief => (group(changes, &whole_directories(changes)), usize::MAX),
        Detail::Lines(limit) => (fit(changes, limit), limit),
    };
    for (path, members) in lines.iter().take(limit) {
        let (change, slash, detail) = describe(path, members);
        let label = colour(change, base).apply_to(format!("{:<8}", name_of(change)));
        let detail = if detail.is_empty() { detail } else { format!("  {detail}") };
        writeln!(output, "  {label}  {}{slash}{}", plain(path), base.clone().dim().apply_to(detail))?;
    }
    if lines.len() > limit {
        writeln!(output, "  and {} more", lines.len() - limit)?;
    }
    writeln!(output, "{}.", totals_of(changes.iter()).unwrap_or("No changes".into()))?;
    output.flush()
}

fn is_whole_directory(change: &Change) -> bool {
    change.r#type == FileType::Directory && change.change != ChangeKind::Modified
}

fn whole_directories(changes: &[Change]) -> HashSet<&str> {
    changes.iter().filter(|change| is_whole_directory(change)).map(|change| change.path.as_str()).collect()
}

/// The directories above `path`, outermost first.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/')
        .map(|(end, _)| &path[..end])
        .filter(|above| !above.is_empty() && !above.ends_with(".."))
}

/// Puts each change on the line of the outermost of the `collapsed` directories above it, or else on its own.
fn group<'a>(changes: &'a [Change], collapsed: &HashSet<&str>) -> Lines<'a> {
    let mut lines = Lines::new();
    for change in changes {
        let path = ancestors(&change.path).find(|above| collapsed.contains(above)).unwrap_or(&change.path);
        lines.entry(path).or_default().push(change);
    }
    lines
}

fn fit(changes: &[Change], limit: usize) -> Lines<'_> {
    let mut collapsed = whole_directories(changes);
    let lines = group(changes, &collapsed);
    let mut counts = BTreeMap::<&str, usize>::new();
    for top in lines.keys().filter_map(|path| ancestors(path).next()) {
        *counts.entry(top).or_default() += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().filter(|(_, count)| *count > 1).collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    let mut excess = lines.len().saturating_sub(limit);
    for (top, count) in counts {
        if excess > 0 {
            collapsed.insert(top);
            excess = excess.saturating_sub(count - 1);
        }
    }
    group(changes, &collapsed)
}

/// A line's label, the mark of a directory, and its last column.
fn describe(path: &str, members: &[&Change]) -> (ChangeKind, &'static str, String) {
    match members {
        [only] if only.path == path => match only.r#type {
            FileType::Directory => (only.change, "/", String::new()),
            FileType::File if only.change == ChangeKind::Deleted => (only.change, "", String::new()),
            FileType::File => (only.change, "", HumanBytes(only.size).to_string()),
            other => (only.change, "", name_of(other)),
        },
        [own, inside @ ..] if own.path == path && is_whole_directory(own) => {
            let files = || inside.iter().filter(|change| change.r#type != FileType::Directory);
            let bytes = HumanBytes(files().map(|change| change.size).sum());
            (own.change, "/", format!("{}, {bytes}", counted(files().count(), "file")))
        }
        _ => (ChangeKind::Modified, "/", totals_of(members.iter().copied()).unwrap_or_default()),
    }
}

fn colour(change: ChangeKind, base: &Style) -> Style {
    match change {
        ChangeKind::Added => base.clone().green(),
        ChangeKind::Deleted => base.clone().red(),
        ChangeKind::Modified => base.clone().yellow(),
    }
}

fn totals_of<'a>(changes: impl Iterator<Item = &'a Change> + Clone) -> Option<String> {
    let count = |kind| changes.clone().filter(|change| change.change == kind).count() as u64;
    totals(count(ChangeKind::Added), count(ChangeKind::Modified), count(ChangeKind::Deleted), 0)
}

pub fn totals(added: u64, modified: u64, deleted: u64, skipped: u64) -> Option<String> {
    let counts = [(added, "added"), (modified, "modified"), (deleted, "deleted"), (skipped, "skipped")];
    let parts =
        counts.into_iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}"));
    parts.reduce(|all, next| format!("{all}, {next}"))
}
