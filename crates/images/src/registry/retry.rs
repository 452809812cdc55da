//! When a failed request is tried again.

use std::time::Duration;

pub use execd_http_client::retry_after;

use super::{RegistryError, Result};

const MAX_ATTEMPTS: u32 = 5;
/// It doubles with each failure.
const FIRST_DELAY: Duration = Duration::from_millis(200);
/// A caller is better served by an error than by a longer wait.
const MAX_DELAY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Waits until it is time for the next attempt, or returns `error` if there should be none.
    pub async fn after(&mut self, error: RegistryError) -> Result<()> {
        let Some(asked) = error.retry_after else { return Err(error) };
        if asked > MAX_DELAY {
            return Err(error.note(format_args!("it asks for a wait of {} s", asked.as_secs())));
        }
        self.failures += 1;
        if self.failures == MAX_ATTEMPTS {
            return Err(error.note(format_args!("it was tried {MAX_ATTEMPTS} times")));
        }
        let delay = asked.max(FIRST_DELAY * (1 << (self.failures - 1)));
        tracing::debug!(%error, ?delay, "a request to a registry will be tried again");
        tokio::time::sleep(delay).await;
        Ok(())
    }
}

pub async fn retrying<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        let error = match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        backoff.after(error).await?;
    }
}
