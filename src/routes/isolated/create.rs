//! The create request, in both of its forms.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use execd_actors::{BindSpec, EnvSpec, MountSpec, SessionSpec};
use execd_conf::{Defaults, EnvMode, Profile, RequestForm, Span, UidMode, WorkspaceMode};
use hyper::StatusCode;
use serde::Deserialize;

use super::state::describe;
use crate::App;
use crate::http::request::Body;
use crate::http::{Answer, ApiError, json_reply};

const MAX_OVERLAYS: usize = 16;
const MAX_BINDS: usize = 64;
const MAX_HIDDEN: usize = 256;
const MAX_ENV_KEYS: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct Fields {
    /// Holds the other fields in the nested form.
    isolation: Option<Box<Fields>>,
    profile: Option<String>,
    workspace: Option<Mount>,
    overlays: Option<Vec<Mount>>,
    extra_writable: Option<Vec<PathBuf>>,
    binds: Option<Vec<BindSpec>>,
    share_net: Option<bool>,
    env_passthrough: Option<EnvPassthrough>,
    uid: Option<u32>,
    gid: Option<u32>,
    uid_mode: Option<UidMode>,
    idle_timeout_seconds: Option<u64>,
    limits: Option<Limits>,
    hide: Option<Vec<PathBuf>>,
}

/// A limit that is misspelt or unknown would go unenforced, so none is ignored.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object of `memory_bytes`, `cpus` and `pids`")]
struct Limits {
    memory_bytes: Option<u64>,
    cpus: Option<f64>,
    pids: Option<u32>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `path`")]
struct Mount {
    path: String,
    mode: Option<WorkspaceMode>,
    persist: Option<Persist>,
    map_owner: Option<bool>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a boolean, or an object of `enabled`, `retain_seconds` and `max_size_bytes`"
)]
enum Persist {
    Switch(bool),
    Retained { enabled: Option<bool>, retain_seconds: Option<u64>, max_size_bytes: Option<u64> },
}

#[derive(Deserialize)]
#[serde(expecting = "an object of `mode` and `keys`")]
struct EnvPassthrough {
    mode: Option<EnvMode>,
    keys: Option<Vec<String>>,
}

pub async fn create(body: Body, app: Arc<App>) -> Answer {
    let spec = session_spec(body.json()?, &app)?;
    Ok(json_reply(StatusCode::CREATED, &describe(&app.sessions.create(spec).await?)))
}

/// A count of seconds from a request. Anything past ten years means ten years.
pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count).min(Span::LONGEST)
}

impl Fields {
    /// The nested fields win. The others still count, since dropping one could weaken isolation.
    fn flatten(mut self) -> (RequestForm, Self) {
        let Some(inner) = self.isolation.take() else { return (RequestForm::Flat, self) };
        macro_rules! merged {
            ($($field:ident),*) => { Self { isolation: None, $($field: inner.$field.or(self.$field)),* } };
        }
        let fields = merged!(
            profile,
            workspace,
            overlays,
            extra_writable,
            binds,
            share_net,
            env_passthrough,
            uid,
            gid,
            uid_mode,
            idle_timeout_seconds,
            limits,
            hide
        );
        (RequestForm::Nested, fields)
    }

    fn check(&self) -> Result<(), ApiError> {
        let overlays = self.overlays.as_deref().unwrap_or_default();
        let mounts = overlays.len() + usize::from(self.workspace.is_some());
        if mounts == 0 {
            return Err(ApiError::invalid("`workspace` or `overlays` is required"));
        }
        let binds = self.binds.iter().flatten().count() + self.extra_writable.iter().flatten().count();
        let keys = self.env_passthrough.iter().flat_map(|env| env.keys.iter().flatten()).count();
        let counts = [
            (mounts, MAX_OVERLAYS, "overlays"),
            (binds, MAX_BINDS, "binds and extra_writable paths"),
            (self.hide.iter().flatten().count(), MAX_HIDDEN, "hidden paths"),
            (keys, MAX_ENV_KEYS, "env_passthrough keys"),
        ];
        if let Some((_, limit, what)) = counts.iter().find(|(count, limit, _)| count > limit) {
            return Err(ApiError::invalid(format!("a session takes at most {limit} {what}")));
        }
        let is_plain =
            |path: &str| path == "/" || path.split('/').skip(1).all(|part| !matches!(part, "" | "." | ".."));
        if let Some(overlay) = overlays.iter().find(|overlay| !is_plain(&overlay.path)) {
            return Err(ApiError::invalid(format!(
                "overlay path {:?} has an empty, `.` or `..` segment",
                overlay.path
            )));
        }
        if self.uid == Some(u32::MAX) || self.gid == Some(u32::MAX) {
            return Err(ApiError::invalid("uid and gid run from 0 to 4294967294"));
        }
        if self.workspace.iter().chain(overlays).any(|mount| mount.map_owner == Some(true)) {
            return Err(ApiError::not_supported("this version has no `map_owner`"));
        }
        Ok(())
    }
}

