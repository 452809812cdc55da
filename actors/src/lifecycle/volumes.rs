//! Volumes: binds of the host's directories, and named directories that the daemon keeps.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{io, iter};

use execd_api::isolated::{BindSpec, MAX_BINDS};
use execd_api::lifecycle::{NamedVolume, Volume};
use execd_sys::fd::fd_path;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::services::Services;
use crate::error::Error;

/// As in Kubernetes.
const MAX_NAME_BYTES: usize = 253;
/// An image may run as any user. The state directory keeps the host's users out.
const DIRECTORY_MODE: u32 = 0o777;
/// Beside the volumes, it has an empty file for each that goes with its last sandbox. No claim has this name.
const TEMPORARY: &str = ".temporary";

/// The named volumes in use, by their directories. It is locked while one is made or removed, so only on
/// blocking threads.
#[derive(Default)]
pub struct Volumes(Mutex<HashMap<PathBuf, Weak<Claim>>>);

/// Shared by the sandboxes that mount a named volume.
pub struct Claim {
    volumes: Arc<Volumes>,
    directory: PathBuf,
    is_temporary: bool,
}

/// The checked volumes of one request.
pub struct Mounts {
    volumes: Arc<Volumes>,
    binds: Vec<BindSpec>,
    /// Each with its directory and the `subPath` in it.
    named: Vec<(NamedVolume, PathBuf, PathBuf)>,
}

impl Volumes {
    pub fn check(self: &Arc<Self>, given: Vec<Volume>, services: &Services) -> Result<Mounts, Error> {
        if given.len() > MAX_BINDS {
            return Err(Error::Invalid(format!("a sandbox takes at most {MAX_BINDS} volumes")));
        }
        let mut mounts = Mounts { volumes: self.clone(), binds: Vec::new(), named: Vec::new() };
        let mut names = HashSet::new();
        for Volume { name, mount_path, read_only, sub_path, host, pvc, ossfs } in given {
            let invalid = |cause: &str| Error::Invalid(format!("volume {name:?}: {cause}"));
            let sub_path = sub_path.unwrap_or_default();
            if !sub_path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(invalid("subPath must be relative, and have no `..`"));
            }
            if !names.insert(name.clone()) {
                return Err(invalid("its name is given twice"));
            }
            let directory = match (host, pvc, ossfs) {
                (_, _, Some(_)) => return Err(invalid("ossfs is not supported")),
                (Some(host), None, _) => host.path,
                (None, Some(named), _) => {
                    check_named(&named).map_err(invalid)?;
                    let store = services.sessions.shared.store();
                    let store =
                        store.ok_or_else(|| invalid("it lies in upper_root, which cannot be used"))?;
                    let directory = store.volumes().join(&named.claim_name);
                    mounts.named.push((named, directory.clone(), sub_path.clone()));
                    directory
                }
                _ => return Err(invalid("give exactly one of host and pvc")),
            };
            let source = directory.join(sub_path).components().collect();
            mounts.binds.push(BindSpec { source, dest: Some(mount_path), readonly: read_only });
        }
        Ok(mounts)
    }

    /// This blocks.
    fn claim(
        self: &Arc<Self>,
        named: &NamedVolume,
        directory: &Path,
        sub_path: &Path,
    ) -> io::Result<Arc<Claim>> {
        let mut in_use = self.0.lock();
        let claim = match in_use.get(directory).and_then(Weak::upgrade) {
            Some(claim) => claim,
            None => {
                let is_new = !directory.try_exists()?;
                if is_new && named.create_if_not_exists == Some(false) {
                    return Err(io::Error::other("it does not exist, and createIfNotExists is false"));
                }
                let is_temporary = is_new && named.delete_on_sandbox_termination == Some(true);
                if is_temporary {
                    let marker = marker_of(directory);
                    marker.parent().map(fs::create_dir_all).transpose()?;
                    fs::write(marker, "")?;
                }
                Arc::new(Claim { volumes: self.clone(), directory: directory.into(), is_temporary })
            }
        };
        in_use.insert(directory.into(), Arc::downgrade(&claim));
        for path in
            iter::once(directory.into()).chain([directory.join(sub_path)]).filter(|path| !path.exists())
        {
            // This follows no symlink that a sandbox has left in the volume.
            let made = execd_layers::open_or_create(&path)?;
            fs::set_permissions(fd_path(&made), Permissions::from_mode(DIRECTORY_MODE))?;
        }
        Ok(claim)
    }
}

fn marker_of(volume: &Path) -> PathBuf {
    volume.with_file_name(TEMPORARY).join(volume.file_name().unwrap_or_default())
}

/// Removes a temporary volume. This blocks.
fn remove(volume: &Path) {
    if let Err(error) = execd_layers::remove_tree(volume).and_then(|()| fs::remove_file(marker_of(volume))) {
        tracing::warn!(%error, ?volume, "a volume stays until the next start");
    }
}

/// Removes the temporary volumes that an earlier daemon's sandboxes left in `directory`. This blocks.
pub fn remove_temporary(directory: &Path) {
    for marker in fs::read_dir(directory.join(TEMPORARY)).into_iter().flatten().flatten() {
        remove(&directory.join(marker.file_name()));
    }
}

fn check_named(named: &NamedVolume) -> Result<(), &'static str> {
    let name = &named.claim_name;
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_plain || name.len() > MAX_NAME_BYTES || !name.starts_with(char::is_alphanumeric) {
        return Err(
            "claimName takes up to 253 letters, digits, `-`, `_` and `.`, and begins with a letter or digit",
        );
    }
    match (&named.storage, &named.storage_class) {
        (Some(_), _) => Err("pvc.storage is not supported: a volume's size has no limit"),
        (_, Some(_)) => Err("pvc.storageClass is not supported"),
        _ => Ok(()),
    }
}

impl Mounts {
    pub fn binds(&self) -> Vec<BindSpec> {
        self.binds.clone()
    }

    /// Makes the named volumes that are missing.
    pub async fn claim(self) -> Result<Vec<Arc<Claim>>, Error> {
        if self.named.is_empty() {
            return Ok(Vec::new());
        }
        let claim_all = move || {
            let claim = |(named, directory, sub_path): &(NamedVolume, PathBuf, PathBuf)| {
                let refuse =
                    |error| Error::Invalid(format!("pvc {:?} cannot be used: {error}", named.claim_name));
                self.volumes.claim(named, directory, sub_path).map_err(refuse)
            };
            self.named.iter().map(claim).collect()
        };
        spawn_blocking(claim_all).await?
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Ok(runtime) = Handle::try_current() else { return };
        let (volumes, is_temporary) = (self.volumes.clone(), self.is_temporary);
        let directory = std::mem::take(&mut self.directory);
        runtime.spawn_blocking(move || {
            let mut in_use = volumes.0.lock();
            // Another sandbox may have claimed it since.
            if in_use.get(&directory).is_some_and(|claim| claim.strong_count() > 0) {
                return;
            }
            in_use.remove(&directory);
            if is_temporary {
                remove(&directory);
            }
        });
    }
}
