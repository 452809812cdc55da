//! A pull or a push in progress, which any number of callers can follow.

use std::sync::Arc;
use std::time::Duration;

use execd_budget::Reservation;
use execd_images::Image;
use execd_images::registry::{ErrorKind, LayerProgress, Progress, RegistryError};
use tokio::sync::watch;

use super::metrics;
use crate::error::Error;
use crate::metrics::Timer;

/// Progress is reported no more often than this.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Transferred {
    /// Of the manifest.
    pub digest: String,
    /// Held here, it cannot be evicted before those who wait for it have it.
    pub image: Arc<Image>,
}

type Outcome = Result<Transferred, RegistryError>;

/// The work stops when the last copy is dropped.
#[derive(Clone)]
pub struct Transfer {
    pub uri: String,
    progress: watch::Receiver<Vec<LayerProgress>>,
    outcome: watch::Receiver<Option<Outcome>>,
}

impl Transfer {
    pub(super) fn start<F: Future<Output = Outcome> + Send + 'static>(
        operation: &'static str,
        uri: String,
        slot: Reservation,
        work: impl FnOnce(Progress) -> F,
    ) -> Self {
        let progress = Progress::new(metrics::byte_counter(operation));
        let (announce, outcome) = watch::channel(None);
        let transfer = Self { uri: uri.clone(), progress: progress.subscribe(), outcome };
        let work = work(progress);
        tokio::spawn(async move {
            let timer = Timer::start_transfer(operation);
            let outcome = tokio::select! {
                outcome = work => outcome,
                () = announce.closed() => return,
            };
            match &outcome {
                Ok(done) => tracing::info!(operation, uri, digest = done.digest, "an image was transferred"),
                Err(error) => tracing::info!(operation, %error, "an image was not transferred"),
            }
            // Both come first, so that a caller who has the outcome finds it counted, and its slot free.
            timer.finish(outcome.is_ok());
            drop(slot);
            announce.send_replace(Some(outcome));
        });
        transfer
    }

    pub(super) async fn outcome(&mut self) -> Outcome {
        wait_for(&mut self.outcome).await
    }

    pub fn layers(&mut self) -> Vec<LayerProgress> {
        self.progress.borrow_and_update().clone()
    }

    /// Waits until `layers` has changed, or for the end, at which it gives the manifest's digest.
    pub async fn next_update(&mut self) -> Option<Result<String, Error>> {
        let progress = &mut self.progress;
        let changed = async {
            tokio::time::sleep(REPORT_INTERVAL).await;
            progress.changed().await
        };
        tokio::select! {
            outcome = wait_for(&mut self.outcome) => Some(outcome.map(|done| done.digest).map_err(Error::from)),
            Ok(()) = changed => None,
        }
    }
}

async fn wait_for(outcome: &mut watch::Receiver<Option<Outcome>>) -> Outcome {
    // It is set only once.
    let _ = outcome.changed().await;
    let ended = outcome.borrow().clone();
    ended.unwrap_or_else(|| Err(RegistryError::new(ErrorKind::Local, "the transfer ended unexpectedly")))
}
