//! The client of OCI and Docker registries.
//!
//! `pull` and `push` work through a `Repository`, which signs requests and follows redirects.

mod credentials;
mod download;
mod endpoint;
mod error;
mod http;
mod login;
mod progress;
mod pull;
mod push;
mod repository;
mod retry;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use execd_conf::LiveSettings;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore, SemaphorePermit};

pub use self::credentials::Credentials;
pub use self::endpoint::{check_pull, check_push, check_settings};
pub use self::error::{ErrorKind, RegistryError};
use self::http::Clients;
pub use self::progress::{LayerProgress, LayerState, Progress};
use crate::Digest;

type Result<T> = std::result::Result<T, RegistryError>;

/// Making one reads no file and sets up no TLS. That waits for the first request that needs it.
pub struct Registries {
    settings: LiveSettings,
    clients: Clients,
    layer_transfers: Semaphore,
    /// A lock for each layer that is being pulled, so that images which share it download it once.
    downloads: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
}

impl Registries {
    pub fn new(settings: LiveSettings) -> Self {
        let fixed = settings.get();
        Self {
            clients: Clients::new(fixed.registry_ca_file.clone()),
            layer_transfers: Semaphore::new(fixed.max_layer_transfers.clamp(1, Semaphore::MAX_PERMITS)),
            downloads: Mutex::default(),
            settings,
        }
    }

    async fn layer_permit(&self) -> SemaphorePermit<'_> {
        self.layer_transfers.acquire().await.expect("nothing closes the semaphore")
    }

    async fn lock_download(&self, digest: &Digest) -> OwnedMutexGuard<()> {
        let lock = {
            let mut downloads = self.downloads.lock();
            downloads.get(digest).and_then(Weak::upgrade).unwrap_or_else(|| {
                downloads.retain(|_, lock| lock.strong_count() > 0);
                let lock = Arc::default();
                downloads.insert(digest.clone(), Arc::downgrade(&lock));
                lock
            })
        };
        lock.lock_owned().await
    }
}
