//! What this daemon can do on this host, and why not the rest.

use std::sync::Arc;

use execd_actors::spec::{Defaults, RequestForm};
use execd_api::isolated::{
    Capabilities, LimitSupport, PersistSupport, Profile, Protection, ProtectionStatus, Strategy,
};
use hyper::StatusCode;
use warp::reply::Response;

use crate::App;
use crate::http::{Credential, json_reply};

pub fn get(app: Arc<App>) -> Response {
    let found = app.sessions.capabilities();
    let settings = &app.settings.get();
    let (isolator, version) = found.isolator.clone().unzip();
    let can_commit = found.persist.is_ok() && settings.allow_commit;
    let strategies = [Strategy::Overwrite, Strategy::SkipExisting, Strategy::FailOnConflict];
    let reply = Capabilities {
        available: found.available().is_ok(),
        isolator: isolator.map(Into::into),
        version,
        message: Some(found.shortcomings().join("; ")).filter(|message| !message.is_empty()),
        profiles: [Profile::Strict, Profile::Balanced]
            .into_iter()
            .chain(settings.allow_container_profile.then_some(Profile::Container))
            .collect(),
        setpriv_available: found.setpriv.is_ok(),
        userns_available: found.userns.is_ok(),
        setpriv_net_available: found.setpriv_net.is_ok(),
        userns_net_available: found.userns_net.is_ok(),
        identity_switch_available: found.identity_switch.is_ok(),
        overlay_available: found.overlay.is_ok(),
        share_net_overridable: found.setpriv_net.is_ok() || found.userns_net.is_ok(),
        diff_supported: found.persist.is_ok(),
        commit_supported: can_commit,
        commit_strategies: if can_commit { strategies.into() } else { Vec::new() },
        container_users: Some(match app.sessions.container_users() {
            Ok(()) => Protection { message: None, state: ProtectionStatus::Active },
            Err(cause) => Protection { message: Some(cause.into()), state: ProtectionStatus::Unsupported },
        }),
        changes_supported: found.overlay.is_ok(),
        patch_supported: found.persist.is_ok(),
        reset_supported: found.overlay.is_ok(),
        checkpoint_supported: found.persist.is_ok(),
        fork_supported: found.persist.is_ok(),
        watch_supported: found.overlay.is_ok(),
        network_supported: found.network.is_ok(),
        one_shot_supported: found.available().is_ok(),
        max_checkpoints: settings.max_checkpoints,
        allowed_workspaces: settings
            .allowed_workspaces
            .as_deref()
            .map_or_else(|| vec!["/".into()], <[_]>::to_vec),
        allowed_extra_writable_prefixes: settings.allowed_writable.to_vec(),
        seccomp_profile_sha256: found.seccomp_profile_sha256.clone().unwrap_or_default(),
        persist: PersistSupport {
            available: found.persist.is_ok(),
            message: found.persist.clone().err(),
            max_size_bytes_default: Defaults::new(RequestForm::Nested, Profile::Strict, settings)
                .layer_max_bytes,
            max_size_bytes_limit: settings.upper_max_bytes.0,
            retain_seconds_default: settings.retain.0.as_secs(),
        },
        limits: LimitSupport {
            memory_bytes: found.memory_limit.is_ok(),
            cpus: found.cpu_limit.is_ok(),
            pids: found.pids_limit.is_ok(),
        },
        session_guard: match (Credential::in_force(settings), app.sessions.peers().support()) {
            (Some(_), _) | (_, Ok(())) => Protection { message: None, state: ProtectionStatus::Active },
            (None, Err(cause)) => Protection {
                message: Some(format!("{cause}; set an access token")),
                state: ProtectionStatus::Unsupported,
            },
        },
        hardening: app.hardening.report(),
    };
    json_reply(StatusCode::OK, &reply)
}
