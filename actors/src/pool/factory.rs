//! Builds a session's sandbox in two steps, so that the pool can stop after either.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use execd_bwrap::{Access, Cgroups, Host, Isolator, Layout, Mount, Root, Sandbox};
use execd_layers::{Layer, UpperLocation};
use execd_network::RelaySockets;
use execd_shell::{Launcher, SavedState, Shell};
use execd_sys::process::Seccomp;
use tokio::task::block_in_place;
use uuid::Uuid;

use super::checkpoint::Checkpoint;
use super::key::SandboxKey;
use crate::error::Error;
use crate::spec::{caches, identity};
use crate::store::{SessionDirectory, StoreSlot};

/// A layer in memory has this much room past its cap, so that going over can be told from filling it.
const MEMORY_SLACK_BYTES: u64 = 1 << 20;

/// The settings and the mounts of a session. The key of the pool's ready sandboxes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionPlan {
    pub key: SandboxKey,
    pub layout: Layout,
    /// For each workspace, whether its layer is on disk.
    pub persist: Vec<bool>,
    pub layer_max_bytes: u64,
}

impl SessionPlan {
    /// Where shells start, and relative paths too.
    pub fn workspace(&self) -> &Path {
        let mut paths = self.layout.workspaces.iter().map(|workspace| workspace.path.as_path());
        paths.find(|path| path.parent().is_some()).unwrap_or(Path::new("/"))
    }

    /// The mount at `index`, with this layer.
    pub fn mount(&self, index: usize, layer: &Layer) -> Mount {
        self.layout.mount(index, || layer.layers())
    }
}

/// A sandbox and its shell, with no workspace yet.
pub struct WarmSandbox {
    pub launcher: Arc<Launcher>,
    shell: Option<Shell>,
    relay: Option<RelaySockets>,
}

/// A sandbox that lacks only its session.
pub struct ReadySandbox {
    pub id: Uuid,
    /// The generation of `host_writes` before its overlays were mounted.
    pub generation: u64,
    pub launcher: Arc<Launcher>,
    /// It may still be starting, or on its way into the workspace.
    pub shell: Shell,
    pub saved_state: Option<SavedState>,
    pub directory: Option<SessionDirectory>,
    /// For each workspace, its layer if it is an overlay.
    pub layers: Vec<Option<Layer>>,
    /// For a session with a `network`. They serve any policy, so that is no part of the pool's keys.
    pub relay: Option<RelaySockets>,
}

pub struct Factory {
    pub isolator: Arc<dyn Isolator>,
    pub seccomp: Seccomp,
    /// These take their place in the container profile.
    pub container_isolator: Arc<dyn Isolator>,
    pub container_seccomp: Seccomp,
    /// What `Root::Host.find_shell` found when the daemon started.
    pub shell: PathBuf,
    pub host: Arc<Host>,
    pub cgroups: Arc<Cgroups>,
    pub store: StoreSlot,
}

impl Factory {
    fn shell_in(&self, root: &Root) -> &Path {
        match root {
            Root::Host => &self.shell,
            Root::Image => Path::new("/bin/sh"),
        }
    }

