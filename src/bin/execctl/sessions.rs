//! `ls`, `create` and `rm`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use console::style;
use execd_api::images::ImageRequest;
use execd_api::isolated::{
    self, CreateRequest, LabelSelector, Labels, LimitsRequest, MountRequest, Persist, SessionStatus,
};
use execd_api::{ErrorCode, paths};
use execd_conf::Size;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::cli::parse_seconds;
use crate::client::{Client, Verbatim, encoded, error_code};
use crate::images::supply;
use crate::network::NetworkOptions;
use crate::show::{self, ago, name_of, plain, short_id, span};
use crate::snapshots;

#[derive(Args)]
pub struct CreateOptions {
    /// The workspace, as the daemon sees it [default: the current directory, or with --image or --snapshot none]
    #[arg(value_hint = clap::ValueHint::DirPath)]
    directory: Option<PathBuf>,
    /// Give it this image as its root, which is pulled if it is missing
    #[arg(long)]
    image: Option<String>,
    /// Start it from this snapshot
    #[arg(long, conflicts_with = "image")]
    snapshot: Option<String>,
    /// Whether writes go to a layer, to the directory itself, or nowhere
    #[arg(long, value_parser = ["overlay", "rw", "ro"])]
    mode: Option<String>,
    /// Make the directory if it is missing
    #[arg(long)]
    mkdir: bool,
    /// Let it edit the directory owner's files as its own
    #[arg(long)]
    map_owner: bool,
    #[command(flatten)]
    common: SessionOptions,
    /// Whether --uid and --gid are real, or stand for the daemon's
    #[arg(long, value_parser = ["setpriv", "userns"])]
    uid_mode: Option<String>,
    /// Hide a path from it
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Keep its changes this long after it ends
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    retain: Option<u64>,
}

/// The options of both `create` and `fork`.
#[derive(Args)]
pub struct SessionOptions {
    /// Give it a label, by which `ls` can find it
    #[arg(short, long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
    /// strict has a private /tmp, balanced the host's, and container lets root do a container's work
    #[arg(long, value_parser = ["strict", "balanced", "container"])]
    pub profile: Option<String>,
    #[command(flatten)]
    pub network: NetworkOptions,
    /// Run as this user
    #[arg(long)]
    pub uid: Option<u32>,
    /// Run as this group
    #[arg(long)]
    pub gid: Option<u32>,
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
    pub idle_timeout: Option<u64>,
}

