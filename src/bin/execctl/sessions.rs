//! `ls`, `create` and `rm`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use console::style;
use execd_api::isolated::{self, CreateRequest, LimitsRequest, MountRequest, Persist, SessionStatus};
use execd_api::{ErrorCode, paths};
use execd_conf::Size;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::cli::parse_seconds;
use crate::client::{Client, Verbatim, error_code};
use crate::show::{self, ago, name_of, plain, short_id, span};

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

/// The variant that has this name in the API.
fn variant<T: DeserializeOwned>(name: Option<String>) -> Result<Option<T>> {
    Ok(serde_json::from_value(name.into())?)
}

pub fn create(client: &Client, options: CreateOptions, json: bool) -> Result<()> {
    let retained =
        |seconds| Persist::Retained { enabled: None, retain_seconds: Some(seconds), max_size_bytes: None };
    let (session, reply) = client.create(&CreateRequest {
        workspace: Some(MountRequest {
            path: absolute(&options.directory)?,
            mode: variant(options.mode)?,
            persist: options.retain.map(retained),
            map_owner: None,
        }),
        profile: options.profile,
        share_net: Some(!options.no_net),
        uid: options.uid,
        gid: options.gid,
        uid_mode: variant(options.uid_mode)?,
        hide: Some(options.hide.iter().map(|path| absolute(path).map(Into::into)).collect::<Result<_>>()?),
        limits: Some(LimitsRequest {
            memory_bytes: options.memory.map(|size| size.0),
            cpus: options.cpus,
            pids: options.pids,
        }),
        idle_timeout_seconds: options.idle_timeout,
        ..CreateRequest::default()
    })?;
    show::outcome(json, &reply, session.id)
}

pub fn list(client: &Client, with_retained: bool, only_ids: bool, json: bool) -> Result<()> {
    let briefs = client.sessions(with_retained)?;
    if only_ids && !json {
        return briefs.iter().try_for_each(|brief| show::line(brief.session_id));
    }
    let mut sessions: Vec<Verbatim<isolated::Session>> = Vec::new();
    for brief in &briefs {
        match client.get(&paths::fill(paths::SESSION, &[&brief.session_id.to_string()])) {
            // It has ended since it was listed.
            Err(error) if error_code(&error) == Some(ErrorCode::SessionNotFound) => {}
            described => sessions.push(described?),
        }
    }
    if json {
        return show::json(&json!({ "sessions": sessions }));
    }
    let headings = ["SESSION", "STATUS", "CREATED", "LAST RUN", "EXPIRES", "MODE", "WORKSPACE"];
    show::table(headings, sessions.iter().map(|session| row(&session.parsed)).collect())
}

fn row(session: &isolated::Session) -> [String; 7] {
    let brief = &session.brief;
    let status = style(name_of(brief.status));
    let status = match brief.status {
        SessionStatus::Active => status.green(),
        SessionStatus::Dead => status.red(),
        SessionStatus::Destroyed => status.dim(),
    };
    let remaining = brief.idle_remaining_seconds.or(brief.retain_remaining_seconds);
    let workspace = session.overlays.first();
    [
        short_id(&brief.session_id.to_string()),
        status.to_string(),
        ago(brief.created_at),
        ago(brief.last_run_at),
        remaining.map_or("never".into(), |seconds| format!("in {}", span(seconds))),
        workspace.map(|mount| name_of(mount.mode)).unwrap_or_default(),
        workspace.map(|mount| plain(&mount.path.to_string_lossy())).unwrap_or_default(),
    ]
}

/// Goes on past a failure, as `rm` does.
pub fn remove(client: &Client, names: &[String], purge: bool, json: bool) -> Result<()> {
    let mut removed = Vec::new();
    let mut failures = Vec::new();
    for name in names {
        let deleted = client.session(name).and_then(|session| {
            client.delete(&format!("{}?purge={purge}", session.url(paths::SESSION))).map(|()| session.id)
        });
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
