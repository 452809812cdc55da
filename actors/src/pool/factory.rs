//! Builds a session's sandbox in two steps, so that the pool can stop after either.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use execd_bwrap::{
    Access, Cgroups, Host, Isolator, Layout, Mount, MountPlan, Root, Sandbox, SandboxConfig, is_path_conflict,
};
use execd_layers::{Layer, Stored, UpperLocation};
use execd_network::RelaySockets;
use execd_shell::{Launcher, SavedState, Shell};
use execd_sys::process::Seccomp;
use rustix::io::Errno;
use tokio::task::block_in_place;
use uuid::Uuid;

use super::checkpoint::Checkpoint;
use super::image::ImagePlan;
use super::key::SandboxKey;
use super::snapshot::SnapshotPlan;
use crate::error::Error;
use crate::store::{Manifest, SessionDirectory, Store, StoreSlot};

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
    pub image: Option<ImagePlan>,
    pub snapshot: Option<SnapshotPlan>,
    /// Whether the main shell starts only when a run needs it.
    pub lazy_shell: bool,
}

impl SessionPlan {
    /// Whether its sandboxes keep an image or a snapshot in the store.
    pub fn uses_store(&self) -> bool {
        self.image.is_some() || self.snapshot.is_some()
    }

    /// Where shells start, and relative paths too.
    pub fn workspace(&self) -> &Path {
        let mut paths = self.layout.workspaces.iter().map(|workspace| workspace.path.as_path());
        let of_image = self.image.as_ref().map(|image| image.directory.as_path());
        paths.find(|path| path.parent().is_some()).or(of_image).unwrap_or(Path::new("/"))
    }

    /// What the overlay at `index` lies on, which is the snapshot's or else the image. This blocks.
    fn stored_layers(&self, store: &Store, index: usize) -> io::Result<Stored> {
        match self.snapshot.as_ref().map(|snapshot| snapshot.layers(store, index)).transpose()?.flatten() {
            Some(layers) => Ok(layers),
            None => self.image.as_ref().expect("only a snapshot or an image has stored layers").layers(store),
        }
    }

    /// The mount at `index`, with this layer.
    pub fn mount(&self, index: usize, layer: &Layer) -> Mount {
        self.layout.mount(index, || layer.layers())
    }
}

/// What a fork starts with.
#[derive(Clone, Copy)]
pub struct Fork<'a> {
    pub checkpoint: &'a Checkpoint,
    /// A fork starts with changes that a crash could lose, so this is written with its layers.
    pub manifest: &'a Manifest,
}

/// A sandbox with no workspace yet.
pub struct WarmSandbox {
    started: Started,
    relay: Option<RelaySockets>,
}

#[allow(clippy::large_enum_variant, reason = "the pool boxes the whole sandbox")]
enum Started {
    WithShell(Arc<Launcher>, Shell),
    /// Its shell and variables may depend on an image that it has yet to mount.
    Bare(Sandbox),
}

impl WarmSandbox {
    pub fn sandbox(&self) -> &Sandbox {
        match &self.started {
            Started::WithShell(launcher, _) => launcher.executor(),
            Started::Bare(sandbox) => sandbox,
        }
    }
}

/// A sandbox that lacks only its session.
pub struct ReadySandbox {
    pub id: Uuid,
    /// The generation of `host_writes` before its overlays were mounted.
    pub generation: u64,
    pub launcher: Arc<Launcher>,
    /// It may still be starting, or on its way into the workspace. A lazy one is absent.
    pub shell: Option<Shell>,
    pub saved_state: Option<SavedState>,
    pub directory: Option<SessionDirectory>,
    /// For each workspace, its layer if it is an overlay.
    pub layers: Vec<Option<Layer>>,
    /// For a session with a `network`. They serve any policy, so that is no part of the pool's keys.
    pub relay: Option<RelaySockets>,
}

impl ReadySandbox {
    pub fn is_usable(&self) -> bool {
        self.shell.as_ref().map_or_else(|| self.launcher.executor().is_alive(), Shell::is_ready)
    }

    /// Its directory is named after the id, and mounted overlays follow a rename. This blocks.
    pub fn set_id(&mut self, id: Uuid) -> io::Result<()> {
        if let Some(directory) = &mut self.directory {
            directory.rename(id)?;
            for (index, layer) in self.layers.iter_mut().enumerate() {
                if let Some(Layer { upper: UpperLocation::Disk(path), .. }) = layer {
                    *path = directory.layer(index);
                }
            }
        }
        self.id = id;
        Ok(())
    }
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
    async fn sandbox(
        &self,
        config: &SandboxConfig,
        epoch: u64,
    ) -> io::Result<(Sandbox, Option<RelaySockets>)> {
        let (isolator, seccomp) = match config.container {
            true => (&self.container_isolator, &self.container_seccomp),
            false => (&self.isolator, &self.seccomp),
        };
        let sandbox = Sandbox::start(
            isolator.clone(),
            config.clone(),
            seccomp.clone(),
            self.cgroups.clone(),
            self.host.clone(),
            epoch,
            self.store.get().map(|store| store.layer_store.clone()),
        )
        .await?;
        let relay = match config.name_server {
            Some(_) => Some(RelaySockets::open(&sandbox).await?),
            None => None,
        };
        Ok((sandbox, relay))
    }