    async fn sandbox(&self, key: &SandboxKey) -> io::Result<WarmSandbox> {
        let shell = self.shell_in(&key.sandbox_config.root);
        let (isolator, seccomp) = match key.sandbox_config.container {
            true => (&self.container_isolator, &self.container_seccomp),
            false => (&self.isolator, &self.seccomp),
        };
        let sandbox = Sandbox::start(
            isolator.clone(),
            key.sandbox_config.clone(),
            seccomp.clone(),
            self.cgroups.clone(),
            self.host.clone(),
        )
        .await?;
        let mut env = identity::environment(
            std::env::vars_os(),
            &key.env,
            key.sandbox_config.identity.uid,
            sandbox.home(),
        );
        if key.in_repository {
            // The workspace is a mount, and git would look no further than its top.
            env.push(("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into()));
        }
        if key.moves_cache {
            caches::move_to_home(&mut env, sandbox.home());
        }
        let relay = match key.sandbox_config.name_server {
            Some(_) => Some(RelaySockets::open(&sandbox).await?),
            None => None,
        };
        Ok(WarmSandbox { launcher: Arc::new(Launcher::new(sandbox, shell.into(), env)), shell: None, relay })
    }

    pub async fn warm(&self, key: &SandboxKey) -> io::Result<WarmSandbox> {
        let warm = self.sandbox(key).await?;
        Ok(WarmSandbox { shell: Some(warm.launcher.resume(Path::new("/"), None, false).await?), ..warm })
    }

    /// Finishes `warm`, or else starts from nothing. A fork has a `parent`.
    pub async fn build(
        &self,
        plan: &Arc<SessionPlan>,
        warm: Option<WarmSandbox>,
        parent: Option<&Arc<Checkpoint>>,
    ) -> Result<ReadySandbox, Error> {
        let id = Uuid::new_v4();
        let generation = crate::host_writes::generation();
        let warm = async {
            match warm {
                Some(warm) => Ok(warm),
                None => Ok(self.sandbox(&plan.key).await?),
            }
        };
        let layers = async { block_in_place(|| self.layers(id, plan, parent)) };
        let (WarmSandbox { launcher, shell, relay }, (directory, mut layers)) =
            tokio::try_join!(biased; warm, layers)?;
        for layer in layers.iter_mut().flatten() {
            if let UpperLocation::Memory { owner, .. } = &mut layer.upper {
                *owner = Arc::<Sandbox>::downgrade(launcher.executor());
            }
        }
        let layers_of = |index: usize| layers[index].as_ref().expect("each overlay has a layer").layers();
        let attach = launcher.executor().attach(plan.layout.mount_plan(layers_of));

        let workspace = plan.workspace();
        let saved_state =
            parent.and_then(|parent| parent.saved_state.as_ref()).map(|state| launcher.adopt(state));
        let shell = match shell {
            Some(mut shell) => {
                attach.await?;
                shell.enter_workspace(workspace, saved_state.as_ref()).await.map(|()| shell)?
            }
            // Init handles requests in order, and starts nothing after a failed attach.
            None => {
                tokio::try_join!(biased; attach, launcher.start(workspace, saved_state.as_ref(), false))?.1
            }
        };
        Ok(ReadySandbox { id, generation, launcher, shell, saved_state, directory, layers, relay })
    }

    fn layers(
        &self,
        id: Uuid,
        plan: &SessionPlan,
        parent: Option<&Arc<Checkpoint>>,
    ) -> Result<(Option<SessionDirectory>, Vec<Option<Layer>>), Error> {
        let SessionPlan { layout, persist, layer_max_bytes, .. } = plan;
        let store = || self.store.get().ok_or_else(|| io::Error::other("there is no state directory"));
        let directory =
            persist.contains(&true).then(|| store().map(|store| store.directory(id))).transpose()?;
        let mut layers = Vec::new();
        for (index, workspace) in layout.workspaces.iter().enumerate() {
            let max_bytes = layer_max_bytes.saturating_add(MEMORY_SLACK_BYTES);
            let upper = match directory.as_ref().filter(|_| persist[index]) {
                Some(directory) => UpperLocation::Disk(directory.layer(index)),
                None => UpperLocation::Memory { max_bytes, owner: Weak::<Sandbox>::new(), index },
            };
            layers.push(match parent.and_then(|parent| parent.layer_snapshots[index].as_ref()) {
                _ if workspace.access != Access::CopyOnWrite => None,
                Some(layers) => Some(layers.fork(upper, &workspace.path, &store()?.layer_store)?),
                None => Some(Layer::create(upper, &workspace.path, layout.covered(index))?),
            });
        }
        directory.iter().try_for_each(SessionDirectory::prepare)?;
        Ok((directory, layers))
    }
}
