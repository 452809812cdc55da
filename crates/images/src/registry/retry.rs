//! When a failed request is tried again.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};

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

/// The wait that a reply asks for, in seconds or as a date. Zero if it asks for none.
pub fn retry_after(headers: &HeaderMap) -> Duration {
    let text = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()).unwrap_or_default().trim();
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let wait = |text: &str| retry_after(&HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]));
        assert_eq!(wait("7"), Duration::from_secs(7));
        assert!(wait("Fri, 31 Dec 9999 23:59:59 GMT") > MAX_DELAY);
        for none in ["", "-1", "soon", "Thu, 01 Jan 1970 00:00:01 GMT"] {
            assert_eq!(wait(none), Duration::ZERO, "{none}");
        }
    }
}