    fn launcher(&self, sandbox: Sandbox, key: &SandboxKey, image: Option<&ImagePlan>) -> Arc<Launcher> {
        if let Some(ImagePlan { shell, env, .. }) = image {
            // A session on an image with no shell can still be given one.
            let shell = shell.clone().unwrap_or_else(|| "/bin/sh".into());
            return Arc::new(Launcher::new(sandbox, shell, env.clone()));
        }
        let env = super::variables::for_key(key, sandbox.home());
        Arc::new(Launcher::new(sandbox, self.shell.clone(), env))
    }

    pub async fn warm(&self, key: &SandboxKey) -> io::Result<WarmSandbox> {
        let (sandbox, relay) = self.sandbox(&key.sandbox_config, 0).await?;
        if key.sandbox_config.root == Root::Image {
            return Ok(WarmSandbox { started: Started::Bare(sandbox), relay });
        }
        let launcher = self.launcher(sandbox, key, None);
        let shell = launcher.resume(Path::new("/"), None, false).await?;
        Ok(WarmSandbox { started: Started::WithShell(launcher, shell), relay })
    }

    /// Finishes `warm`, or else starts from nothing.
    pub async fn build(
        &self,
        plan: &Arc<SessionPlan>,
        warm: Option<WarmSandbox>,
        fork: Option<Fork<'_>>,
    ) -> Result<ReadySandbox, Error> {
        let id = Uuid::new_v4();
        let generation = crate::host_writes::generation();
        let warm = async {
            match warm {
                Some(warm) => Ok(warm),
                None => {
                    let (sandbox, relay) = self.sandbox(&plan.key.sandbox_config, plan.layout.epoch).await?;
                    Ok(WarmSandbox { started: Started::Bare(sandbox), relay })
                }
            }
        };
        let layers = async { block_in_place(|| self.layers(id, plan, fork)) };
        let (WarmSandbox { started, relay }, (directory, mut layers)) =
            tokio::try_join!(biased; warm, layers)?;
        let (launcher, shell) = match started {
            Started::WithShell(launcher, shell) => (launcher, Some(shell)),
            Started::Bare(sandbox) => (self.launcher(sandbox, &plan.key, plan.image.as_ref()), None),
        };
        for layer in layers.iter_mut().flatten() {
            if let UpperLocation::Memory { owner, .. } = &mut layer.upper {
                *owner = Arc::<Sandbox>::downgrade(launcher.executor());
            }
        }
        let layers_of = |index: usize| layers[index].as_ref().expect("each overlay has a layer").layers();
        // A fork has its parent's directories, unless that has removed them. Only its user may be new.
        let directories = plan.image.iter().flat_map(|image| &image.new_directories);
        let directories = directories.filter(|new| fork.is_none() || new.is_owned).cloned().collect();
        let mount_plan = MountPlan { directories, ..plan.layout.mount_plan(layers_of) };
        let attach = async {
            launcher.executor().attach(mount_plan).await.map_err(|error| match plan.image {
                Some(_) if is_path_conflict(&error) => Error::Invalid(error.to_string()),
                _ => error.into(),
            })
        };

        let workspace = plan.workspace();
        let saved_state = match (fork, plan.snapshot.as_ref().zip(self.store.get())) {
            (Some(fork), _) => fork.checkpoint.saved_state.as_ref().map(|state| launcher.adopt(state)),
            (None, Some((snapshot, store))) => block_in_place(|| snapshot.saved_state(store, &launcher))?,
            (None, None) => None,
        };
        let shell = match shell {
            Some(mut shell) => {
                attach.await?;
                shell.enter_workspace(workspace, saved_state.as_ref()).await?;
                Some(shell)
            }
            None if plan.lazy_shell => attach.await.map(|()| None)?,
            // Init handles requests in order, and starts nothing after a failed attach.
            None => {
                let start = launcher.start(workspace, saved_state.as_ref(), false);
                let (attached, started) = tokio::join!(biased; attach, start);
                attached?;
                Some(started.map_err(|error| refuse_shell(plan, error))?)
            }
        };
        Ok(ReadySandbox { id, generation, launcher, shell, saved_state, directory, layers, relay })
    }

    fn layers(
        &self,
        id: Uuid,
        plan: &SessionPlan,
        fork: Option<Fork<'_>>,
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
            layers.push(match fork.and_then(|fork| fork.checkpoint.layer_snapshots[index].as_ref()) {
                _ if !workspace.access.is_overlay() => None,
                Some(layers) => Some(layers.fork(upper, &workspace.path, &store()?.layer_store)?),
                None if workspace.access == Access::Stored => {
                    let stored = plan.stored_layers(store()?, index)?;
                    Some(Layer::create_on(upper, &workspace.path, stored, layout.covered(index))?)
                }
                None => Some(Layer::create(upper, &workspace.path, layout.covered(index))?),
            });
        }
        if let Some(directory) = &directory {
            directory.prepare(fork.map(|fork| fork.manifest))?;
        }
        Ok((directory, layers))
    }
}

/// An image's shell may be built for another machine, or lack its loader.
fn refuse_shell(plan: &SessionPlan, error: io::Error) -> Error {
    let errno = execd_sys::Failure::from(&error).errno.map(Errno::from_raw_os_error);
    match errno {
        Some(Errno::NOENT | Errno::NOEXEC | Errno::ACCESS | Errno::LOOP) if plan.image.is_some() => {
            Error::Invalid(format!("the image's shell does not run: {error}"))
        }
        _ => error.into(),
    }
}
