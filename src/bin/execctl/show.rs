//! Output for people: tables, notes, progress, and text that is safe to put on a terminal.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::ColorChoice;
use console::{Alignment, measure_text_width, pad_str, style};
use execd_api::Time;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub fn choose_colours(choice: ColorChoice) {
    if choice != ColorChoice::Auto {
        console::set_colors_enabled(choice == ColorChoice::Always);
        console::set_colors_enabled_stderr(choice == ColorChoice::Always);
    }
}

/// A line on standard error, which may be gone.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn warn(text: &str) {
    note(format_args!("{} {}", style("execctl: warning:").yellow().bold().for_stderr(), plain(text)));
}

/// A line on standard output. `println!` would panic when the reader leaves.
pub fn line(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}

/// Prints `value` for a script, or else `summary`.
pub fn outcome(as_json: bool, value: &impl Serialize, summary: impl Display) -> Result<()> {
    if as_json { json(value) } else { line(summary) }
}

/// `text` with escapes for the characters that could drive a terminal, or reorder a line.
pub fn plain(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The name that an enum's variant has in the API.
pub fn name_of(variant: impl Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|name| name.as_str().map(Into::into)).unwrap_or_default()
}

pub fn cause(error: &anyhow::Error) -> String {
    plain(&format!("{error:#}"))
}

/// `text` as one word of a shell.
pub fn quoted(text: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(text).unwrap_or_default().into()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn short_id(id: &str) -> String {
    plain(id.get(..8).unwrap_or(id))
}

/// A duration in its largest unit, such as `3h`.
pub fn span(seconds: u64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}

pub fn ago(Time(time): Time) -> String {
    format!("{} ago", span(SystemTime::now().duration_since(time).unwrap_or_default().as_secs()))
}

/// The cells must be safe to show already. They may have colours.
pub fn table<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> Result<()> {
    let rows = [vec![headings.map(|heading| style(heading).bold().to_string())], rows].concat();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let mut output = BufWriter::new(io::stdout().lock());
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        writeln!(output, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(output.flush()?)
}

/// A bar on standard error, if that is a terminal. It vanishes when dropped.
pub fn progress(label: &str, total_bytes: Option<u64>) -> ProgressBar {
    let template = match total_bytes {
        Some(_) => "{msg:.30!} {wide_bar:.cyan} {bytes}/{total_bytes}  {bytes_per_sec}  {eta}",
        None => "{msg:.30!} {spinner:.cyan} {bytes}  {bytes_per_sec}",
    };
    total_bytes
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_message(plain(label))
        .with_finish(ProgressFinish::AndClear)
}

/// Does `work`, with a spinner on a terminal.
pub fn while_waiting<T>(label: &'static str, work: impl FnOnce() -> T) -> T {
    let spinner = ProgressBar::new_spinner().with_message(label).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    work()
}
