//! The metrics of the image store, and of the traffic with registries.

use std::sync::LazyLock;

use execd_images::Stats;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts};

use crate::metrics::counter;

static BYTES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Bytes of layers that came from registries or went to them.";
    counter("execd_registry_bytes_total", help, "operation", &["pull", "push"])
});

pub fn byte_counter(operation: &'static str) -> impl Fn(u64) + Send + Sync + 'static {
    let counter = BYTES.with_label_values(&[operation]);
    move |bytes| counter.inc_by(bytes)
}

pub fn collect(store: Option<Stats>) -> Vec<MetricFamily> {
    let mut families = BYTES.collect();
    families.extend(store.into_iter().flat_map(|stats| of_store(&stats).expect("the names are valid")));
    families
}

fn of_store(stats: &Stats) -> prometheus::Result<Vec<MetricFamily>> {
    let bytes = IntGauge::new("execd_image_store_bytes", "Size of the store of images and snapshots.")?;
    bytes.set(stats.bytes.cast_signed());
    let counts = IntGaugeVec::new(Opts::new("execd_images", "Stored images and snapshots."), &["kind"])?;
    for (kind, count) in [("image", stats.images), ("snapshot", stats.snapshots)] {
        counts.with_label_values(&[kind]).set(count.try_into().unwrap_or(i64::MAX));
    }
    let evictions = IntCounter::new(
        "execd_image_evictions_total",
        "Pulled images that were removed for images_max_bytes.",
    )?;
    evictions.inc_by(stats.evictions);
    Ok([bytes.collect(), counts.collect(), evictions.collect()].concat())
}