impl SessionOptions {
    pub fn labels(&self) -> Option<Labels> {
        let pairs = self.labels.iter().map(|label| label.split_once('=').unwrap_or((label, "")));
        (!self.labels.is_empty()).then(|| pairs.map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub fn limits(&self) -> Option<LimitsRequest> {
        let Self { memory, cpus, pids, .. } = *self;
        let limits = LimitsRequest { memory_bytes: memory.map(|size| size.0), cpus, pids };
        (memory.is_some() || cpus.is_some() || pids.is_some()).then_some(limits)
    }
}

#[derive(Args)]
pub struct ListOptions {
    /// Include ended sessions whose changes are retained
    #[arg(short, long)]
    all: bool,
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
    /// Only those with this label. If repeated, all must match
    #[arg(short, long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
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

/// The API makes a workspace that is missing, but on a command line that is more likely a typo.
fn check_exists(client: &Client, path: &str) -> Result<()> {
    match client.open(&format!("{}?path={}", paths::FILES_INFO, encoded(path))) {
        Err(error) if error_code(&error) == Some(ErrorCode::FileNotFound) => {
            bail!("the daemon's host has no directory {path:?}; --mkdir makes it")
        }
        // The create reports any other failure.
        _ => Ok(()),
    }
}

pub fn create(client: &Client, options: CreateOptions, json: bool) -> Result<()> {
    let retained =
        |seconds| Persist::Retained { enabled: None, retain_seconds: Some(seconds), max_size_bytes: None };
    let has_files = options.image.is_some() || options.snapshot.is_some();
    let snapshot_id = options.snapshot.map(|name| snapshots::completed(client, name));
    let path = match options.directory.or_else(|| (!has_files).then(|| ".".into())) {
        Some(directory) if options.mkdir => Some(absolute(&std::path::absolute(directory)?)?),
        Some(directory) => {
            let path = absolute(&directory)?;
            check_exists(client, &path)?;
            Some(path)
        }
        None if options.mode.is_some() || options.mkdir || options.map_owner => {
            bail!("with --image or --snapshot, the options --mode, --mkdir and --map-owner need a directory")
        }
        None => match snapshot_id.as_ref().filter(|_| options.retain.is_some()) {
            Some(snapshot) => Some(snapshots::first_path(client, snapshot)?),
            None => options.image.is_some().then(|| "/".into()),
        },
    };
    let mode = variant(options.mode)?;
    options.image.iter().try_for_each(|uri| supply::pull_if_missing(client, uri))?;
    let common = options.common;
    let (session, reply) = client.create(&CreateRequest {
        image: options.image.map(ImageRequest::Reference),
        snapshot_id,
        workspace: path.map(|path| MountRequest {
            path,
            mode,
            persist: options.retain.map(retained),
            map_owner: options.map_owner.then_some(true),
        }),
        labels: common.labels(),
        limits: common.limits(),
        profile: common.profile,
        share_net: common.network.share_net(),
        network: common.network.policy(client)?,
        uid: common.uid,
        gid: common.gid,
        uid_mode: variant(options.uid_mode)?,
        hide: Some(options.hide.iter().map(|path| absolute(path).map(Into::into)).collect::<Result<_>>()?),
        idle_timeout_seconds: common.idle_timeout,
        ..CreateRequest::default()
    })?;
    show::outcome(json, &reply, session.id)
}

pub fn list(client: &Client, options: ListOptions, json: bool) -> Result<()> {
    let selectors =
        options.labels.iter().map(|label| LabelSelector::parse(label).map_err(|cause| anyhow!(cause)));
    let selectors = selectors.collect::<Result<Vec<_>>>()?;
    let mut briefs = client.sessions(options.all)?;
    // Not by the query: a daemon without labels would ignore it, and `rm $(ls -q -l …)` would remove all.
    briefs.retain(|brief| selectors.iter().all(|selector| selector.matches(&brief.labels)));
    if options.quiet && !json {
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
    let has_labels = briefs.iter().any(|brief| !brief.labels.is_empty());
    let labels = if has_labels { "LABELS" } else { "" };
    let headings = ["SESSION", "STATUS", "CREATED", "LAST RUN", "EXPIRES", "MODE", "WORKSPACE", labels];
    show::table(headings, sessions.iter().map(|session| row(&session.parsed)).collect())
}

fn row(session: &isolated::Session) -> [String; 8] {
    let brief = &session.brief;
    let status = style(name_of(brief.status));
    let status = match brief.status {
        SessionStatus::Active => status.green(),
        SessionStatus::Dead => status.red(),
        SessionStatus::Destroyed => status.dim(),
    };
    let remaining = brief.idle_remaining_seconds.or(brief.retain_remaining_seconds);
    let workspace = session.overlays.first();
    let path = workspace.map(|mount| mount.path.to_string_lossy()).unwrap_or_default();
    let place = match &session.image {
        Some(image) if path == "/" => image.clone(),
        Some(image) => format!("{path} in {image}"),
        None => path.into(),
    };
    [
        short_id(&brief.session_id.to_string()),
        status.to_string(),
        ago(brief.created_at),
        ago(brief.last_run_at),
        remaining.map_or("never".into(), |seconds| format!("in {}", span(seconds))),
        workspace.map(|mount| name_of(mount.mode)).unwrap_or_default(),
        plain(&place),
        plain(&Vec::from_iter(brief.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")),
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
