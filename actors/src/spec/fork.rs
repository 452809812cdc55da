//! Applies the overrides of a fork request to the parent's `SessionSpec`.

use execd_api::isolated::{ForkRequest, LimitsRequest, check_labels};
use execd_bwrap::Limits;
use execd_conf::{Profile, Settings};

use super::request::{check_ids, check_image_profile, profile_named};
use super::{RequestError, SessionSpec, limits, seconds};

/// The spec of a fork of `parent`. What `request` leaves out is inherited.
pub fn for_fork(
    parent: &SessionSpec,
    request: &ForkRequest,
    settings: &Settings,
) -> Result<SessionSpec, RequestError> {
    let mut spec = parent.clone();
    check_ids(request.uid, request.gid)?;
    if request.uid.is_some() && request.uid != parent.uid {
        spec.uid = request.uid;
        // The parent's group may be root's. The new user gets its own, as on create.
        spec.gid = None;
    }
    spec.gid = request.gid.or(spec.gid);
    if let Some(name) = request.profile.as_deref().filter(|name| !name.is_empty()) {
        spec.profile = profile_named(name)?;
        spec.env.filter_secrets |= spec.profile != Profile::Balanced;
    }
    check_image_profile(&spec)?;
    spec.choose_network(request.share_net, request.network.as_ref())?;
    if let Some(given) = request.limits {
        spec.limits = override_limits(parent.limits, given, settings).map_err(RequestError::Invalid)?;
    }
    spec.idle_timeout = request.idle_timeout_seconds.map_or(parent.idle_timeout, seconds);
    spec.labels.extend(request.labels.clone().unwrap_or_default());
    check_labels(&spec.labels).map_err(RequestError::Invalid)?;
    Ok(spec)
}

/// Each limit that is left out stays the parent's, whatever the settings say now.
fn override_limits(parent: Limits, given: LimitsRequest, settings: &Settings) -> Result<Limits, String> {
    let parent_cpus = parent.millicpus.map(|count| f64::from(count) / 1000.0);
    limits(
        settings,
        Some(given.memory_bytes.or(parent.memory_bytes).unwrap_or(0)),
        Some(given.cpus.or(parent_cpus).unwrap_or(0.0)),
        Some(given.pids.or(parent.pids).unwrap_or(0)),
    )
}
