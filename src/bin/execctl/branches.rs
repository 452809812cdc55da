//! `checkpoint`, `rollback`, `reset` and `fork`.

use anyhow::{Context, Result};
use clap::Args;
use execd_api::isolated::{Checkpoint, CheckpointList, ForkRequest, Forks, RollbackRequest};
use execd_api::paths;
use serde_json::json;

use crate::client::{Client, Session, Verbatim, complete};
use crate::sessions::SessionOptions;
use crate::show::{self, ago, short_id};

#[derive(Args)]
pub struct CheckpointOptions {
    session: String,
    /// List its checkpoints instead
    #[arg(short, long)]
    list: bool,
    /// Delete this checkpoint instead
    #[arg(short, long, value_name = "CHECKPOINT", conflicts_with = "list")]
    delete: Option<String>,
}

#[derive(Args)]
#[command(after_help = "A copy inherits all that these options do not change.")]
pub struct ForkOptions {
    session: String,
    /// [default: the present state]
    checkpoint: Option<String>,
    /// How many copies
    #[arg(short = 'n', long, default_value_t = 1)]
    count: u32,
    /// Give it the host's network
    #[arg(long, conflicts_with = "NetworkOptions")]
    share_net: bool,
    #[command(flatten)]
    overrides: SessionOptions,
}

/// Oldest first.
fn checkpoints(session: &Session) -> Result<Vec<Checkpoint>> {
    let CheckpointList { mut checkpoints } = session.get(paths::CHECKPOINTS)?;
    checkpoints.sort_by_key(|checkpoint| checkpoint.created_at);
    Ok(checkpoints)
}

pub fn find(session: &Session, name: &str) -> Result<String> {
    complete("checkpoint", name, checkpoints(session)?.iter().map(|checkpoint| checkpoint.checkpoint_id))
}

pub fn checkpoint(client: &Client, options: CheckpointOptions, json: bool) -> Result<()> {
    let session = client.session(&options.session)?;
    if let Some(name) = options.delete {
        let id = find(&session, &name)?;
        client.delete(&paths::fill(paths::CHECKPOINT, &[&session.id, &id]))?;
        show::outcome(json, &json!({ "checkpoint_id": id }), format!("Deleted checkpoint {}.", short_id(&id)))
    } else if options.list && json {
        show::json(&CheckpointList { checkpoints: checkpoints(&session)? })
    } else if options.list {
        let row = |taken: &Checkpoint| [short_id(&taken.checkpoint_id.to_string()), ago(taken.created_at)];
        show::table(["CHECKPOINT", "CREATED"], checkpoints(&session)?.iter().map(row).collect())
    } else {
        let reply: Verbatim<Checkpoint> = session.post(paths::CHECKPOINTS, &json!({}))?;
        show::outcome(json, &reply, reply.parsed.checkpoint_id)
    }
}

pub fn rollback(session: &Session, checkpoint: Option<&str>, json: bool) -> Result<()> {
    let checkpoint_id = match checkpoint {
        Some(name) => find(session, name)?,
        None => (checkpoints(session)?.last().map(|latest| latest.checkpoint_id.to_string()))
            .context("the session has no checkpoint; `execctl reset` takes it back to its start")?,
    };
    let request = RollbackRequest { checkpoint_id };
    session.client.submit(&session.url(paths::ROLLBACK), &request)?;
    show::outcome(json, &request, format!("Rolled back to {}.", short_id(&request.checkpoint_id)))
}

pub fn reset(session: &Session, json: bool) -> Result<()> {
    session.client.submit(&session.url(paths::RESET), &json!({}))?;
    show::outcome(json, &json!({ "session_id": session.id }), format!("Reset {}.", short_id(&session.id)))
}

pub fn fork(client: &Client, options: ForkOptions, json: bool) -> Result<()> {
    let session = client.session(&options.session)?;
    let overrides = options.overrides;
    let request = ForkRequest {
        checkpoint_id: options.checkpoint.map(|name| find(&session, &name)).transpose()?,
        count: Some(options.count as usize),
        labels: overrides.labels(),
        limits: overrides.limits(),
        uid: overrides.uid,
        gid: overrides.gid,
        profile: overrides.profile,
        share_net: options.share_net.then_some(true).or(overrides.network.share_net()),
        network: overrides.network.policy(client)?,
        idle_timeout_seconds: overrides.idle_timeout,
    };
    let reply: Verbatim<Forks> = session.post(paths::FORK, &request)?;
    if json {
        return show::json(&reply);
    }
    reply.parsed.sessions.iter().try_for_each(|fork| show::line(fork.brief.session_id))
}
