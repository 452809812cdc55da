//! The stored images as requests see them: which may be used, and how they come and go.

mod metrics;
mod transfer;

use std::collections::HashMap;
use std::io::{Read, Write};
use std::sync::Arc;

use execd_api::images::RegistryAuth;
use execd_budget::{IMAGE_TRANSFERS, Reservation};
use execd_conf::Settings;
use execd_images::registry::{self, Credentials, ErrorKind, Registries, RegistryError};
use execd_images::{Export, Image, ImageError, Listed, Reference, Store};
use parking_lot::Mutex;
use prometheus::proto::MetricFamily;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

pub use self::transfer::Transfer;
use self::transfer::Transferred;
use crate::error::Error;
use crate::metrics::Timer;
use crate::session::Shared;

/// Only callers with the same credentials share a pull, so that a wrong password fails nobody else.
type PullKey = (String, Option<Credentials>);
type Pulls = Arc<Mutex<HashMap<PullKey, Transfer>>>;

pub struct Images {
    shared: Arc<Shared>,
    registries: Arc<Registries>,
    pulls: Pulls,
    /// Each load unpacks a layer, with the memory and the threads that a pulled one takes.
    loads: Arc<Semaphore>,
}

/// An image that is ready to be written as an OCI archive.
pub struct Archive {
    export: Export,
    name: Option<String>,
    timer: Timer,
    _image: Arc<Image>,
    _slot: Reservation,
}

/// Takes a pull off the list when it ends, even by a panic.
struct Listing {
    pulls: Pulls,
    key: PullKey,
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.pulls.lock().remove(&self.key);
    }
}

fn credentials(auth: Option<&RegistryAuth>) -> Option<Credentials> {
    // Clients that always send the object leave it empty for a public image.
    let auth = auth.filter(|auth| **auth != RegistryAuth::default())?;
    Some(Credentials::Password { username: auth.username.clone(), password: auth.password.clone() })
}

fn parse(uri: &str) -> Result<Reference, Error> {
    uri.parse().map_err(|error: ImageError| Error::Invalid(error.to_string()))
}

fn check_allowed(reference: &Reference, settings: &Settings) -> Result<(), RegistryError> {
    match &settings.allowed_images {
        Some(patterns) if !patterns.iter().any(|pattern| reference.matches(pattern)) => {
            Err(RegistryError::new(ErrorKind::Forbidden, format!("{reference} is not in allowed_images")))
        }
        _ => Ok(()),
    }
}

