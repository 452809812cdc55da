//! Turns a session's spec into the settings and the mounts of its sandbox.

use std::io;
use std::path::PathBuf;

use execd_bwrap::{Access, HostView, Policy, SandboxConfig, Workspace};
use execd_conf::{Profile, WorkspaceMode};
use execd_sys::fs::lookup;

use crate::error::Error;
use crate::pool::{ImagePlan, SandboxKey, SessionPlan, SnapshotPlan, image_config, sandbox_config};
use crate::session::Shared;
use crate::spec::{EnvSpec, SessionSpec, caches};

/// Checks a request against the host and the allowlists. `own_layers` is as for `ImagePlan::new`.
/// This blocks only through `lookup`.
pub fn plan(
    shared: &Shared,
    host: &HostView,
    spec: &SessionSpec,
    own_layers: &[PathBuf],
) -> Result<SessionPlan, Error> {
    let settings = &shared.settings.get();
    let (image, usual) = match &spec.image {
        Some(image) => {
            let store = shared.store().ok_or_else(|| io::Error::other("there is no state directory"))?;
            let image = image.stored().ok_or_else(|| io::Error::other("the session's image is missing"))?;
            let (plan, user) = ImagePlan::new(&store, spec, image, own_layers)?;
            (Some(plan), image_config(settings, user, spec.uid_mode, spec.limits))
        }
        None => (None, sandbox_config(settings, spec.uid, spec.gid, spec.uid_mode, spec.limits)),
    };
    let mut sandbox_config =
        SandboxConfig { share_net: spec.share_net, share_tmp: spec.profile == Profile::Balanced, ..usual };
    sandbox_config.name_server = spec.network.as_ref().map(|_| execd_network::NAME_SERVER);
    if spec.profile == Profile::Container {
        super::container::configure(&mut sandbox_config, spec, settings)?;
    }
    let access = |mode| match mode {
        WorkspaceMode::Rw => Access::ReadWrite,
        WorkspaceMode::Overlay => Access::CopyOnWrite,
        WorkspaceMode::Ro => Access::ReadOnly,
    };
    let workspaces: Vec<_> = spec
        .mounts
        .iter()
        .enumerate()
        .map(|(index, mount)| Workspace {
            path: mount.path.clone(),
            access: if spec.is_stored(index) { Access::Stored } else { access(mount.mode) },
            map_owner: mount.map_owner,
        })
        .collect();
    let binds: Vec<_> = spec.host_binds().map(|(bind, _)| bind).collect();
    let hidden = [&settings.tenant_roots[..], &spec.hide].concat();
    let volumes = shared.store().map(|store| store.volumes());
    let policy = Policy {
        volumes: volumes.as_deref(),
        workspaces: settings.allowed_workspaces.as_deref(),
        writable: &settings.allowed_writable,
        hidden: &hidden,
    };
    let mut layout = host.lay_out(&policy, &sandbox_config, &workspaces, &binds)?;
    let snapshot = SnapshotPlan::of(spec)?;
    for (index, _) in spec.mounts.iter().enumerate().filter(|(_, mount)| mount.map_owner) {
        if let Some([top, ..]) = snapshot.as_ref().and_then(|snapshot| snapshot.directories(index)) {
            layout.map_stored_owner(index, &lookup::metadata(top)?, &sandbox_config);
        }
    }
    let is_hosts_root = || execd_sys::fs::may_mount() && execd_sys::user_namespace::is_initial();
    if let Some(path) = layout.first_mapped().filter(|_| !is_hosts_root()) {
        return Err(Error::NotSupported(format!(
            "map_owner is unavailable for {path:?}, which has another owner: the daemon is not root with \
             CAP_SYS_ADMIN on the host"
        )));
    }
    let key = if image.is_some() {
        layout.hide_in_image(&spec.hide);
        // The variables are in the image's plan, so that one warm sandbox serves every image.
        SandboxKey { sandbox_config, env: EnvSpec::default(), moves_cache: false, in_repository: false }
    } else {
        let caches = caches::to_overlay(&sandbox_config, &spec.env);
        let in_repository = host.imply(&mut layout, &policy, &sandbox_config, &caches);
        let moves_cache = caches::must_move_to_home(&sandbox_config, &spec.env, Some(&layout));
        SandboxKey { sandbox_config, env: spec.env.clone(), moves_cache, in_repository }
    };
    Ok(SessionPlan {
        layout,
        key,
        lazy_shell: spec.lazy_shell || image.as_ref().is_some_and(|image| image.shell.is_none()),
        image,
        snapshot,
        persist: spec.mounts.iter().map(|mount| mount.persist).collect(),
        layer_max_bytes: spec.layer_max_bytes,
    })
}
