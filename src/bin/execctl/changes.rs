//! `changes`, `diff` and `commit`, and the parts of them that `try` shares.

use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use console::Style;
use execd_api::isolated::{self, Change, ChangeKind, ChangeList, CommitReport, CommitRequest, FileType};
use execd_api::paths;
use indicatif::HumanBytes;
use serde_json::json;

use crate::client::{Client, Refusal, Session, Verbatim};
use crate::copy::save;
use crate::show::{self, counted, name_of, plain};

#[derive(Args)]
pub struct DiffOptions {
    session: String,
    /// Give an OCI layer (tar.gz), which also holds what a patch cannot express
    #[arg(long)]
    tar: bool,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Args)]
pub struct CommitOptions {
    session: String,
    /// Commit only these, relative to the workspace
    #[arg(value_name = "PATH")]
    paths: Vec<String>,
    /// What to do about files that are in the workspace already
    #[arg(long, value_enum, default_value_t)]
    strategy: Strategy,
    /// Then empty the session's layer
    #[arg(long)]
    reset: bool,
}

// The API's enum, with help texts and a safer default.
#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Strategy {
    /// Write nothing if someone else has changed one of them
    #[default]
    FailOnConflict,
    /// Replace them
    Overwrite,
    /// Leave them, and add only what is new
    SkipExisting,
}

impl From<Strategy> for isolated::Strategy {
    fn from(strategy: Strategy) -> Self {
        match strategy {
            Strategy::FailOnConflict => Self::FailOnConflict,
            Strategy::Overwrite => Self::Overwrite,
            Strategy::SkipExisting => Self::SkipExisting,
        }
    }
}

/// Writes a line for each change, up to `limit`, then the totals. `base` says which stream `output` is.
pub fn write_list(changes: &[Change], output: impl Write, base: &Style, limit: usize) -> io::Result<()> {
    let mut output = BufWriter::new(output);
    for Change { path, change, r#type, size } in changes.iter().take(limit) {
        let label = colour(*change, base).apply_to(format!("{:<8}", name_of(change)));
        let (slash, detail) = match r#type {
            FileType::Directory => ("/", String::new()),
            FileType::File if *change == ChangeKind::Deleted => ("", String::new()),
            FileType::File => ("", format!("  {}", HumanBytes(*size))),
            other => ("", format!("  {}", name_of(other))),
        };
        writeln!(output, "  {label}  {}{slash}{}", plain(path), base.clone().dim().apply_to(detail))?;
    }
    if changes.len() > limit {
        writeln!(output, "  and {} more", changes.len() - limit)?;
    }
    let count = |kind| changes.iter().filter(|change| change.change == kind).count() as u64;
    let totals = totals(count(ChangeKind::Added), count(ChangeKind::Modified), count(ChangeKind::Deleted), 0);
    writeln!(output, "{}.", totals.unwrap_or("No changes".into()))?;
    output.flush()
}

fn colour(change: ChangeKind, base: &Style) -> Style {
    match change {
        ChangeKind::Added => base.clone().green(),
        ChangeKind::Deleted => base.clone().red(),
        ChangeKind::Modified => base.clone().yellow(),
    }
}

fn totals(added: u64, modified: u64, deleted: u64, skipped: u64) -> Option<String> {
    let counts = [(added, "added"), (modified, "modified"), (deleted, "deleted"), (skipped, "skipped")];
    let parts =
        counts.into_iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}"));
    parts.reduce(|all, next| format!("{all}, {next}"))
}

pub fn list(session: &Session, json: bool) -> Result<()> {
    let list: ChangeList = session.get(paths::CHANGES)?;
    if json {
        show::json(&list)
    } else {
        Ok(write_list(&list.changes, io::stdout(), &Style::new(), usize::MAX)?)
    }
}