impl Images {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self {
            registries: Registries::new(shared.settings.clone()).into(),
            pulls: Pulls::default(),
            loads: Semaphore::new(shared.settings.get().max_layer_transfers.min(Semaphore::MAX_PERMITS))
                .into(),
            shared,
        }
    }

    pub(crate) fn store(&self) -> Result<Arc<Store>, Error> {
        let store = self.shared.store().map(|state| state.images.clone());
        store.ok_or_else(|| Error::NotSupported("images lie in upper_root, which cannot be used".into()))
    }

    /// Reads `uri`, and checks it against `allowed_images`.
    pub fn allowed(&self, uri: &str) -> Result<Reference, Error> {
        let reference = parse(uri)?;
        check_allowed(&reference, &self.shared.settings.get())?;
        Ok(reference)
    }

    /// The stored image of this name. If there is none it is pulled, and that goes on if the caller leaves.
    pub async fn ensure(&self, uri: &str, auth: Option<&RegistryAuth>) -> Result<Arc<Image>, Error> {
        let reference = self.allowed(uri)?;
        let store = self.store()?;
        let mut pull = {
            // With the list locked, no pull can leave it between the two looks.
            let mut pulls = self.pulls.lock();
            if let Some(image) = store.find(&reference.to_string()) {
                return Ok(image);
            }
            self.join_pull(&mut pulls, store, reference, auth)?
        };
        Ok(pull.outcome().await?.image)
    }

    /// Asks the registry what `uri` names now, even if an image of that name is stored.
    pub fn pull(&self, uri: &str, auth: Option<&RegistryAuth>) -> Result<Transfer, Error> {
        let reference = self.allowed(uri)?;
        self.join_pull(&mut self.pulls.lock(), self.store()?, reference, auth)
    }

    fn join_pull(
        &self,
        pulls: &mut HashMap<PullKey, Transfer>,
        store: Arc<Store>,
        reference: Reference,
        auth: Option<&RegistryAuth>,
    ) -> Result<Transfer, Error> {
        let key = (reference.to_string(), credentials(auth));
        if let Some(pull) = pulls.get(&key) {
            return Ok(pull.clone());
        }
        registry::check_pull(&reference, &self.shared.settings.get())?;
        let slot = IMAGE_TRANSFERS.try_reserve(1)?;
        let registries = self.registries.clone();
        let list = self.pulls.clone();
        let own_key = key.clone();
        // The copy in the list keeps the transfer going when every caller has left.
        let pull = Transfer::start("pull", key.0.clone(), slot, |progress| async move {
            let listing = Listing { pulls: list, key: own_key };
            let (_, credentials) = &listing.key;
            let image = registries.pull(&store, &reference, credentials.as_ref(), &progress).await?;
            let digest = image.digest().map(ToString::to_string).unwrap_or_default();
            Ok(Transferred { digest, image })
        });
        pulls.insert(key, pull.clone());
        Ok(pull)
    }

    /// The push stops if the result is dropped.
    pub fn push(&self, source: &str, uri: &str, auth: Option<&RegistryAuth>) -> Result<Transfer, Error> {
        let target = self.allowed(uri)?;
        registry::check_push(&target, &self.shared.settings.get())?;
        let store = self.store()?;
        let (image, _) = find_source(&store, source)?;
        let slot = IMAGE_TRANSFERS.try_reserve(1)?;
        let registries = self.registries.clone();
        let credentials = credentials(auth);
        Ok(Transfer::start("push", target.to_string(), slot, |progress| async move {
            let digest =
                registries.push(&store, image.clone(), &target, credentials.as_ref(), &progress).await?;
            Ok(Transferred { digest: digest.to_string(), image })
        }))
    }

    /// Stores the images in an archive. Reading it may block.
    pub async fn load(
        &self,
        archive: impl Read + Send + 'static,
        uri: Option<&str>,
    ) -> Result<Vec<Listed>, Error> {
        let uri = uri.map(|uri| self.allowed(uri)).transpose()?.map(|reference| reference.to_string());
        let store = self.store()?;
        let slot = IMAGE_TRANSFERS.try_reserve(1)?;
        let turn = self.loads.clone().acquire_owned().await.expect("nothing closes the semaphore");
        let settings = self.shared.settings.get();
        let load = move || {
            let _held = (slot, turn);
            let timer = Timer::start_transfer("load");
            let normalize = |name: &str| -> Result<String, ImageError> {
                let reference = name.parse()?;
                check_allowed(&reference, &settings)
                    .map_err(|error| ImageError::Invalid(error.to_string()))?;
                Ok(reference.to_string())
            };
            let loaded = store.load(archive, uri.as_deref(), &normalize);
            timer.finish(loaded.is_ok());
            loaded
        };
        Ok(spawn_blocking(load).await??)
    }

    /// The archive names the image `uri`, or else as the store does.
    pub async fn save(&self, source: &str, uri: Option<&str>) -> Result<Archive, Error> {
        let given = uri.map(parse).transpose()?;
        let store = self.store()?;
        let (image, stored_name) = find_source(&store, source)?;
        let name = given.or(stored_name).map(|reference| reference.to_string());
        let slot = IMAGE_TRANSFERS.try_reserve(1)?;
        let timer = Timer::start_transfer("save");
        let export = store.export(image.clone()).await?;
        Ok(Archive { export, name, timer, _image: image, _slot: slot })
    }

    pub fn list(&self) -> Result<Vec<Listed>, Error> {
        Ok(self.store()?.list())
    }

    /// Drops a name. Sessions that use the image go on.
    pub async fn remove(&self, uri: &str) -> Result<(), Error> {
        let uri = parse(uri)?.to_string();
        let store = self.store()?;
        Ok(spawn_blocking(move || store.remove(&uri)).await??)
    }

    pub fn metrics(&self) -> Vec<MetricFamily> {
        metrics::collect(self.store().ok().map(|store| store.stats()))
    }
}

/// A snapshot by its id or name, or else an image, with the reference under which that was found.
fn find_source(store: &Store, source: &str) -> Result<(Arc<Image>, Option<Reference>), Error> {
    let reference = source.parse::<Reference>().ok();
    let named = reference.as_ref().and_then(|reference| store.find(&reference.to_string()));
    match (store.source(source), named) {
        (Some(found), Some(named)) if found.id() != named.id() => Ok((found, None)),
        (_, Some(named)) => Ok((named, reference)),
        (Some(found), None) => Ok((found, None)),
        (None, None) => Err(ImageError::NotFound(format!("there is no image or snapshot {source:?}")).into()),
    }
}

impl Archive {
    /// Returns whether all of it was written. This blocks.
    pub fn write_to(self, writer: impl Write) -> bool {
        let written = self.export.write_archive(self.name.as_deref(), writer);
        self.timer.finish(written.is_ok());
        written.inspect_err(|error| tracing::info!(%error, "an image's archive was broken off")).is_ok()
    }
}
