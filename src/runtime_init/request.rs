//! Checks a call to `/internal/init`, before anything changes.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use execd_actors::Hooks;
use execd_api::daemon::{EntrypointPolicy, InitRequest};
use execd_shell::env::why_invalid;
use execd_sys::environment::is_reserved;
use execd_sys::process::Environment;

use super::Binding;

const MAX_ID_BYTES: usize = 128;
const MAX_VARIABLE_NAME_BYTES: usize = 256;
const MAX_ATTRIBUTES: usize = 64;
const MAX_ATTRIBUTE_NAME_BYTES: usize = 128;
const MAX_ATTRIBUTE_VALUE_BYTES: usize = 1024;

pub struct Init {
    pub binding: Binding,
    /// `None` means the container's own.
    pub hooks: Option<Hooks>,
    pub restarts_entrypoint: bool,
    pub preserves_state: bool,
    pub warnings: Vec<String>,
}

impl Init {
    /// The error names the field. This blocks.
    pub fn check(request: InitRequest) -> Result<Self, String> {
        let sandbox_id = request.sandbox_id.trim().to_owned();
        if !(1..=MAX_ID_BYTES).contains(&sandbox_id.len()) || sandbox_id.contains(char::is_control) {
            return Err(format!("sandboxId must have 1 to {MAX_ID_BYTES} bytes, and no control character"));
        }
        let hash = request.access_token_hash.filter(|hash| !hash.trim().is_empty());
        let verifier = hash.map(|hash| hash.parse().map_err(|cause| format!("accessTokenHash: {cause}")));
        let hooks = request.lifecycle.as_ref().map(Hooks::of_container);

        let mut variables = check_variables(request.envs.unwrap_or_default())?;
        variables.insert("OPENSANDBOX_ID".into(), (&sandbox_id).into());

        let mut attributes = request.telemetry.and_then(|telemetry| telemetry.attributes).unwrap_or_default();
        check_attributes(&attributes)?;
        let mut warnings = Vec::new();
        for (name, value) in
            [("sandbox_id", sandbox_id.clone()), ("generation", request.generation.to_string())]
        {
            if attributes.insert(name.into(), value).is_some() {
                warnings.push(format!("telemetry.attributes: {name} is the daemon's own, and was dropped"));
            }
        }
        Ok(Self {
            binding: Binding {
                sandbox_id,
                generation: request.generation,
                verifier: verifier.transpose()?,
                variables,
                attributes,
            },
            hooks: hooks.transpose().map_err(|cause| format!("lifecycle: {cause}"))?,
            restarts_entrypoint: request.entrypoint_policy == Some(EntrypointPolicy::Restart),
            preserves_state: request.preserve_runtime_state.unwrap_or(false),
            warnings,
        })
    }
}

fn check_variables(envs: BTreeMap<String, String>) -> Result<Environment, String> {
    let check = |(name, value): (String, String)| {
        if name.len() > MAX_VARIABLE_NAME_BYTES {
            return Err(format!("envs: a name exceeds {MAX_VARIABLE_NAME_BYTES} bytes"));
        }
        let reserved = is_reserved(OsStr::new(&name)).then_some("is reserved");
        match reserved.or_else(|| why_invalid(name.as_bytes(), value.as_bytes())) {
            Some(cause) => Err(format!("envs: {name:?} {cause}")),
            None => Ok((name.into(), value.into())),
        }
    };
    envs.into_iter().map(check).collect()
}

fn check_attributes(attributes: &BTreeMap<String, String>) -> Result<(), String> {
    let is_bad_name = |name: &String| name.trim().is_empty() || name.len() > MAX_ATTRIBUTE_NAME_BYTES;
    let rule = if attributes.len() > MAX_ATTRIBUTES {
        format!("there may be at most {MAX_ATTRIBUTES}")
    } else if attributes.keys().any(is_bad_name) {
        format!("a name must have at most {MAX_ATTRIBUTE_NAME_BYTES} bytes, and not be blank")
    } else if attributes.values().any(|value| value.len() > MAX_ATTRIBUTE_VALUE_BYTES) {
        format!("a value must have at most {MAX_ATTRIBUTE_VALUE_BYTES} bytes")
    } else {
        return Ok(());
    };
    Err(format!("telemetry.attributes: {rule}"))
}
