//! Checks a create request, and turns it into a `SessionSpec`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use execd_api::MAX_UNIX_ID;
use execd_api::isolated::{
    BindSpec, CreateRequest, EnvRequest, LimitsRequest, MAX_BINDS, MAX_ENV_KEYS, MAX_HIDDEN, MAX_OVERLAYS,
    MountRequest, Persist, check_labels,
};
use execd_api::network::NetworkPolicy;
use execd_conf::{Profile, Settings, Span, WorkspaceMode};
use execd_images::Image;

use super::{Defaults, EnvSpec, MountSpec, RequestForm, SessionImage, SessionSpec, StoredBind, limits};

/// Why a create request is refused before any work starts.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("{0}")]
    Invalid(String),
    #[error("unknown profile {0:?}; use \"strict\", \"balanced\" or \"container\"")]
    UnknownProfile(String),
    #[error("{0}")]
    NotSupported(&'static str),
    #[error("there is no snapshot {0:?}")]
    NoSnapshot(String),
}

/// A count of seconds from a request. Anything past ten years means ten years.
pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count).min(Span::LONGEST)
}

/// Merges the two forms. A nested field wins, but the flat ones still count, since dropping one could
/// weaken isolation.
fn flatten(mut request: CreateRequest) -> (RequestForm, CreateRequest) {
    let Some(inner) = request.isolation.take() else { return (RequestForm::Flat, request) };
    macro_rules! merged {
        ($($field:ident),*) => {
            CreateRequest { isolation: None, $($field: inner.$field.or(request.$field)),* }
        };
    }
    let fields = merged!(
        profile,
        image,
        snapshot_id,
        workspace,
        overlays,
        extra_writable,
        binds,
        share_net,
        network,
        env_passthrough,
        uid,
        gid,
        uid_mode,
        idle_timeout_seconds,
        limits,
        hide,
        labels
    );
    (RequestForm::Nested, fields)
}

fn check(request: &CreateRequest) -> Result<(), RequestError> {
    let overlays = request.overlays.as_deref().unwrap_or_default();
    let mounts = overlays.len() + usize::from(request.workspace.is_some());
    if request.image.is_some() && request.snapshot_id.is_some() {
        return Err(RequestError::Invalid("a session starts from `image` or `snapshot_id`, not both".into()));
    }
    if mounts == 0 && request.image.is_none() && request.snapshot_id.is_none() {
        return Err(RequestError::Invalid(
            "`workspace` or `overlays` is required, unless `image` or `snapshot_id` is given".into(),
        ));
    }
    let binds = request.binds.iter().flatten().count() + request.extra_writable.iter().flatten().count();
    let keys = request.env_passthrough.iter().flat_map(|env| env.keys.iter().flatten()).count();
    let counts = [
        (mounts, MAX_OVERLAYS, "overlays"),
        (binds, MAX_BINDS, "binds and extra_writable paths"),
        (request.hide.iter().flatten().count(), MAX_HIDDEN, "hidden paths"),
        (keys, MAX_ENV_KEYS, "env_passthrough keys"),
    ];
    if let Some((_, limit, what)) = counts.iter().find(|(count, limit, _)| count > limit) {
        return Err(RequestError::Invalid(format!("a session takes at most {limit} {what}")));
    }
    let is_plain =
        |path: &str| path == "/" || path.split('/').skip(1).all(|part| !matches!(part, "" | "." | ".."));
    if let Some(overlay) = overlays.iter().find(|overlay| !is_plain(&overlay.path)) {
        return Err(RequestError::Invalid(format!(
            "overlay path {:?} has an empty, `.` or `..` segment",
            overlay.path
        )));
    }
    check_ids(request.uid, request.gid)?;
    request.labels.iter().try_for_each(check_labels).map_err(RequestError::Invalid)?;
    Ok(())
}

pub(super) fn check_ids(uid: Option<u32>, gid: Option<u32>) -> Result<(), RequestError> {
    if uid.max(gid) > Some(MAX_UNIX_ID) {
        return Err(RequestError::Invalid(format!("uid and gid run from 0 to {MAX_UNIX_ID}")));
    }
    Ok(())
}

pub(super) fn profile_named(name: &str) -> Result<Profile, RequestError> {
    match name {
        "strict" => Ok(Profile::Strict),
        "balanced" => Ok(Profile::Balanced),
        "container" => Ok(Profile::Container),
        other => Err(RequestError::UnknownProfile(other.into())),
    }
}

