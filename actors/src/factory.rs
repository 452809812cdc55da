//! Builds a session's sandbox in two steps, so that the pool can stop after either.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_bwrap::layer::Layer;
use execd_bwrap::{Access, Base, Cgroups, Host, Isolator, Layout, Sandbox, Seccomp, Upper};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use crate::shell::{Launcher, Shell, Snapshot};
use crate::store::{SessionDirectory, Store};
use crate::{EnvSpec, identity};

/// A layer in memory has this much room past its cap, so that going over can be told from filling it.
const MEMORY_SLACK_BYTES: u64 = 1 << 20;

/// All that the first step fixes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kind {
    pub base: Base,
    pub env: EnvSpec,
}

/// All that both steps fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blueprint {
    pub kind: Kind,
    pub layout: Layout,
    /// For each workspace, whether its layer is on disk.
    pub persist: Vec<bool>,
    pub layer_max_bytes: u64,
}

impl Blueprint {
    /// Where shells start, and relative paths too.
    pub fn workspace(&self) -> &Path {
        let mut paths = self.layout.workspaces.iter().map(|workspace| workspace.path.as_path());
        paths.find(|path| path.parent().is_some()).unwrap_or(Path::new("/"))
    }

    pub fn layers_in_memory(&self) -> Vec<usize> {
        let is_overlay = |index: &usize| self.layout.workspaces[*index].access == Access::CopyOnWrite;
        (0..self.persist.len()).filter(|index| is_overlay(index) && !self.persist[*index]).collect()
    }
}

/// A sandbox and its shell, with no workspace yet.
pub struct Bare {
    pub launcher: Arc<Launcher>,
    shell: Option<Shell>,
    pub epoch: u64,
}

/// A sandbox that lacks only its session.
pub struct Built {
    pub id: Uuid,
    pub launcher: Arc<Launcher>,
    /// It may still be on its way into the workspace.
    pub shell: Shell,
    pub snapshot: Option<Snapshot>,
    pub directory: Option<SessionDirectory>,
    /// For each workspace, its layer if that is on disk.
    pub layers: Vec<Option<Layer>>,
}

pub struct Factory {
    pub isolator: Arc<dyn Isolator>,
    pub seccomp: Seccomp,
    pub shell: PathBuf,
    pub host: Arc<Host>,
    pub cgroups: Arc<Cgroups>,
    pub store: Option<Arc<Store>>,
}

impl Factory {
    async fn sandbox(&self, kind: &Kind) -> io::Result<Bare> {
        let host = self.host.clone();
        let epoch = spawn_blocking(move || host.epoch()).await?;
        let sandbox = Sandbox::start(
            self.isolator.clone(),
            kind.base.clone(),
            self.seccomp.clone(),
            self.cgroups.clone(),
        )
        .await?;
        let env =
            identity::environment(std::env::vars_os(), &kind.env, kind.base.identity.uid, sandbox.home());
        Ok(Bare { launcher: Arc::new(Launcher::new(sandbox, self.shell.clone(), env)), shell: None, epoch })
    }

    pub async fn bare(&self, kind: &Kind) -> io::Result<Bare> {
        let bare = self.sandbox(kind).await?;
        Ok(Bare { shell: Some(bare.launcher.resume(Path::new("/"), None, false).await?), ..bare })
    }

    /// Finishes `bare`, or else starts from nothing.
    pub async fn build(&self, blueprint: &Arc<Blueprint>, bare: Option<Bare>) -> io::Result<Built> {
        let id = Uuid::new_v4();
        let bare = async {
            match bare {
                Some(bare) => Ok(bare),
                None => self.sandbox(&blueprint.kind).await,
            }
        };
        let (Bare { launcher, shell, .. }, (directory, layers)) =
            tokio::try_join!(bare, self.layers(id, blueprint))?;
        let in_memory =
            Upper::Memory { max_bytes: blueprint.layer_max_bytes.saturating_add(MEMORY_SLACK_BYTES) };
        let upper = |index: usize| {
            layers[index].as_ref().map_or(in_memory.clone(), |layer| Upper::Disk(layer.directory.clone()))
        };
        launcher.sandbox.attach(blueprint.layout.attachment(upper)).await?;

        let shell = match shell {
            Some(mut shell) => shell.enter_workspace(blueprint.workspace()).await.map(|()| shell)?,
            None => launcher.resume(blueprint.workspace(), None, false).await?,
        };
        Ok(Built { id, launcher, shell, snapshot: None, directory, layers })
    }

    async fn layers(
        &self,
        id: Uuid,
        blueprint: &Arc<Blueprint>,
    ) -> io::Result<(Option<SessionDirectory>, Vec<Option<Layer>>)> {
        if !blueprint.persist.contains(&true) {
            return Ok((None, vec![None; blueprint.persist.len()]));
        }
        let directory =
            self.store.as_ref().ok_or_else(|| io::Error::other("there is no state directory"))?.directory(id);
        let blueprint = blueprint.clone();
        spawn_blocking(move || {
            let Blueprint { layout, persist, .. } = &*blueprint;
            let create = |index| {
                Layer::create(directory.layer(index), &layout.workspaces[index].path, layout.covered(index))
            };
            let layers =
                persist.iter().enumerate().map(|(index, persist)| persist.then(|| create(index)).transpose());
            let layers = layers.collect::<io::Result<_>>()?;
            directory.prepare()?;
            Ok((Some(directory), layers))
        })
        .await?
    }
}
