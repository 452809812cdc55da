//! `checkpoint`, `rollback`, `reset` and `fork`.

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Value, json};

use crate::client::{Client, Session, complete, items, text};
use crate::show::{self, ago, plain, short_id};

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

/// Oldest first.
fn checkpoints(session: &Session) -> Result<Vec<Value>> {
    let mut checkpoints = items(session.get("/checkpoints")?, "checkpoints");
    checkpoints.sort_by(|one, other| text(one, "created_at").cmp(text(other, "created_at")));
    Ok(checkpoints)
}

fn find(session: &Session, name: &str) -> Result<String> {
    complete("checkpoint", name, &checkpoints(session)?)
}

pub fn checkpoint(client: &Client, options: CheckpointOptions, json: bool) -> Result<()> {
    let session = client.session(&options.session)?;
    if let Some(name) = options.delete {
        let id = find(&session, &name)?;
        client.delete(&session.url(&format!("/checkpoints/{id}")))?;
        show::outcome(json, &json!({ "checkpoint_id": id }), format!("Deleted checkpoint {}.", short_id(&id)))
    } else if options.list && json {
        show::json(&json!({ "checkpoints": checkpoints(&session)? }))
    } else if options.list {
        let row = |taken: &Value| [short_id(text(taken, "checkpoint_id")), ago(text(taken, "created_at"))];
        show::table(["CHECKPOINT", "CREATED"], checkpoints(&session)?.iter().map(row).collect())
    } else {
        let reply = session.post("/checkpoints", &json!({}))?;
        show::outcome(json, &reply, plain(text(&reply, "checkpoint_id")))
    }
}

pub fn rollback(session: &Session, checkpoint: Option<&str>, json: bool) -> Result<()> {
    let id = match checkpoint {
        Some(name) => find(session, name)?,
        None => (checkpoints(session)?.last().map(|latest| text(latest, "checkpoint_id").to_owned()))
            .context("the session has no checkpoint; `execctl reset` takes it back to its start")?,
    };
    let body = json!({ "checkpoint_id": id });
    session.client.submit(&session.url("/rollback"), &body)?;
    show::outcome(json, &body, format!("Rolled back to {}.", short_id(&id)))
}

pub fn reset(session: &Session, json: bool) -> Result<()> {
    session.client.submit(&session.url("/reset"), &json!({}))?;
    show::outcome(json, &json!({ "session_id": session.id }), format!("Reset {}.", short_id(&session.id)))
}

pub fn fork(session: &Session, checkpoint: Option<&str>, count: u32, json: bool) -> Result<()> {
    let checkpoint = checkpoint.map(|name| find(session, name)).transpose()?;
    let reply: Value = session.post("/fork", &json!({ "checkpoint_id": checkpoint, "count": count }))?;
    if json {
        return show::json(&reply);
    }
    items(reply, "sessions").iter().try_for_each(|fork| show::line(plain(text(fork, "session_id"))))
}
