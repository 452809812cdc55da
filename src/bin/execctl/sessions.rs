//! `ls`, `create` and `rm`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use console::style;
use execd_conf::Size;
use serde_json::{Value, json};

use crate::cli::parse_seconds;
use crate::client::{Client, Refusal, Session, text};
use crate::show::{self, ago, plain, short_id, span};

#[derive(Args)]
pub struct CreateOptions {
    /// The workspace, as the daemon sees it
    #[arg(default_value = ".", value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,
    /// Whether writes go to a layer, to the directory itself, or nowhere
    #[arg(long, value_parser = ["overlay", "rw", "ro"])]
    mode: Option<String>,
    /// Whether /tmp is private or the host's
    #[arg(long, value_parser = ["strict", "balanced"])]
    profile: Option<String>,
    /// Leave it only a private loopback
    #[arg(long)]
    no_net: bool,
    /// Run as this user
    #[arg(long)]
    uid: Option<u32>,
    /// Run as this group
    #[arg(long)]
    gid: Option<u32>,
    /// Whether those ids are real, or stand for the daemon's
    #[arg(long, value_parser = ["setpriv", "userns"])]
    uid_mode: Option<String>,
    /// Hide a path from it
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Limit its memory, as in 2GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Limit its processors, as in 1.5
    #[arg(long)]
    cpus: Option<f64>,
    /// Limit its processes and threads
    #[arg(long)]
    pids: Option<u32>,
    /// End it after this long without work, as in 30m
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    idle_timeout: Option<u64>,
    /// Keep its changes this long after it ends
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    retain: Option<u64>,
}

/// The daemon may be on another host, so only a relative path is looked up here.
fn absolute(path: &PathBuf) -> Result<String> {
    let full = if path.is_absolute() { Ok(path.clone()) } else { path.canonicalize() };
    let full = full.with_context(|| format!("cannot find {path:?}"))?;
    full.to_str().map(Into::into).with_context(|| format!("{full:?} is not UTF-8"))
}

pub fn create(client: &Client, options: CreateOptions, json: bool) -> Result<()> {
    let (session, reply) = client.create(&json!({
        "workspace": {
            "path": absolute(&options.directory)?,
            "mode": options.mode,
            "persist": options.retain.map(|seconds| json!({ "retain_seconds": seconds })),
        },
        "profile": options.profile,
        "share_net": !options.no_net,
        "uid": options.uid,
        "gid": options.gid,
        "uid_mode": options.uid_mode,
        "hide": options.hide.iter().map(absolute).collect::<Result<Vec<_>>>()?,
        "limits": { "memory_bytes": options.memory.map(|size| size.0), "cpus": options.cpus, "pids": options.pids },
        "idle_timeout_seconds": options.idle_timeout,
    }))?;
    show::outcome(json, &reply, plain(&session.id))
}

pub fn list(client: &Client, with_retained: bool, only_ids: bool, json: bool) -> Result<()> {
    let briefs = client.sessions(with_retained)?;
    if only_ids && !json {
        return briefs.iter().try_for_each(|brief| show::line(plain(text(brief, "session_id"))));
    }
    let mut sessions = Vec::new();
    for brief in &briefs {
        match (Session { client, id: text(brief, "session_id").into() }).get::<Value>("") {
            // It has ended since it was listed.
            Err(error) if error.downcast_ref().is_some_and(|no: &Refusal| no.code == "SESSION_NOT_FOUND") => {
            }
            described => sessions.push(described?),
        }
    }
    if json {
        return show::json(&json!({ "sessions": sessions }));
    }
    let headings = ["SESSION", "STATUS", "CREATED", "LAST RUN", "EXPIRES", "MODE", "WORKSPACE"];
    show::table(headings, sessions.iter().map(row).collect())
}

fn row(session: &Value) -> [String; 7] {
    let (status, workspace) = (style(plain(text(session, "status"))), &session["overlays"][0]);
    let status = match text(session, "status") {
        "active" => status.green(),
        "dead" => status.red(),
        _ => status.dim(),
    };
    let remaining =
        session["idle_remaining_seconds"].as_u64().or(session["retain_remaining_seconds"].as_u64());
    [
        short_id(text(session, "session_id")),
        status.to_string(),
        ago(text(session, "created_at")),
        ago(text(session, "last_run_at")),
        remaining.map_or("never".into(), |seconds| format!("in {}", span(seconds))),
        plain(text(workspace, "mode")),
        plain(text(workspace, "path")),
    ]
}

/// Goes on past a failure, as `rm` does.
pub fn remove(client: &Client, names: &[String], purge: bool, json: bool) -> Result<()> {
    let (mut removed, mut failures) = (Vec::new(), Vec::new());
    for name in names {
        let deleted = client
            .session(name)
            .and_then(|session| client.delete(&session.url(&format!("?purge={purge}"))).map(|()| session.id));
        match deleted {
            Ok(id) => removed.push(id),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    if json {
        show::json(&json!({ "removed": removed }))?;
    }
    failures.dedup();
    if failures.is_empty() { Ok(()) } else { bail!(failures.join("; ")) }
}
