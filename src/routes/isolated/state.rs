//! Describing, listing and deleting sessions.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use execd_actors::{BindSpec, Error, Session, Status};
use execd_bwrap::{Limits, Usage};
use execd_conf::{EnvMode, Profile, UidMode, WorkspaceMode};
use execd_layers::LostWorkspace;
use hyper::StatusCode;
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

use crate::App;
use crate::http::request::Query;
use crate::http::{Answer, done, json_reply, rfc3339};

#[derive(Serialize)]
struct Brief {
    session_id: Uuid,
    status: Status,
    created_at: String,
    last_run_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    idle_remaining_seconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retain_remaining_seconds: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    workspace_lost: Option<String>,
}

fn brief(session: &Session, lost: Option<LostWorkspace>) -> Brief {
    let (summary, idle_timeout) = (session.summary(), session.spec().idle_timeout);
    let remaining = summary.expires.map(|at| at.saturating_duration_since(Instant::now()));
    let rounded_up = |span: std::time::Duration| span.as_secs() + u64::from(span.subsec_nanos() > 0);
    let is_active = summary.status == Status::Active;
    Brief {
        session_id: session.id(),
        status: summary.status,
        created_at: rfc3339(session.created_at()),
        last_run_at: rfc3339(summary.last_run_at),
        idle_remaining_seconds: (is_active && !idle_timeout.is_zero())
            .then(|| rounded_up(remaining.unwrap_or(idle_timeout))),
        message: summary.ended_by,
        retain_remaining_seconds: remaining.filter(|_| !is_active).map(rounded_up),
        workspace_lost: lost.map(|lost| lost.to_string()),
    }
}

#[derive(Clone, Copy, Serialize)]
struct Mount<'a> {
    path: &'a Path,
    mode: WorkspaceMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    persist: Option<bool>,
}

#[derive(Serialize)]
struct Isolation<'a> {
    profile: Profile,
    workspace: Mount<'a>,
}

#[derive(Serialize)]
struct Artifacts {
    diff_url: String,
    commit_url: String,
}

#[derive(Serialize)]
struct EnvPassthrough<'a> {
    mode: EnvMode,
    keys: &'a [String],
}

/// The union of what the specification and the SDKs expect, from create and from get.
#[derive(Serialize)]
pub struct Description<'a> {
    #[serde(flatten)]
    brief: Brief,
    isolation: Isolation<'a>,
    artifacts: Option<Artifacts>,
    profile: Profile,
    #[serde(skip_serializing_if = "Option::is_none")]
    workspace: Option<Mount<'a>>,
    overlays: Vec<Mount<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_writable: Option<&'a [std::path::PathBuf]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    binds: Option<&'a [BindSpec]>,
    share_net: bool,
    env_passthrough: EnvPassthrough<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gid: Option<u32>,
    uid_mode: UidMode,
    idle_timeout_seconds: u64,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    hide: &'a [std::path::PathBuf],
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<serde_json::Value>,
    /// Only from get: reading it would slow every create.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

pub fn describe(session: &Session) -> Description<'_> {
    let (spec, url) = (session.spec(), format!("/v1/isolated/session/{}", session.id()));
    let overlays: Vec<_> = (spec.mounts.iter())
        .map(|mount| Mount {
            path: &mount.path,
            mode: mount.mode,
            persist: (mount.mode == WorkspaceMode::Overlay).then_some(mount.persist),
        })
        .collect();
    let workspace = Mount { persist: None, ..overlays[0] };
    Description {
        brief: brief(session, None),
        isolation: Isolation { profile: spec.profile, workspace },
        artifacts: spec
            .persists()
            .then(|| Artifacts { diff_url: format!("{url}/diff"), commit_url: format!("{url}/commit") }),
        profile: spec.profile,
        workspace: (overlays.len() == 1).then_some(workspace),
        overlays,
        extra_writable: spec.extra_writable.as_deref(),
        binds: spec.binds.as_deref(),
        share_net: spec.share_net,
        env_passthrough: EnvPassthrough { mode: spec.env.mode, keys: &spec.env.keys },
        uid: spec.uid,
        gid: spec.gid,
        uid_mode: spec.uid_mode,
        idle_timeout_seconds: spec.idle_timeout.as_secs(),
        hide: &spec.hide,
        limits: (!spec.limits.is_empty()).then(|| describe_limits(spec.limits)),
        usage: None,
    }
}

fn describe_limits(Limits { memory_bytes, millicpus, pids }: Limits) -> serde_json::Value {
    let cpus = millicpus.map(|count| f64::from(count) / 1000.0);
    json!({ "memory_bytes": memory_bytes, "cpus": cpus, "pids": pids })
}

pub async fn get(id: String, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let lost = Session::lost_workspaces(std::slice::from_ref(&session)).await.pop().flatten();
    Ok(json_reply(
        StatusCode::OK,
        &Description { brief: brief(&session, lost), usage: session.usage(), ..describe(&session) },
    ))
}

pub async fn list(query: Query, app: Arc<App>) -> Answer {
    app.sessions.capabilities().available().map_err(Error::Unavailable)?;
    let with_retained = query.parse("all", "true or false")?.unwrap_or(false);
    let mut sessions = app.sessions.list();
    sessions.retain(|session| with_retained || session.summary().status != Status::Destroyed);
    let lost = Session::lost_workspaces(&sessions).await;
    let sessions: Vec<_> = sessions.iter().zip(lost).map(|(session, lost)| brief(session, lost)).collect();
    Ok(json_reply(StatusCode::OK, &json!({ "sessions": sessions })))
}

pub async fn delete(id: String, query: Query, app: Arc<App>) -> Answer {
    let purge = query.parse("purge", "true or false")?.unwrap_or(false);
    app.sessions.get(&id)?.delete(purge).await?;
    done()
}
