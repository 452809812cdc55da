//! `run`: code in a session's own shell, with its exact output and exit code.

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use execd_api::isolated::RunRequest;
use execd_api::{Encoding, Event, Failure, Output, StopReason, paths};
use rustix::fs::fstat;

use crate::cli::{Program, parse_seconds};
use crate::client::{Client, events};
use crate::show;

/// The exit code that timeout(1) uses.
const TIMED_OUT: u8 = 124;

#[derive(Args)]
pub struct Options {
    session: String,
    /// Run in this directory; a relative one starts at the workspace
    #[arg(long, value_name = "DIRECTORY")]
    cwd: Option<String>,
    /// Stop it after this long, as in 90s
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<u64>,
    /// Read standard input to its end, and give it that text
    #[arg(short = 'i', long)]
    stdin: bool,
    #[command(flatten)]
    program: Program,
}

/// Ctrl-C needs no handler: the daemon stops a run whose client has left.
pub fn run(client: &Client, options: Options, json: bool) -> Result<u8> {
    let Program { code, envs, words } = options.program;
    ensure!(code.is_some() || !words.is_empty(), "give a command after `--`, or shell code with -c");
    let session = client.session(&options.session)?;
    let stdin = options.stdin.then(|| io::read_to_string(io::stdin())).transpose();
    let request = RunRequest {
        code: code.map_or_else(|| shlex::try_join(words.iter().map(String::as_str)), Ok)?,
        envs: Some(envs.into_iter().collect()),
        cwd: options.cwd.map(Into::into),
        stdin: stdin.context("cannot read standard input as text; `execctl cp` takes any bytes")?,
        timeout_seconds: options.timeout,
        background: None,
        // Only a single stream keeps stdout and stderr in the order in which they were written.
        separate_stderr: Some(json || !outputs_are_joined()),
        encoding: Some(if json { Encoding::Text } else { Encoding::Base64 }),
    };
    let response = client.submit(&session.url(paths::START_RUN), &request)?;
    for event in events(response) {
        let (event, line) = event?;
        if json && !matches!(event, Event::Ping { .. }) {
            show::line(&line)?;
        }
        match event {
            Event::Stdout(output) if !json => pass_on(&output, io::stdout())?,
            Event::Stderr(output) if !json => pass_on(&output, io::stderr())?,
            Event::ExecutionComplete { .. } => return Ok(0),
            Event::Error { run, error, reason } => {
                return exit_code(run.and_then(|run| run.exit_code), reason, &error);
            }
            _ => {}
        }
    }
    bail!("the daemon hung up before the run ended")
}

fn outputs_are_joined() -> bool {
    let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    fstat(io::stdout()).map(identity) == fstat(io::stderr()).map(identity)
}

fn pass_on(event: &Output, mut output: impl Write) -> Result<()> {
    output.write_all(&BASE64_STANDARD.decode(&event.text)?)?;
    Ok(output.flush()?)
}

fn exit_code(code: Option<i32>, reason: Option<StopReason>, error: &Failure) -> Result<u8> {
    match (code.map(u8::try_from), reason) {
        (Some(Ok(code)), reason) => {
            if reason == Some(StopReason::Memory) {
                show::note("execctl: the session reached its memory limit");
            }
            Ok(code)
        }
        (_, Some(StopReason::Timeout)) => {
            show::note("execctl: the run timed out");
            Ok(TIMED_OUT)
        }
        _ => bail!("{}", error.evalue),
    }
}