pub fn session_spec(fields: Fields, app: &App) -> Result<SessionSpec, ApiError> {
    let (form, fields) = fields.flatten();
    fields.check()?;
    let profile = match fields.profile.as_deref() {
        None | Some("" | "strict") => Profile::Strict,
        Some("balanced") => Profile::Balanced,
        Some(other) => {
            let message = format!("unknown profile {other:?}; use \"strict\" or \"balanced\"");
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "RUNTIME_ERROR", message));
        }
    };
    let defaults = Defaults::new(form, profile, &app.settings.get());
    let Limits { memory_bytes, cpus, pids } = fields.limits.unwrap_or_default();
    let mut spec = SessionSpec {
        profile,
        mounts: Vec::new(),
        extra_writable: fields.extra_writable,
        binds: fields.binds,
        share_net: fields.share_net.unwrap_or(true),
        env: env_spec(fields.env_passthrough, profile, &defaults),
        uid: fields.uid,
        gid: fields.gid,
        uid_mode: fields.uid_mode.unwrap_or_default(),
        layer_max_bytes: defaults.layer_max_bytes,
        retain: None,
        limits: execd_actors::limits(&app.settings.get(), memory_bytes, cpus, pids)
            .map_err(ApiError::invalid)?,
        hide: fields.hide.unwrap_or_default(),
        idle_timeout: fields.idle_timeout_seconds.map_or(defaults.idle_timeout, seconds),
        run_timeout: defaults.run_timeout,
    };
    let mut caps = Vec::new();
    for mount in fields.workspace.into_iter().chain(fields.overlays.into_iter().flatten()) {
        caps.extend(add_mount(&mut spec, mount, &defaults, app)?);
    }
    spec.layer_max_bytes = caps.into_iter().min().unwrap_or(defaults.layer_max_bytes);
    Ok(spec)
}

fn env_spec(given: Option<EnvPassthrough>, profile: Profile, defaults: &Defaults) -> EnvSpec {
    let Some(EnvPassthrough { mode, keys }) = given else {
        return EnvSpec { filter_secrets: defaults.filter_secrets, ..EnvSpec::default() };
    };
    let keys = keys.unwrap_or_default();
    EnvSpec {
        filter_secrets: profile == Profile::Strict || mode.is_none() || keys.is_empty(),
        mode: mode.unwrap_or_default(),
        keys,
    }
}

/// Returns the layer cap that the mount asks for, if any.
fn add_mount(
    spec: &mut SessionSpec,
    mount: Mount,
    defaults: &Defaults,
    app: &App,
) -> Result<Option<u64>, ApiError> {
    let (path, mode) = (Path::new(&mount.path), mount.mode.unwrap_or(defaults.workspace_mode));
    let invalid = |cause: &str| Err(ApiError::invalid(format!("workspace path {path:?} {cause}")));
    if path.is_relative() {
        return invalid("must be absolute");
    }
    if spec.mounts.iter().any(|other| other.path == path) {
        return invalid("is given twice");
    }
    let is_overlay = mode == WorkspaceMode::Overlay;
    let (persist, cap) = match mount.persist {
        None => {
            // Where nothing can ever be stored, a plain create still works, and its reply has no `artifacts`.
            let found = app.sessions.capabilities();
            (is_overlay && defaults.persist && (found.persist.is_ok() || found.persist_lacks_space), None)
        }
        Some(Persist::Retained { enabled: Some(false), max_size_bytes, .. }) => (false, max_size_bytes),
        Some(_) if !is_overlay => return invalid("takes `persist` only in mode \"overlay\""),
        Some(Persist::Switch(enabled)) => (enabled, None),
        Some(Persist::Retained { retain_seconds, max_size_bytes, .. }) => {
            spec.retain = spec.retain.max(Some(retain_seconds.map_or(app.settings.get().retain.0, seconds)));
            (true, max_size_bytes)
        }
    };
    let ceiling = app.settings.get().upper_max_bytes.ceiling();
    if cap.is_some_and(|cap| cap > ceiling) {
        return invalid(&format!("asks for a max_size_bytes above upper_max_bytes ({ceiling})"));
    }
    spec.mounts.push(MountSpec { path: path.into(), mode, persist });
    Ok(cap.filter(|cap| *cap > 0))
}