/// `can_persist` says whether this host can store layers, now or once its disk has room.
pub fn from_request(
    request: CreateRequest,
    settings: &Settings,
    can_persist: bool,
    find_snapshot: impl FnOnce(&str) -> Option<Arc<Image>>,
) -> Result<SessionSpec, RequestError> {
    let (form, fields) = flatten(request);
    check(&fields)?;
    let find = |named: String| find_snapshot(&named).ok_or(RequestError::NoSnapshot(named));
    let snapshot = fields.snapshot_id.map(find).transpose()?;
    let image = match &snapshot {
        Some(snapshot) => SessionImage::of_snapshot(snapshot),
        None => fields.image.as_ref().map(SessionImage::requested),
    };
    let profile = match fields.profile.as_deref() {
        None | Some("") if image.is_some() => Profile::Container,
        None | Some("") => Profile::Strict,
        Some(name) => profile_named(name)?,
    };
    let mut defaults = Defaults::new(form, profile, settings);
    // Where nothing can ever be stored, a plain create still works, and its reply has no `artifacts`.
    defaults.persist &= can_persist;
    let LimitsRequest { memory_bytes, cpus, pids } = fields.limits.unwrap_or_default();
    let mut spec = SessionSpec {
        profile,
        image,
        snapshot: None,
        lazy_shell: false,
        mounts: Vec::new(),
        extra_writable: fields.extra_writable,
        binds: fields.binds.map(|binds| binds.into_iter().map(stored_bind).collect()),
        share_net: true,
        network: None,
        env: env_spec(fields.env_passthrough, profile, &defaults),
        uid: fields.uid,
        gid: fields.gid,
        uid_mode: fields.uid_mode.unwrap_or_default(),
        layer_max_bytes: defaults.layer_max_bytes,
        retain: None,
        limits: limits(settings, memory_bytes, cpus, pids).map_err(RequestError::Invalid)?,
        hide: fields.hide.unwrap_or_default(),
        idle_timeout: fields.idle_timeout_seconds.map_or(defaults.idle_timeout, seconds),
        run_timeout: defaults.run_timeout,
        labels: fields.labels.unwrap_or_default(),
    };
    if spec.image.is_some() {
        spec.choose_network(None, Some(&NetworkPolicy::default()))?;
    }
    spec.choose_network(fields.share_net, fields.network.as_ref())?;
    let mut caps = Vec::new();
    for mount in fields.workspace.into_iter().chain(fields.overlays.into_iter().flatten()) {
        caps.extend(add_mount(&mut spec, mount, &defaults, settings)?);
    }
    if spec.image.is_some() && spec.root_index().is_none() {
        add_mount(
            &mut spec,
            MountRequest { path: "/".into(), ..MountRequest::default() },
            &defaults,
            settings,
        )?;
    }
    snapshot
        .iter()
        .try_for_each(|snapshot| spec.start_from_named(snapshot))
        .map_err(RequestError::Invalid)?;
    check_image_profile(&spec)?;
    spec.layer_max_bytes = caps.into_iter().min().unwrap_or(defaults.layer_max_bytes);
    Ok(spec)
}

pub(super) fn check_image_profile(spec: &SessionSpec) -> Result<(), RequestError> {
    if spec.image.is_some() && spec.profile == Profile::Balanced {
        let cause =
            "profile \"balanced\" shares the host's /tmp, so an image takes \"container\" or \"strict\"";
        return Err(RequestError::Invalid(cause.into()));
    }
    Ok(())
}

fn stored_bind(BindSpec { source, dest, readonly }: BindSpec) -> StoredBind {
    StoredBind { source, dest, readonly }
}

fn env_spec(given: Option<EnvRequest>, profile: Profile, defaults: &Defaults) -> EnvSpec {
    let Some(EnvRequest { mode, keys }) = given else {
        return EnvSpec { filter_secrets: defaults.filter_secrets, ..EnvSpec::default() };
    };
    let keys = keys.unwrap_or_default();
    EnvSpec {
        filter_secrets: profile != Profile::Balanced || mode.is_none() || keys.is_empty(),
        mode: mode.unwrap_or_default(),
        keys,
        ..EnvSpec::default()
    }
}

/// Returns the layer cap that the mount asks for, if any.
fn add_mount(
    spec: &mut SessionSpec,
    mount: MountRequest,
    defaults: &Defaults,
    settings: &Settings,
) -> Result<Option<u64>, RequestError> {
    let path = Path::new(&mount.path);
    let is_image = spec.image.is_some() && path == Path::new("/");
    let mode = mount.mode.unwrap_or(if is_image { WorkspaceMode::Overlay } else { defaults.workspace_mode });
    let invalid = |cause: &str| Err(RequestError::Invalid(format!("workspace path {path:?} {cause}")));
    if path.is_relative() {
        return invalid("must be absolute");
    }
    if spec.mounts.iter().any(|other| other.path == path) {
        return invalid("is given twice");
    }
    let map_owner = mount.map_owner == Some(true);
    if map_owner && mode == WorkspaceMode::Rw {
        // The session could leave a setuid program of the owner's on the host.
        return invalid("takes `map_owner` only in mode \"overlay\" or \"ro\"");
    }
    let is_overlay = mode == WorkspaceMode::Overlay;
    let (persist, cap) = match mount.persist {
        None => (is_image || is_overlay && defaults.persist, None),
        Some(Persist::Retained { enabled: Some(false), max_size_bytes, .. }) => (false, max_size_bytes),
        Some(_) if !is_overlay => return invalid("takes `persist` only in mode \"overlay\""),
        Some(Persist::Switch(enabled)) => (enabled, None),
        Some(Persist::Retained { retain_seconds, max_size_bytes, .. }) => {
            spec.retain = spec.retain.max(Some(retain_seconds.map_or(settings.retain.0, seconds)));
            (true, max_size_bytes)
        }
    };
    if is_image && (!is_overlay || !persist || map_owner) {
        return invalid("is the image, which is always an overlay with `persist`, and has no `map_owner`");
    }
    let ceiling = settings.upper_max_bytes.ceiling();
    if cap.is_some_and(|cap| cap > ceiling) {
        return invalid(&format!("asks for a max_size_bytes above upper_max_bytes ({ceiling})"));
    }
    spec.mounts.push(MountSpec { path: path.into(), mode, persist, map_owner, is_from_snapshot: false });
    Ok(cap.filter(|cap| *cap > 0))
}
