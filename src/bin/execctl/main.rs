//! execctl: execd's command-line client.

mod branches;
mod changes;
mod cli;
mod client;
mod copy;
mod doctor;
mod filters;
mod images;
mod listing;
mod network;
mod private_daemon;
mod relay;
mod remedies;
mod run;
mod sessions;
mod shell;
mod show;
mod snapshots;
mod stream;
mod try_command;
mod try_session;
mod watchdog;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use console::style;

use crate::cli::{Cli, Command, Remote};
use crate::client::Client;

/// execctl's own failure, where the other codes are the command's. `env` and `timeout` use it too.
const OWN_FAILURE: u8 = 125;
/// What a shell reports for a program that SIGPIPE ended.
const READER_LEFT: u8 = 141;

fn main() -> ExitCode {
    if let Some(code) = watchdog::run_if_asked() {
        return code;
    }
    let cli = Cli::parse();
    show::choose_colours(cli.color);
    let passes_code_on =
        matches!(cli.command, Command::Try(_) | Command::Remote(Remote::Run(_) | Remote::Shell(_)));
    ExitCode::from(dispatch(cli).unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return READER_LEFT;
        }
        show::note(format_args!("{} {}", style("execctl:").red().bold().for_stderr(), show::cause(&error)));
        if passes_code_on { OWN_FAILURE } else { 1 }
    }))
}

fn dispatch(Cli { command, daemon, json, .. }: Cli) -> Result<u8> {
    match command {
        Command::Try(options) => try_command::run(options, || daemon.client(), json),
        Command::Doctor { local } => doctor::run(&daemon, local, json),
        Command::Completions { shell } => {
            // The generator panics if a write fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "execctl", &mut script);
            Ok(io::stdout().write_all(&script).map(|()| 0)?)
        }
        Command::Remote(command) => call(&daemon.client()?, command, json),
    }
}

fn call(client: &Client, command: Remote, json: bool) -> Result<u8> {
    match command {
        Remote::Run(options) => return run::run(client, options, json),
        Remote::Shell(options) => return shell::run(client, options),
        Remote::Ls(options) => sessions::list(client, options, json),
        Remote::Create(options) => sessions::create(client, options, json),
        Remote::Rm { sessions, purge } => sessions::remove(client, &sessions, purge, json),
        Remote::Image(command) => images::run(client, command, json),
        Remote::Changes(options) => changes::list(client, options, json),
        Remote::Diff(options) => changes::diff(client, options, json),
        Remote::Commit(options) => changes::commit(client, options, json),
        Remote::Checkpoint(options) => branches::checkpoint(client, options, json),
        Remote::Rollback { session, checkpoint } => {
            branches::rollback(&client.session(&session)?, checkpoint.as_deref(), json)
        }
        Remote::Reset { session } => branches::reset(&client.session(&session)?, json),
        Remote::Fork(options) => branches::fork(client, options, json),
        Remote::Snapshot(options) => snapshots::take(client, options, json),
        Remote::Snapshots(options) => snapshots::list(client, options, json),
        Remote::Forward(options) => network::forward(client, options, json),
        Remote::Cp { source, destination } => copy::run(client, &source, &destination, json),
    }
    .map(|()| 0)
}
