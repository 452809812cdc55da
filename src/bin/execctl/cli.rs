//! The command line. A subcommand with many options declares them beside its code.

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, ColorChoice, Parser, Subcommand};

use crate::client::Client;
use crate::{branches, changes, images, network, run, sessions, shell, snapshots, try_command};

const DEFAULT_PORT: &str = "44772";

/// Try commands without risk to your files, and drive execd's isolated sessions.
#[derive(Parser)]
#[command(name = "execctl", version, after_help = "Any unique start of an id stands for the whole id.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub daemon: Address,
    /// Print JSON, for scripts
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    /// When to use colour
    #[arg(long, global = true, help_heading = "Global options", value_name = "WHEN", default_value_t)]
    pub color: ColorChoice,
}

#[derive(Args)]
pub struct Address {
    /// The daemon [default: http://127.0.0.1:44772]
    #[arg(long, global = true, help_heading = "Global options", env = "EXECD_URL")]
    url: Option<String>,
    /// Its access token
    #[arg(long, global = true, help_heading = "Global options")]
    #[arg(env = "EXECD_ACCESS_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// PEM file of certificate authorities that are trusted for an https URL, besides the system's
    #[arg(long, global = true, help_heading = "Global options", env = "EXECD_CA_FILE", value_name = "FILE")]
    ca_file: Option<OsString>,
}

impl Address {
    pub fn client(&self) -> anyhow::Result<Client> {
        let ca_file = self.ca_file.as_ref().filter(|path| !path.is_empty()).map(Path::new);
        anyhow::ensure!(
            !self.token.as_deref().is_some_and(execd_conf::Verifier::is_meant),
            "a sha256: verifier is no token; give the token itself in EXECD_ACCESS_TOKEN or --token"
        );
        Client::new(&self.url(), self.token.clone(), ca_file)
    }

    pub fn given_url(&self) -> Option<String> {
        self.url.clone().filter(|url| !url.is_empty())
    }

    /// By default, where a daemon with this environment would listen.
    pub fn url(&self) -> String {
        self.given_url().unwrap_or_else(|| {
            let port = std::env::var("EXECD_PORT").ok().filter(|port| port.parse::<u16>().is_ok());
            format!("http://127.0.0.1:{}", port.as_deref().unwrap_or(DEFAULT_PORT))
        })
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command over this directory, see what it changed, then decide. Needs no daemon
    Try(try_command::Options),
    #[command(flatten)]
    Remote(Remote),
    /// Say what this host lacks, and how to fix it
    Doctor {
        /// Examine this host as this user, even if a daemon is running
        #[arg(long)]
        local: bool,
    },
    /// Print a completion script
    Completions { shell: clap_complete::Shell },
}

/// The subcommands that need a running daemon.
#[derive(Subcommand)]
pub enum Remote {
    /// List sessions
    Ls(sessions::ListOptions),
    /// Create a session, and print its id
    Create(sessions::CreateOptions),
    /// Run a command in a session's shell
    Run(run::Options),
    /// Open a terminal in a session
    Shell(shell::Options),
    /// List the files that a session has changed
    Changes(changes::ListOptions),
    /// Print a session's changes as a patch
    Diff(changes::DiffOptions),
    /// Write a session's changes to its workspace
    Commit(changes::CommitOptions),
    /// Save a session's files and shell state, and print the checkpoint's id
    Checkpoint(branches::CheckpointOptions),
    /// Take a session back to a checkpoint
    Rollback {
        session: String,
        /// [default: the latest]
        checkpoint: Option<String>,
    },
    /// Take a session back to its start
    Reset { session: String },
    /// Copy a session, and print the new ids
    Fork(branches::ForkOptions),
    /// Keep a session's files and shell state beyond its end, and print the snapshot's id
    Snapshot(snapshots::TakeOptions),
    /// List snapshots, or delete one
    Snapshots(snapshots::ListOptions),
    /// Copy a file or directory into or out of a session
    Cp {
        /// A local path, or SESSION:PATH
        source: String,
        /// The other kind. A directory that exists gets the copy inside it
        destination: String,
    },
    /// Pass a local port on to a port in a session
    Forward(network::ForwardOptions),
    /// Delete sessions, with their uncommitted changes
    Rm {
        #[arg(required = true, value_name = "SESSION")]
        sessions: Vec<String>,
        /// Also remove changes that would be retained
        #[arg(long)]
        purge: bool,
    },
    #[command(flatten)]
    Image(images::Command),
}

/// What to run: words, which stay as they are, or shell code.
#[derive(Args, Default)]
pub struct Program {
    /// Shell code to run, in place of COMMAND
    #[arg(short = 'c', value_name = "CODE", conflicts_with = "words", allow_hyphen_values = true)]
    pub code: Option<String>,
    /// Set a variable, or with no value pass yours on
    #[arg(short, long = "env", value_name = "NAME[=VALUE]", value_parser = parse_variable)]
    pub envs: Vec<(String, String)>,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    pub words: Vec<String>,
}

fn parse_variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => std::env::var(text).map(|value| (text.into(), value)).map_err(|error| error.to_string()),
    }
}

/// A duration such as `90s` or `1h`, or a number, as whole seconds.
pub fn parse_seconds(text: &str) -> Result<u64, humantime::DurationError> {
    // Rounded up, because zero means no limit.
    let round = |span: std::time::Duration| span.as_secs().saturating_add((span.subsec_nanos() > 0).into());
    text.parse().or_else(|_| humantime::parse_duration(text).map(round))
}
