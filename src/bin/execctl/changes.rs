//! `changes`, `diff` and `commit`, and the parts of them that `try` shares.

use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use console::Style;
use execd_api::isolated::{self, ChangeList, CommitReport, CommitRequest, Filters};
use execd_api::paths;
use indicatif::HumanBytes;
use serde_json::json;

use crate::client::{Client, Refusal, Session, Verbatim};
use crate::copy::save;
use crate::filters::{self, Comparison, Selection};
use crate::listing::{self, Detail, totals};
use crate::show::{self, counted, plain};

#[derive(Args)]
pub struct ListOptions {
    session: String,
    /// List what a new or deleted directory holds, even on a terminal
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    comparison: Comparison,
}

#[derive(Args)]
pub struct DiffOptions {
    session: String,
    /// Give an OCI layer (tar.gz), which also holds what a patch cannot express
    #[arg(long)]
    tar: bool,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    comparison: Comparison,
}

#[derive(Args)]
pub struct CommitOptions {
    session: String,
    /// Commit only these, relative to the workspace or to --path
    #[arg(value_name = "PATH")]
    paths: Vec<String>,
    /// What to do about files that are in the workspace already
    #[arg(long, value_enum, default_value_t)]
    strategy: Strategy,
    /// Then empty the session's layer
    #[arg(long)]
    reset: bool,
    #[command(flatten)]
    selection: Selection,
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

pub fn list(client: &Client, options: ListOptions, json: bool) -> Result<()> {
    let session = client.session(&options.session)?;
    let filters = options.comparison.filters(&session)?;
    let list: ChangeList = client.get(&filters::url(&session, paths::CHANGES, &filters, &[]))?;
    if json {
        return show::json(&list);
    }
    let detail = if options.all || !io::stdout().is_terminal() { Detail::All } else { Detail::Brief };
    Ok(listing::write(&list.changes, detail, io::stdout(), &Style::new())?)
}

pub fn diff(client: &Client, options: DiffOptions, json: bool) -> Result<()> {
    let mut stdout = io::stdout();
    let format = if options.tar { "tar" } else { "patch" };
    let to_terminal = options.output.is_none() && stdout.is_terminal();
    ensure!(!(options.tar && to_terminal), "an archive is not for a terminal; give --output");
    ensure!(!json || options.output.is_some(), "a diff is not JSON; give --output, or use `execctl changes`");
    let session = client.session(&options.session)?;
    let mut body = download(&session, &options.comparison.filters(&session)?, format)?;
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

pub fn download(session: &Session, filters: &Filters, format: &str) -> Result<impl Read + use<>> {
    let url = filters::url(session, paths::DIFF, filters, &[("format", format)]);
    Ok(session.client.open(&url)?.into_body().into_reader())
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
    let session = client.session(&options.session)?;
    match apply(&session, &options.selection.filters(&session)?, &request) {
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

pub fn apply(
    session: &Session,
    filters: &Filters,
    request: &CommitRequest,
) -> Result<Verbatim<CommitReport>> {
    let url = filters::url(session, paths::COMMIT, filters, &[]);
    show::while_waiting("Committing", || session.client.post(&url, request))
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
