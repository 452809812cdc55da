//! Checks the request that creates a sandbox, and turns it into a session's spec and all else.

use std::sync::Arc;
use std::time::Duration;

use execd_api::Variables;
use execd_api::isolated::{CreateRequest, LimitsRequest};
use execd_api::lifecycle::{Platform, SandboxRequest};
use execd_conf::{LineEndings, UnenforcedLimits};
use execd_shell::env;
use tokio::task::spawn_blocking;

use super::record::{IDLE_ENTRYPOINT, Record, check_map};
use super::resources::Resources;
use super::sandbox::Startup;
use super::services::Services;
use super::volumes::Volumes;
use crate::error::Error;
use crate::hooks::Hooks;
use crate::spec::{RequestError, SessionSpec, seconds};

const MAX_ENV_BYTES: usize = 256 << 10;
const MAX_ENTRYPOINT_BYTES: usize = 128 << 10;
const LINE_ENDINGS_VARIABLE: &str = "EXECD_LINE_ENDINGS";

pub struct Checked {
    pub spec: SessionSpec,
    pub record: Record,
    pub startup: Startup,
    pub timeout: Option<Duration>,
}

/// Named volumes are made last, so that a malformed request leaves none.
pub async fn check(
    request: SandboxRequest,
    services: &Services,
    volumes: &Arc<Volumes>,
) -> Result<Checked, Error> {
    check_fields(&request).map_err(Error::Invalid)?;
    let variables = request.env.unwrap_or_default();
    let mut line_endings = check_variables(&variables)?;
    let Resources { mut limits, disk_bytes } =
        Resources::parse(&request.resource_limits.unwrap_or_default()).map_err(Error::Invalid)?;
    let mut warnings = drop_unenforced(&mut limits, services)?;
    let hooks = match request.lifecycle {
        Some(hooks) => spawn_blocking(move || Hooks::check(&hooks)).await?,
        None => Ok(Hooks::default()),
    };
    let hooks = hooks.map_err(|cause| Error::Invalid(format!("lifecycle: {cause}")))?;
    let record = Record {
        image: request.image.as_ref().map(|image| image.uri().into()),
        snapshot_id: request.snapshot_id.clone(),
        platform: request.platform,
        entrypoint: request.entrypoint.unwrap_or_else(|| IDLE_ENTRYPOINT.map(Into::into).into()),
        metadata: request.metadata.unwrap_or_default(),
        extensions: request.extensions.unwrap_or_default(),
    };
    let mounts = volumes.check(request.volumes.unwrap_or_default(), services)?;
    let session = CreateRequest {
        image: request.image,
        snapshot_id: request.snapshot_id,
        network: Some(request.network_policy.unwrap_or_default()),
        limits: Some(limits),
        binds: Some(mounts.binds()).filter(|binds| !binds.is_empty()),
        idle_timeout_seconds: Some(0),
        ..CreateRequest::default()
    };
    let mut spec = services.sessions.spec_for(session).map_err(|error| match error {
        RequestError::NotSupported(cause) => Error::NotSupported(cause.into()),
        RequestError::NoSnapshot(name) => Error::NoSnapshot(name),
        other => Error::Invalid(other.to_string()),
    })?;
    let Some(image) = &spec.image else {
        let cause =
            "snapshotId names a snapshot on the host's root, which only an isolated session can start from";
        return Err(Error::Invalid(cause.into()));
    };
    if let Some(snapshot) = image.stored().filter(|_| !variables.contains_key(LINE_ENDINGS_VARIABLE)) {
        let mut entries = snapshot.config().env.iter();
        let text = entries.find_map(|entry| entry.strip_prefix(LINE_ENDINGS_VARIABLE)?.strip_prefix('='));
        line_endings = text.and_then(|text| serde_json::from_value(text.into()).ok());
    }
    spec.env.variables.extend(variables);
    spec.lazy_shell = true;
    if let Some(asked) = disk_bytes {
        if asked > spec.layer_max_bytes {
            warnings.push(format!("its disk is capped at upper_max_bytes ({})", spec.layer_max_bytes));
        }
        spec.layer_max_bytes = spec.layer_max_bytes.min(asked);
    }
    let warning = (!warnings.is_empty()).then(|| warnings.join("; "));
    let startup = Startup { hooks, line_endings, warning, _claims: mounts.claim().await? };
    Ok(Checked { spec, record, startup, timeout: request.timeout.map(seconds) })
}

