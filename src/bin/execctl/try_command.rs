//! `try`: runs a command over the current directory, shows what it changed, and commits on request.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use console::Style;
use execd_api::images::ImageRequest;
use execd_api::isolated::{BindSpec, Change, CommitReport, CommitRequest, CreateRequest, Filters};
use execd_api::paths;
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::termios::{QueueSelector, tcflush};
use serde_json::{Value, json};

use crate::changes::{self, Strategy};
use crate::cli::Program;
use crate::client::{Client, Session, Verbatim};
use crate::filters::Patterns;
use crate::images::supply;
use crate::listing::{self, Detail};
use crate::network::{NetworkOptions, note_denials};
use crate::private_daemon::{PrivateDaemon, kept_directory, new_directory};
use crate::relay::StdioMode;
use crate::show::{self, note, plain, quoted};
use crate::{shell, try_session};

/// How many lines are listed before the question. More would push the command's output off the screen.
const LISTED_AT_FIRST: usize = 30;

#[derive(Args)]
#[command(after_help = "With no command, it opens a shell.")]
pub struct Options {
    /// Commit without asking
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "success")]
    commit: Option<When>,
    /// Write nothing, without asking
    #[arg(long, conflicts_with = "commit")]
    discard: bool,
    /// Let the commit replace files that someone else changed meanwhile
    #[arg(long)]
    overwrite: bool,
    /// Show the changes as a patch too
    #[arg(long)]
    diff: bool,
    /// List what a new or deleted directory holds
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    patterns: Patterns,
    /// Run it in this image, as root. The running daemon's copy is used, and otherwise it is pulled
    #[arg(long)]
    image: Option<String>,
    #[command(flatten)]
    network: NetworkOptions,
    /// Run nothing, and decide about changes that were kept
    #[arg(long, value_name = "DIRECTORY", conflicts_with_all = ["code", "words", "envs", "image", "NetworkOptions"])]
    resume: Option<PathBuf>,
    #[command(flatten)]
    program: Program,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum When {
    /// If the command succeeds, as plain --commit does
    Success,
    /// Even if it fails
    Always,
}

enum Choice {
    Commit(Strategy),
    Discard,
    Keep,
}

enum Decision {
    /// With the daemon's report.
    Committed(Verbatim<CommitReport>),
    Discarded,
    Kept,
}

/// How the command ended.
#[derive(Default)]
struct Ending {
    code: u8,
    /// The paths that it wrote to outside the workspace.
    discarded: Vec<String>,
}

/// The changes that are up for a decision.
struct Review<'a> {
    session: &'a Session<'a>,
    filters: Filters,
    changes: Vec<Change>,
}

/// `running` gives the daemon that the other commands use.
pub fn run(mut options: Options, running: impl FnOnce() -> Result<Client>, json: bool) -> Result<u8> {
    let daemon;
    let (session, ending) = if let Some(path) = &options.resume {
        daemon = PrivateDaemon::start(kept_directory(path)?, false)?;
        let kept =
            daemon.client.sessions(true)?.pop().with_context(|| format!("{path:?} holds no session"))?;
        (Session { client: &daemon.client, id: kept.session_id.to_string() }, Ending::default())
    } else {
        let workspace = std::env::current_dir().context("cannot find the current directory")?;
        let has_command = options.program.code.is_some() || !options.program.words.is_empty();
        ensure!(has_command || io::stdin().is_terminal(), "give a command after `--`, or shell code with -c");
        ensure!(options.image.is_none() || workspace.parent().is_some(), "--image cannot be used in /");
        daemon = PrivateDaemon::start(new_directory(Some(&workspace))?, false)?;
        if let Some(uri) = &options.image {
            supply::copy_or_pull(&running()?, &daemon.client, uri)?;
        }
        execute(&daemon, &workspace, &mut options, json)?
    };
    let mut report =
        json!({ "exit_code": ending.code, "committed": null, "kept": null, "discarded": ending.discarded });
    let decision = decide(&daemon, &session, &options, &ending, json.then_some(&mut report));
    if let Ok(Decision::Committed(counts)) = &decision {
        report["committed"] = json!(counts);
    }
    if matches!(decision, Ok(Decision::Kept) | Err(_)) {
        daemon.keep()?;
        report["kept"] = daemon.directory.to_string_lossy().into();
        note_how_to_resume(&daemon.directory, &options.patterns);
    } else {
        daemon.discard()?;
        // A daemon that stops with a layer still stored syncs the whole disk.
        let _ = daemon.client.delete(&format!("{}?purge=true", session.url(paths::SESSION)));
    }
    if json {
        show::json(&report)?;
    }
    decision.map(|_| ending.code)
}

