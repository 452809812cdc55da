//! Exports metrics as OTLP over HTTP, at an interval and once more at shutdown.

mod collector;
mod options;
mod proto;
mod report;

use std::sync::Arc;
use std::time::Duration;

use execd_actors::Sessions;
use execd_conf::Settings;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

pub use self::collector::Collector;
use self::collector::Failure;
use self::options::Options;
use self::proto::KeyValue;
use self::report::{Reading, Report};
use super::HostSampler;
use crate::runtime_init::Binding;

const MIN_INTERVAL_MS: u32 = 100;

const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// How long shutdown waits for the last export.
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// The waits before the last export is tried again.
const LAST_EXPORT_DELAYS: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];

pub struct Exporter {
    closing: CancellationToken,
    task: JoinHandle<()>,
}

impl Exporter {
    /// `None` unless the settings name a usable endpoint. Call it before serving a request.
    pub fn start(settings: &Settings, sessions: Arc<Sessions>, host: HostSampler) -> Option<Self> {
        let collector = Collector::find(settings).unwrap_or_else(|(key, cause)| {
            tracing::warn!("no metrics are exported: {key}: {cause}");
            None
        })?;
        let interval = Duration::from_millis(settings.otlp_interval_ms.max(MIN_INTERVAL_MS).into());
        let options = Options::from_environment()?;
        let origin = Arc::new(Reading::take());
        let encoder =
            Encoder { options, attributes: attributes(settings), origin: origin.clone(), sessions, host };
        let delivery = Delivery {
            encoder: Arc::new(encoder),
            collector,
            before: origin,
            not_before: Instant::now(),
            is_failing: false,
        };
        let closing = CancellationToken::new();
        Some(Self { task: tokio::spawn(delivery.run(interval, closing.clone())), closing })
    }

    /// Exports what has been recorded since the last time.
    pub async fn finish(self) {
        self.closing.cancel();
        let _ = timeout(LAST_EXPORT_TIMEOUT, self.task).await;
    }
}

struct Encoder {
    options: Options,
    sessions: Arc<Sessions>,
    host: HostSampler,
    attributes: Vec<KeyValue>,
    origin: Arc<Reading>,
}

impl Encoder {
    /// Encodes what was recorded since `before`, and returns the new reading too. This blocks.
    fn encode_since(&self, before: &Reading) -> (Vec<u8>, Reading) {
        let now = Reading::take();
        let attributes = with_bound(&self.attributes);
        let report = Report {
            options: &self.options,
            attributes: &attributes,
            origin: &self.origin,
            before,
            now: &now,
        };
        (collector::encode(&report.request(&self.sessions, &self.host), &self.options), now)
    }
}

struct Delivery {
    encoder: Arc<Encoder>,
    collector: Collector,
    /// Where the next export begins. It stays put after a failure that may be retried.
    before: Arc<Reading>,
    /// The end of the wait that the collector has asked for.
    not_before: Instant,
    is_failing: bool,
}

impl Delivery {
    async fn run(mut self, interval: Duration, closing: CancellationToken) {
        while closing
            .run_until_cancelled(sleep_until(self.not_before.max(Instant::now() + interval)))
            .await
            .is_some()
        {
            self.export().await;
        }
        let deadline = Instant::now() + LAST_EXPORT_TIMEOUT;
        let mut delays = LAST_EXPORT_DELAYS.into_iter();
        while self.not_before < deadline {
            sleep_until(self.not_before).await;
            let may_retry = self.export().await;
            let Some(delay) = delays.next().filter(|_| may_retry) else { break };
            sleep(delay).await;
        }
    }

    /// Returns whether it failed in a way that a later export makes up for.
    async fn export(&mut self) -> bool {
        let encoder = self.encoder.clone();
        let before = self.before.clone();
        let Ok((body, now)) = spawn_blocking(move || encoder.encode_since(&before)).await else {
            return false;
        };
        let failure = self.collector.send(body, &self.encoder.options).await.err();
        match (&failure, self.is_failing) {
            (None, true) => tracing::info!("metrics are exported again"),
            (Some(Failure { cause, .. }), false) => {
                tracing::warn!(error = cause, "cannot export metrics; trying again at each interval")
            }
            _ => {}
        }
        self.is_failing = failure.is_some();
        let retry_after = failure.and_then(|failure| failure.retry_after);
        match retry_after {
            Some(wait) => self.not_before = Instant::now() + wait.min(MAX_RETRY_AFTER),
            None if self.encoder.options.is_cumulative => {}
            None => self.before = Arc::new(now),
        }
        retry_after.is_some()
    }
}

/// The attributes of the latest runtime init, then those of `own` that have other names.
fn with_bound(own: &[KeyValue]) -> Vec<KeyValue> {
    let bound = Binding::current().map(|binding| binding.attributes.clone()).unwrap_or_default();
    let kept = own.iter().filter(|attribute| !bound.contains_key(&attribute.key)).cloned();
    bound.iter().map(|(name, value)| KeyValue::text(name, value)).chain(kept).collect()
}

/// `sandbox_id`, then `otlp_attributes`. Of two attributes with one name, the first counts.
fn attributes(settings: &Settings) -> Vec<KeyValue> {
    let id = std::env::var("OPENSANDBOX_ID").ok().filter(|id| !id.is_empty());
    let mut attributes: Vec<_> = id.iter().map(|id| KeyValue::text("sandbox_id", id)).collect();
    for entry in settings.otlp_attributes.iter() {
        match entry.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
            Some((name, value)) if !name.is_empty() && attributes.iter().all(|known| known.key != name) => {
                attributes.push(KeyValue::text(name, value));
            }
            _ => tracing::warn!(entry, "otlp_attributes: ignoring what is not name=value, or repeats a name"),
        }
    }
    attributes
}
