//! `pull` and `push`, with a bar for each layer on its way.

use std::collections::HashMap;
use std::io;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use execd_api::images::{LayerProgress, LayerState, PullRequest, PushRequest, RegistryAuth, TransferEvent};
use execd_api::paths;
use indicatif::{MultiProgress, ProgressBar};

use super::short_digest;
use crate::client::{Client, Response, events};
use crate::show::{self, plain};
use crate::snapshots;

#[derive(Args)]
pub struct PullOptions {
    /// As in python:3.12 or registry.example.org/task:1
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<String>,
    #[command(flatten)]
    login: Login,
}

#[derive(Args)]
pub struct PushOptions {
    /// An image, or a snapshot's id or name
    source: String,
    /// Its name in the registry [default: an image's own]
    #[arg(value_name = "IMAGE")]
    target: Option<String>,
    #[command(flatten)]
    login: Login,
}

/// There is no option for the password itself, since every user of the host can read a command line.
#[derive(Args)]
struct Login {
    /// Log in to the registry as this user [default: the daemon's own credentials]
    #[arg(short, long, value_name = "NAME", requires = "password_stdin")]
    username: Option<String>,
    /// Read that user's password from standard input
    #[arg(long, requires = "username")]
    password_stdin: bool,
}

impl Login {
    fn read(self) -> Result<Option<RegistryAuth>> {
        let Some(username) = self.username else { return Ok(None) };
        let text = io::read_to_string(io::stdin()).context("cannot read the password")?;
        let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        ensure!(!password.is_empty(), "standard input holds no password");
        Ok(Some(RegistryAuth { username, password: password.into() }))
    }
}

/// Goes on past a failure, so that one bad name does not hold up a long list.
pub fn pull(client: &Client, options: PullOptions, json: bool) -> Result<()> {
    let auth = options.login.read()?;
    let mut failures = Vec::new();
    for uri in options.images {
        let response = client.submit(paths::PULL_IMAGE, &PullRequest { uri, auth: auth.clone() });
        match response.and_then(|response| follow(response, json)) {
            Ok(summary) if !json => show::line(summary)?,
            Ok(_) => {}
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    failures.dedup();
    if failures.is_empty() { Ok(()) } else { bail!(failures.join("; ")) }
}

/// Ctrl-C needs no handler: the daemon stops a push whose client has left.
pub fn push(client: &Client, PushOptions { source, target, login }: PushOptions, json: bool) -> Result<()> {
    let source = snapshots::completed(client, source);
    // As a reference, a snapshot's name would mean a repository on Docker Hub.
    ensure!(
        target.is_some() || !snapshots::exists(client, &source),
        "a snapshot needs a name in the registry: execctl push SNAPSHOT REGISTRY/NAME:TAG"
    );
    let uri = target.unwrap_or_else(|| source.clone());
    let summary =
        follow(client.submit(paths::PUSH_IMAGE, &PushRequest { source, uri, auth: login.read()? })?, json)?;
    if json { Ok(()) } else { show::line(summary) }
}

/// Shows a transfer's progress, or prints its events. Returns the image's name with its digest.
pub(super) fn follow(response: Response, json: bool) -> Result<String> {
    let mut bars = Bars::default();
    for event in events(response) {
        let (event, line) = event?;
        if json && !matches!(event, TransferEvent::Ping { .. }) {
            show::line(line)?;
        }
        match event {
            TransferEvent::Progress(layer) if !json => bars.update(layer),
            TransferEvent::ExecutionComplete { uri, .. } if uri.contains('@') => return Ok(plain(&uri)),
            TransferEvent::ExecutionComplete { uri, digest, .. } => {
                return Ok(plain(&format!("{uri}@{digest}")));
            }
            TransferEvent::Error { error } => bail!("{}", error.evalue),
            _ => {}
        }
    }
    bail!("the daemon hung up before the transfer ended")
}

/// Layers that wait or are done have no bar, since an image may have more of them than a terminal has lines.
#[derive(Default)]
struct Bars {
    /// By digest. They are dropped first, and so cleared while `screen` still draws.
    active: HashMap<String, ProgressBar>,
    screen: MultiProgress,
}

impl Bars {
    fn update(&mut self, LayerProgress { layer, state, done_bytes, total_bytes }: LayerProgress) {
        if state == LayerState::Transferring {
            let add =
                |layer: &String| self.screen.add(show::progress(&short_digest(layer), Some(total_bytes)));
            self.active.entry(layer).or_insert_with_key(add).set_position(done_bytes);
        } else {
            self.active.remove(&layer);
        }
    }
}
