//! Opens the state directory and finds out what the host can do. If a full disk is all that keeps
//! layers from being stored, it tries again until there is room.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;

use crate::pool::{self, Capabilities, Factory};
use crate::session::{Session, Shared};
use crate::store::{Store, StoreError};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Opens the state directory, unless it is open, and serves the sessions in it.
pub async fn open_store(shared: &Arc<Shared>) -> Result<(), StoreError> {
    if shared.store().is_some() {
        return Ok(());
    }
    let settings = shared.settings.get();
    let live = shared.settings.clone();
    let open = move || {
        let store = Store::open(&settings.upper_root, live)?;
        let sessions = store.recover(settings.retain.0).map_err(StoreError::recovery)?;
        Ok::<_, StoreError>((store, sessions))
    };
    let (store, sessions) = spawn_blocking(open).await.map_err(StoreError::recovery)??;
    // The store is published after recovery, which would remove the layers of a new, unrecorded session.
    shared.store_slot.get_or_init(|| Arc::new(store));
    for stored in sessions {
        Session::revive(shared.clone(), stored, "the daemon restarted")
            .await
            .map_err(StoreError::recovery)?;
    }
    Ok(())
}

/// The capabilities as last probed.
pub struct Probed {
    capabilities: watch::Sender<Arc<Capabilities>>,
    shared: Arc<Shared>,
    factory: Option<Arc<Factory>>,
    /// One probe at a time.
    probing: Mutex<()>,
}

impl Probed {
    pub fn start(
        capabilities: Capabilities,
        shared: Arc<Shared>,
        factory: Option<Arc<Factory>>,
    ) -> Arc<Self> {
        let capabilities = watch::Sender::new(Arc::new(capabilities));
        let probed = Arc::new(Self { capabilities, shared, factory, probing: Mutex::default() });
        let retried = probed.clone();
        tokio::spawn(async move {
            while retried.get().persist_lacks_space {
                tokio::time::sleep(RETRY_INTERVAL).await;
                retried.retry_persist().await;
            }
        });
        probed
    }

    pub fn get(&self) -> Arc<Capabilities> {
        self.capabilities.borrow().clone()
    }

    /// Probes `persist` again if the disk was full the last time.
    pub async fn retry_persist(self: &Arc<Self>) {
        if !self.get().persist_lacks_space {
            return;
        }
        // In a task, so that neither a panic nor a client that leaves can stop the retries or the recovery.
        let _ = tokio::spawn(self.clone().probe_persist()).await;
    }

    async fn probe_persist(self: Arc<Self>) {
        let _probing = self.probing.lock().await;
        let mut capabilities = Capabilities::clone(&self.get());
        let Some(factory) = self.factory.as_ref().filter(|_| capabilities.persist_lacks_space) else {
            return;
        };
        let store = open_store(&self.shared).await.map_err(|error| match error {
            StoreError::Unusable(error) => error,
            fatal => io::Error::other(fatal),
        });
        let persist =
            pool::persist(factory, &self.shared.settings.get(), capabilities.uid_mode(), store).await;
        capabilities.set_persist(persist);
        if capabilities.persist.is_ok() {
            // Before any session can fill the disk again, since a rollback then needs the reserve.
            if let Some(store) = self.shared.store() {
                store.reserve.clone().fill().await;
            }
            tracing::info!("the disk has room again, and persist is available");
        }
        self.capabilities.send_replace(Arc::new(capabilities));
    }
}
