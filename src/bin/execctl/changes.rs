//! `changes`, `diff` and `commit`, and the parts of them that `try` shares.

use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use console::Style;
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::client::{Client, Refusal, Session, items, text};
use crate::copy::save;
use crate::show::{self, counted, plain};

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

#[derive(Clone, Copy, Default, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    /// Write nothing if someone else has changed one of them
    #[default]
    FailOnConflict,
    /// Replace them
    Overwrite,
    /// Leave them, and add only what is new
    SkipExisting,
}

#[derive(Deserialize, Serialize)]
pub struct Change {
    path: String,
    change: String,
    r#type: String,
    size: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub struct Changes {
    pub changes: Vec<Change>,
}

impl Changes {
    /// One line for each, up to `limit`, then the totals. `base` says which stream `output` is.
    pub fn write(&self, output: impl Write, base: &Style, limit: usize) -> io::Result<()> {
        let mut output = BufWriter::new(output);
        for Change { path, change, r#type, size } in self.changes.iter().take(limit) {
            let label = colour(change, base).apply_to(format!("{:<8}", plain(change)));
            let (slash, detail) = match (r#type.as_str(), size) {
                ("directory", _) => ("/", String::new()),
                ("file", Some(size)) if change != "deleted" => ("", format!("  {}", HumanBytes(*size))),
                ("file", _) => ("", String::new()),
                (other, _) => ("", format!("  {}", plain(other))),
            };
            writeln!(output, "  {label}  {}{slash}{}", plain(path), base.clone().dim().apply_to(detail))?;
        }
        if self.changes.len() > limit {
            writeln!(output, "  and {} more", self.changes.len() - limit)?;
        }
        let count = |kind: &str| self.changes.iter().filter(|change| change.change == kind).count() as u64;
        writeln!(output, "{}.", totals(count).unwrap_or("No changes".into()))?;
        output.flush()
    }
}

fn colour(change: &str, base: &Style) -> Style {
    match change {
        "added" => base.clone().green(),
        "deleted" => base.clone().red(),
        _ => base.clone().yellow(),
    }
}

fn totals(count: impl Fn(&str) -> u64) -> Option<String> {
    let kinds = ["added", "modified", "deleted", "skipped"].into_iter().filter(|kind| count(kind) > 0);
    kinds.map(|kind| format!("{} {kind}", count(kind))).reduce(|all, next| format!("{all}, {next}"))
}

pub fn list(session: &Session, json: bool) -> Result<()> {
    let changes: Changes = session.get("/changes")?;
    if json { show::json(&changes) } else { Ok(changes.write(io::stdout(), &Style::new(), usize::MAX)?) }
}

pub fn diff(client: &Client, options: DiffOptions, json: bool) -> Result<()> {
    let (mut stdout, format) = (io::stdout(), if options.tar { "tar" } else { "patch" });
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
    Ok(session.client.open(&session.url(&format!("/diff?format={format}")))?.into_body().into_reader())
}

/// Writes a patch for reading: in colour, with control characters escaped, and no hashes or binary data.
pub fn write_patch(patch: impl Read, output: impl Write, base: &Style) -> Result<()> {
    let (mut output, mut in_hunk, mut in_binary) = (BufWriter::new(output), false, false);
    for line in BufReader::new(patch).split(b'\n') {
        let line = String::from_utf8_lossy(&line.context("the diff is incomplete")?).into_owned();
        if line.starts_with("diff --git ") {
            (in_hunk, in_binary) = (false, false);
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
    let paths = Some(options.paths).filter(|paths| !paths.is_empty());
    let body = json!({ "strategy": options.strategy, "paths": paths, "reset_upper_after": options.reset });
    match apply(&client.session(&options.session)?, &body) {
        Ok(report) => show::outcome(json, &report, summary(&report)),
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

pub fn apply(session: &Session, body: &Value) -> Result<Value> {
    show::while_waiting("Committing", || session.post("/commit", body))
}

pub fn conflicts(error: &anyhow::Error) -> &[String] {
    error.downcast_ref::<Refusal>().map_or(&[], |refusal| &refusal.conflicts)
}

pub fn note_conflicts(paths: &[String]) {
    let label = Style::new().for_stderr().red().apply_to("conflict");
    paths.iter().for_each(|path| show::note(format_args!("  {label}  {}", plain(path))));
}

/// What a commit did, in words.
pub fn summary(report: &Value) -> String {
    let totals = totals(|kind| report[kind].as_u64().unwrap_or(0));
    let mut summary = totals.map_or("Nothing to commit.".into(), |totals| format!("Committed: {totals}."));
    for item in items(report.clone(), "dropped") {
        summary += &format!("\n  dropped   {}: {}", plain(text(&item, "path")), plain(text(&item, "what")));
    }
    summary
}