/// The session that it returns has ended.
fn execute<'a>(
    daemon: &'a PrivateDaemon,
    workspace: &Path,
    options: &mut Options,
    json: bool,
) -> Result<(Session<'a>, Ending)> {
    let mut request = CreateRequest {
        image: options.image.clone().map(ImageRequest::Reference),
        // The session's root is our own user, whose files the image's `USER` could not write to.
        uid: options.image.as_ref().map(|_| 0),
        share_net: options.network.share_net(),
        network: options.network.policy(&daemon.client)?,
        ..CreateRequest::default()
    };
    let mode = if !json && can_ask() && io::stdout().is_terminal() {
        StdioMode::Terminal
    } else {
        let input = daemon.directory.join("stdin");
        mkfifoat(CWD, &input, Mode::RUSR | Mode::WUSR).with_context(|| format!("cannot make {input:?}"))?;
        request.binds = Some(vec![BindSpec { source: input.clone(), dest: None, readonly: Some(true) }]);
        StdioMode::Pipes { input, all_to_stderr: json }
    };
    let (session, discards) = try_session::create(&daemon.client, workspace, request)?;
    // A filter that is refused must not cost the command's work.
    if options.patterns.filters() != Filters::default() {
        try_session::changes(&session, &options.patterns.filters())?;
    }
    let code = shell::start(&session, std::mem::take(&mut options.program), "try", mode)?;
    note_denials(&session);
    let discarded = discards.find(&session);
    // This ends the command's stray jobs, so what is shown is exactly what would be committed.
    daemon.client.delete(&session.url(paths::SESSION))?;
    Ok((session, Ending { code, discarded }))
}

fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Commits, discards or keeps the changes. With a `report` to fill in, it shows and asks nothing.
fn decide(
    daemon: &PrivateDaemon,
    session: &Session,
    options: &Options,
    ending: &Ending,
    mut report: Option<&mut Value>,
) -> Result<Decision> {
    let code = ending.code;
    let filters = options.patterns.filters();
    let changes = show::while_waiting("Comparing", || try_session::changes(session, &filters))?;
    let review = Review { session, filters, changes };
    let is_quiet = report.is_some();
    let say = |line: &str| {
        if !is_quiet {
            note(line);
        }
    };
    let asks = !is_quiet && can_ask() && options.commit.is_none() && !options.discard;
    if code != 0 {
        say(&Style::new()
            .for_stderr()
            .red()
            .apply_to(format!("The command exited with {code}."))
            .to_string());
    }
    match &mut report {
        Some(report) => report["changes"] = json!(review.changes),
        // No one may be reading, and that must not change the outcome.
        None => {
            if options.diff {
                review.show_patch();
            }
            let brief = if asks { Detail::Lines(LISTED_AT_FIRST) } else { Detail::Brief };
            let _ = review.list(if options.all { Detail::All } else { brief });
        }
    }
    try_session::describe_discards(&ending.discarded).iter().for_each(|line| say(line));
    if review.changes.is_empty() {
        if review.filters == Filters::default() {
            return Ok(Decision::Discarded);
        }
        // The work that was kept may be just what the filters leave out.
        if options.resume.is_some() && !options.discard {
            return Ok(Decision::Kept);
        }
        say("What the filters leave out was discarded.");
        return Ok(Decision::Discarded);
    }
    let strategy = if options.overwrite { Strategy::Overwrite } else { Strategy::FailOnConflict };
    let mut choice = match options.commit {
        _ if asks => ask(&review, "Commit these changes?", strategy)?,
        Some(When::Success) if code != 0 => {
            say("Nothing was written, because the command failed. --commit=always overrides that.");
            return Ok(Decision::Discarded);
        }
        Some(_) => Choice::Commit(strategy),
        None if options.discard => Choice::Discard,
        None if options.resume.is_some() => Choice::Keep,
        None => {
            say("Nothing was written. --commit writes the changes.");
            return Ok(Decision::Discarded);
        }
    };
    while let Choice::Commit(strategy) = choice {
        // From here on the user wants these changes, so they must survive even our being killed.
        daemon.keep()?;
        let request = CommitRequest { strategy: Some(strategy.into()), ..CommitRequest::default() };
        let error = match changes::apply(session, &review.filters, &request) {
            Ok(counts) => {
                say(&changes::summary(&counts.parsed));
                return Ok(Decision::Committed(counts));
            }
            Err(error) if changes::conflicts(&error).is_empty() => {
                return Err(error.context("the commit failed"));
            }
            Err(error) => error,
        };
        match &mut report {
            Some(report) => report["conflicts"] = json!(changes::conflicts(&error)),
            None => changes::note_conflicts(changes::conflicts(&error)),
        }
        ensure!(asks, "nothing was written, because files were changed meanwhile; --overwrite replaces them");
        note("These were changed outside while the command ran, so nothing was written.");
        choice = ask(&review, "Overwrite them?", Strategy::Overwrite).map(|choice| match choice {
            // Declining to overwrite does not mean that the changes should be lost.
            Choice::Discard => Choice::Keep,
            choice => choice,
        })?;
    }
    if matches!(choice, Choice::Keep) {
        return Ok(Decision::Kept);
    }
    say("Nothing was written.");
    Ok(Decision::Discarded)
}

impl Review<'_> {
    fn list(&self, detail: Detail) -> io::Result<()> {
        listing::write(&self.changes, detail, io::stderr(), &Style::new().for_stderr())
    }

    fn show_patch(&self) {
        let shown = changes::download(self.session, &self.filters, "patch")
            .and_then(|patch| changes::write_patch(patch, io::stderr(), &Style::new().for_stderr()));
        if let Err(error) = shown {
            note(format_args!("There is no patch to show: {}", show::cause(&error)));
        }
    }
}

fn ask(review: &Review, question: &str, strategy: Strategy) -> Result<Choice> {
    // Keys that were meant for the command must not answer.
    tcflush(io::stdin(), QueueSelector::IFlush)?;
    loop {
        let question = Style::new().for_stderr().bold().apply_to(question);
        write!(io::stderr(), "{question} [y]es, [n]o, [d]iff, [l]ist all, [k]eep for later: ")?;
        let mut answer = String::new();
        if io::stdin().read_line(&mut answer)? == 0 {
            note("");
            return Ok(Choice::Discard);
        }
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => return Ok(Choice::Commit(strategy)),
            "n" | "no" => return Ok(Choice::Discard),
            "k" | "keep" => return Ok(Choice::Keep),
            "d" | "diff" => review.show_patch(),
            "l" | "list" => review.list(Detail::All)?,
            _ => {}
        }
    }
}

fn note_how_to_resume(directory: &Path, patterns: &Patterns) {
    let path = plain(&quoted(&directory.to_string_lossy()));
    let filters = plain(&patterns.as_arguments());
    note(format_args!(
        "The changes are kept. To commit or discard them: execctl try --resume {path}{filters}"
    ));
}