fn check_fields(request: &SandboxRequest) -> Result<(), String> {
    let refused = [
        ("templateId", request.template_id.is_some()),
        ("credentialProxy", request.credential_proxy.is_some_and(|proxy| proxy.enabled == Some(true))),
        ("extensions.poolRef", request.extensions.as_ref().is_some_and(|map| map.contains_key("poolRef"))),
    ];
    if let Some((field, _)) = refused.iter().find(|(_, is_given)| *is_given) {
        return Err(format!("{field} is not supported"));
    }
    if request.image.is_some() == request.snapshot_id.is_some() {
        return Err("give exactly one of image and snapshotId".into());
    }
    if request.timeout == Some(0) {
        return Err("timeout must be at least 1 second; leave it out for none".into());
    }
    if let Some(words) = &request.entrypoint {
        if words.first().is_none_or(String::is_empty) || words.iter().any(|word| word.contains('\0')) {
            return Err("entrypoint must name a program, and hold no NUL character".into());
        }
        if words.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_ENTRYPOINT_BYTES {
            return Err(format!("entrypoint exceeds {MAX_ENTRYPOINT_BYTES} bytes"));
        }
    }
    request.metadata.iter().try_for_each(|map| check_map("metadata", map))?;
    request.extensions.iter().try_for_each(|map| check_map("extensions", map))?;
    request.platform.iter().try_for_each(check_platform)
}

fn check_platform(Platform { os, arch }: &Platform) -> Result<(), String> {
    let own = execd_images::oci::architecture();
    if os != "linux" || ![own, std::env::consts::ARCH].contains(&arch.as_str()) {
        return Err(format!("platform {os:?}/{arch:?} cannot be met: this daemon runs linux/{own}"));
    }
    Ok(())
}

/// Returns the line endings that the variables choose.
fn check_variables(variables: &Variables) -> Result<Option<LineEndings>, Error> {
    let invalid = |cause| Error::Invalid(format!("env: {cause}"));
    if variables.iter().map(|(name, value)| name.len() + value.len() + 2).sum::<usize>() > MAX_ENV_BYTES {
        return Err(invalid(format!("it exceeds {MAX_ENV_BYTES} bytes")));
    }
    for (name, value) in variables {
        if let Some(cause) = env::why_invalid(name.as_bytes(), value.as_bytes()) {
            return Err(invalid(format!("{name:?} {cause}")));
        }
    }
    let chosen = variables.get(LINE_ENDINGS_VARIABLE).filter(|text| !text.is_empty());
    let chosen = chosen.map(|text| serde_json::from_value(text.as_str().into())).transpose();
    chosen.map_err(|error| invalid(format!("{LINE_ENDINGS_VARIABLE}: {error}")))
}

/// Takes out the limits that this host cannot enforce, if the settings allow that, and says which.
fn drop_unenforced(limits: &mut LimitsRequest, services: &Services) -> Result<Vec<String>, Error> {
    let host = services.sessions.capabilities();
    host.available().map_err(Error::Unavailable)?;
    let dropped = [
        ("memory", &host.memory_limit, limits.memory_bytes.take_if(|_| host.memory_limit.is_err()) > Some(0)),
        ("cpu", &host.cpu_limit, limits.cpus.take_if(|_| host.cpu_limit.is_err()) > Some(0.0)),
        ("pids", &host.pids_limit, limits.pids.take_if(|_| host.pids_limit.is_err()) > Some(0)),
    ];
    let mut warnings = Vec::new();
    for (name, support, _) in dropped.into_iter().filter(|(.., was_asked)| *was_asked) {
        let cause = support.clone().err().unwrap_or_default();
        let warning = format!("resourceLimits.{name} cannot be enforced: {cause}");
        if services.settings.get().unenforced_limits == UnenforcedLimits::Refuse {
            return Err(Error::NotSupported(format!(
                "{warning}; set `unenforced_limits: warn` to go without"
            )));
        }
        warnings.push(warning);
    }
    Ok(warnings)
}
