//! Timings, and the Markdown table that shows them.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Samples(Vec<Duration>);

impl Samples {
    pub fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let result = work();
        self.0.push(began.elapsed());
        result
    }

    pub fn add(&mut self, sample: Duration) {
        self.0.push(sample);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn absorb(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn percentile_ms(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort();
        sorted[(sorted.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3
    }

    pub fn median_ms(&self) -> f64 {
        self.percentile_ms(50)
    }
}

pub fn header() {
    println!("| Work | Samples | Median, ms | p99, ms | Against the baseline |\n|---|---|---|---|---|");
}

pub fn row(work: &str, samples: &Samples, baseline: Option<&Samples>) {
    let comparison = match baseline.map(|baseline| baseline.median_ms() / samples.median_ms()) {
        Some(ratio) if ratio >= 1.0 => format!("{ratio:.2} times faster"),
        Some(ratio) => format!("{:.2} times slower", 1.0 / ratio),
        None => String::new(),
    };
    println!(
        "| {work} | {} | {:.3} | {:.3} | {comparison} |",
        samples.0.len(),
        samples.median_ms(),
        samples.percentile_ms(99)
    );
}
