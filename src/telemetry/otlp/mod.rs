//! Exports metrics as OTLP over HTTP, at an interval and once more at shutdown.

mod collector;
mod proto;
mod report;

use std::sync::Arc;
use std::time::Duration;

use execd_actors::Sessions;
use execd_conf::Settings;
use prost::Message;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::sync::CancellationToken;

pub use self::collector::Collector;
use self::proto::KeyValue;
use self::report::{Reading, Report};
use super::HostSampler;

const MIN_INTERVAL_MS: u32 = 100;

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
        let encoder =
            Encoder { attributes: attributes(settings), origin: Arc::new(Reading::take()), sessions, host };
        let closing = CancellationToken::new();
        Some(Self {
            task: tokio::spawn(export(Arc::new(encoder), collector, interval, closing.clone())),
            closing,
        })
    }

    /// Exports what has been recorded since the last time.
    pub async fn finish(self) {
        self.closing.cancel();
        let _ = self.task.await;
    }
}

struct Encoder {
    sessions: Arc<Sessions>,
    host: HostSampler,
    attributes: Vec<KeyValue>,
    origin: Arc<Reading>,
}

impl Encoder {
    /// Encodes what was recorded since `before`, and returns the new reading too. This blocks.
    fn encode_since(&self, before: &Reading) -> (Vec<u8>, Reading) {
        let now = Reading::take();
        let report = Report { attributes: &self.attributes, origin: &self.origin, before, now: &now };
        (report.request(&self.sessions, &self.host).encode_to_vec(), now)
    }
}

async fn export(encoder: Arc<Encoder>, collector: Collector, interval: Duration, closing: CancellationToken) {
    // `delivered` advances only after a success, so the next export makes up for one that failed.
    let mut delivered = encoder.origin.clone();
    let mut is_failing = false;
    let mut is_last = false;
    while !is_last {
        is_last = tokio::time::timeout(interval, closing.cancelled()).await.is_ok();
        let encoder = encoder.clone();
        let before = delivered.clone();
        let sent = async {
            let (body, now) = spawn_blocking(move || encoder.encode_since(&before)).await?;
            collector.send(body).await.map(|()| now)
        };
        let sent = sent.await;
        match (&sent, is_failing) {
            (Ok(_), true) => tracing::info!("metrics are exported again"),
            (Err(error), false) => {
                tracing::warn!(%error, "cannot export metrics; trying again at each interval")
            }
            _ => {}
        }
        is_failing = sent.is_err();
        delivered = sent.map_or(delivered, Arc::new);
    }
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