pub fn diff(client: &Client, options: DiffOptions, json: bool) -> Result<()> {
    let mut stdout = io::stdout();
    let format = if options.tar { "tar" } else { "patch" };
    let to_terminal = options.output.is_none() && stdout.is_terminal();
    ensure!(!(options.tar && to_terminal), "an archive is not for a terminal; give --output");
    ensure!(!json || options.output.is_some(), "a diff is not JSON; give --output, or use `execctl changes`");
    let mut body = download(&client.session(&options.session)?, format)?;
    if let Some(path) = options.output {
        let bytes = save(show::progress("diff", None).wrap_read(body), &path, None)?;
        let summary = format!("Wrote {} to {}.", HumanBytes(bytes), plain(&path.to_string_lossy()));
        show::outcome(json, &json!({ "bytes": bytes }), summary)
    } else if !options.tar && (to_terminal || console::colors_enabled()) {
        write_patch(body, stdout, &Style::new())
    } else {
        // With no bar, which would scribble over a pager.
        io::copy(&mut body, &mut stdout).context("the diff is incomplete")?;
        Ok(stdout.flush()?)
    }
}

pub fn download(session: &Session, format: &str) -> Result<impl Read + use<>> {
    Ok(session
        .client
        .open(&format!("{}?format={format}", session.url(paths::DIFF)))?
        .into_body()
        .into_reader())
}

/// Writes a patch for reading: in colour, with control characters escaped, and no hashes or binary data.
pub fn write_patch(patch: impl Read, output: impl Write, base: &Style) -> Result<()> {
    let mut output = BufWriter::new(output);
    let mut in_hunk = false;
    let mut in_binary = false;
    for line in BufReader::new(patch).split(b'\n') {
        let line = String::from_utf8_lossy(&line.context("the diff is incomplete")?).into_owned();
        if line.starts_with("diff --git ") {
            in_hunk = false;
            in_binary = false;
        }
        if in_binary || !in_hunk && line.starts_with("index ") {
            continue;
        }
        in_hunk |= line.starts_with("@@");
        in_binary = line == "GIT binary patch";
        let style = match line.as_bytes().first() {
            _ if !in_hunk => base.clone().bold(),
            Some(b'@') => base.clone().cyan(),
            Some(b'+') => base.clone().green(),
            Some(b'-') => base.clone().red(),
            _ => base.clone(),
        };
        writeln!(output, "{}", style.apply_to(line.split('\t').map(plain).collect::<Vec<_>>().join("\t")))?;
    }
    Ok(output.flush()?)
}

pub fn commit(client: &Client, options: CommitOptions, json: bool) -> Result<()> {
    let request = CommitRequest {
        strategy: Some(options.strategy.into()),
        paths: (!options.paths.is_empty()).then(|| options.paths.into_iter().map(Into::into).collect()),
        reset_upper_after: Some(options.reset),
    };
    match apply(&client.session(&options.session)?, &request) {
        Ok(report) => show::outcome(json, &report, summary(&report.parsed)),
        Err(error) if conflicts(&error).is_empty() => Err(error),
        Err(error) => {
            let paths = conflicts(&error);
            if json {
                show::json(&json!({ "conflicts": paths }))?
            } else {
                note_conflicts(paths)
            }
            let count = counted(paths.len(), "conflict");
            anyhow::bail!("{count}, so nothing was written; name other paths, or use --strategy overwrite")
        }
    }
}

pub fn apply(session: &Session, request: &CommitRequest) -> Result<Verbatim<CommitReport>> {
    show::while_waiting("Committing", || session.post(paths::COMMIT, request))
}

pub fn conflicts(error: &anyhow::Error) -> &[String] {
    error.downcast_ref::<Refusal>().map_or(&[], |refusal| &refusal.0.conflicts)
}

pub fn note_conflicts(paths: &[String]) {
    let label = Style::new().for_stderr().red().apply_to("conflict");
    paths.iter().for_each(|path| show::note(format_args!("  {label}  {}", plain(path))));
}

/// What a commit did, in words.
pub fn summary(report: &CommitReport) -> String {
    let totals = totals(report.added, report.modified, report.deleted, report.skipped);
    let mut summary = totals.map_or("Nothing to commit.".into(), |totals| format!("Committed: {totals}."));
    for item in &report.dropped {
        summary += &format!("\n  dropped   {}: {}", plain(&item.path), plain(&item.what));
    }
    summary
}
