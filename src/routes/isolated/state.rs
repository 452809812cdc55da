//! Describing, listing and deleting sessions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_actors::spec::{MountSpec, StoredBind};
use execd_actors::{Error, Session, Status};
use execd_api::isolated::{self as api, LabelSelector, WorkspaceMode};
use execd_api::{Time, paths};
use execd_bwrap::{Limits, Usage};
use execd_layers::LostWorkspace;
use hyper::StatusCode;
use serde::Serialize;
use warp::reply::Response;

use crate::App;
use crate::http::request::Query;
use crate::http::{Answer, ApiError, done, json_reply};

fn brief(session: &Session, lost: Option<LostWorkspace>) -> api::SessionBrief {
    let summary = session.summary();
    let idle_timeout = session.spec().idle_timeout;
    let remaining = summary.expires.map(|at| at.saturating_duration_since(Instant::now()));
    let rounded_up = |span: Duration| span.as_secs() + u64::from(span.subsec_nanos() > 0);
    let is_active = summary.status == Status::Active;
    api::SessionBrief {
        session_id: session.id(),
        status: match summary.status {
            Status::Active => api::SessionStatus::Active,
            Status::Dead => api::SessionStatus::Dead,
            Status::Destroyed => api::SessionStatus::Destroyed,
        },
        created_at: Time(session.created_at()),
        last_run_at: Time(summary.last_run_at),
        idle_remaining_seconds: (is_active && !idle_timeout.is_zero())
            .then(|| rounded_up(remaining.unwrap_or(idle_timeout))),
        message: summary.ended_by.as_deref().map(Into::into),
        retain_remaining_seconds: remaining.filter(|_| !is_active).map(rounded_up),
        workspace_lost: lost.map(|lost| lost.to_string()),
        labels: session.spec().labels.clone(),
    }
}

/// Leaves out `workspace_lost` and `usage`, since finding them would slow every create.
pub fn describe(session: &Session) -> api::Session {
    let spec = session.spec();
    let workspace = || api::Mount { persist: None, ..describe_mount(&spec.mounts[0]) };
    api::Session {
        brief: brief(session, None),
        isolation: api::Isolation { profile: spec.profile, workspace: workspace() },
        artifacts: spec.persists().then(|| artifacts(&session.id().to_string())),
        profile: spec.profile,
        image: spec.image.as_ref().map(|image| image.uri.clone()),
        snapshot_id: spec.snapshot_id().map(Into::into),
        workspace: (spec.mounts.len() == 1).then(workspace),
        overlays: spec.mounts.iter().map(describe_mount).collect(),
        extra_writable: spec.extra_writable.clone(),
        binds: spec.binds.as_ref().map(|binds| binds.iter().cloned().map(describe_bind).collect()),
        share_net: spec.share_net,
        network: spec.network.as_ref().and_then(|_| session.network_policy().ok()),
        env_passthrough: api::EnvPassthrough { mode: spec.env.mode, keys: spec.env.keys.clone() },
        uid: spec.uid,
        gid: spec.gid,
        uid_mode: spec.uid_mode,
        idle_timeout_seconds: spec.idle_timeout.as_secs(),
        hide: spec.hide.clone(),
        limits: (!spec.limits.is_empty()).then(|| describe_limits(spec.limits)),
        usage: None,
    }
}

fn artifacts(id: &str) -> api::Artifacts {
    api::Artifacts {
        diff_url: paths::fill(paths::DIFF, &[id]),
        commit_url: paths::fill(paths::COMMIT, &[id]),
    }
}

fn describe_mount(mount: &MountSpec) -> api::Mount {
    let persist = (mount.mode == WorkspaceMode::Overlay).then_some(mount.persist);
    api::Mount {
        path: mount.path.clone(),
        mode: mount.mode,
        persist,
        map_owner: mount.map_owner.then_some(true),
    }
}

fn describe_bind(StoredBind { source, dest, readonly }: StoredBind) -> api::BindSpec {
    api::BindSpec { source, dest, readonly }
}

fn describe_limits(Limits { memory_bytes, millicpus, pids }: Limits) -> api::Limits {
    api::Limits { cpus: millicpus.map(|count| f64::from(count) / 1000.0), memory_bytes, pids }
}

fn describe_usage(Usage { memory_bytes, cpu_microseconds, pids }: Usage) -> api::Usage {
    api::Usage { memory_bytes, cpu_microseconds, pids }
}

/// A session within a list has its fields in alphabetical order, unlike one that is sent alone.
pub fn sorted_json_reply(status: StatusCode, list: &impl Serialize) -> Response {
    json_reply(status, &serde_json::to_value(list).expect("a session's paths came from JSON"))
}

pub async fn get(id: String, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let lost = Session::lost_workspaces(std::slice::from_ref(&session)).await.pop().flatten();
    let usage = session.usage().map(describe_usage);
    Ok(json_reply(
        StatusCode::OK,
        &api::Session { brief: brief(&session, lost), usage, ..describe(&session) },
    ))
}

pub async fn list(query: Query, app: Arc<App>) -> Answer {
    app.sessions.capabilities().available().map_err(Error::Unavailable)?;
    let with_retained = query.parse("all", "true or false")?.unwrap_or(false);
    // Unlike other parameters, an empty one is refused: a script's unset variable must not select every session.
    let selectors: Vec<_> =
        query.all("label").map(LabelSelector::parse).collect::<Result<_, _>>().map_err(ApiError::invalid)?;
    let mut sessions = app.sessions.list();
    sessions.retain(|session| selectors.iter().all(|selector| selector.matches(&session.spec().labels)));
    sessions.retain(|session| with_retained || session.summary().status != Status::Destroyed);
    let lost = Session::lost_workspaces(&sessions).await;
    let sessions = sessions.iter().zip(lost).map(|(session, lost)| brief(session, lost)).collect();
    Ok(sorted_json_reply(StatusCode::OK, &api::SessionList { sessions }))
}

pub async fn delete(id: String, query: Query, app: Arc<App>) -> Answer {
    let purge = query.parse("purge", "true or false")?.unwrap_or(false);
    app.sessions.get(&id)?.delete(purge).await?;
    done()
}
