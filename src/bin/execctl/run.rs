//! `run`: code in a session's own shell, with its exact output and exit code.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use rustix::fs::fstat;
use serde_json::{Value, json};

use crate::cli::{Program, parse_seconds};
use crate::client::{Client, text};
use crate::show;

/// As `timeout` has it.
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
    let body = json!({
        "code": code.map_or_else(|| shlex::try_join(words.iter().map(String::as_str)), Ok)?,
        "envs": BTreeMap::from_iter(envs),
        "cwd": options.cwd,
        "stdin": stdin.context("cannot read standard input as text; `execctl cp` takes any bytes")?,
        "timeout_seconds": options.timeout,
        // Only one stream keeps the order of the two.
        "separate_stderr": json || !outputs_are_joined(),
        "encoding": if json { "utf-8" } else { "base64" },
    });
    let events = BufReader::new(client.submit(&session.url("/run"), &body)?.into_body().into_reader());
    for line in events.lines() {
        let line = line.context("the connection to the daemon broke")?;
        if line.is_empty() {
            continue;
        }
        let event: Value = serde_json::from_str(&line).context("cannot read an event")?;
        let kind = text(&event, "type");
        if json && kind != "ping" {
            show::line(&line)?;
        }
        match kind {
            "stdout" if !json => pass_on(&event, io::stdout())?,
            "stderr" if !json => pass_on(&event, io::stderr())?,
            "execution_complete" => return Ok(0),
            "error" => return exit_code(&event),
            _ => {}
        }
    }
    bail!("the daemon hung up before the run ended")
}

fn outputs_are_joined() -> bool {
    let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    fstat(io::stdout()).map(identity) == fstat(io::stderr()).map(identity)
}

fn pass_on(event: &Value, mut output: impl Write) -> Result<()> {
    output.write_all(&BASE64_STANDARD.decode(text(event, "text"))?)?;
    Ok(output.flush()?)
}

fn exit_code(event: &Value) -> Result<u8> {
    match (event["exit_code"].as_u64().map(u8::try_from), text(event, "reason")) {
        (Some(Ok(code)), reason) => {
            if reason == "memory" {
                show::note("execctl: the session reached its memory limit");
            }
            Ok(code)
        }
        (_, "timeout") => {
            show::note("execctl: the run timed out");
            Ok(TIMED_OUT)
        }
        _ => bail!("{}", text(&event["error"], "evalue")),
    }
}
