//! Logs. They name sessions and paths, and never hold code, variables or tokens.

use std::fs::File;
use std::io::Write;

use anyhow::Context;
use execd_conf::{LogLevel, Settings};
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// Past this many unwritten lines, new ones are dropped: a stuck log must not stop the daemon.
const BACKLOG_LINES: usize = 4096;

pub fn start(settings: &Settings) -> anyhow::Result<WorkerGuard> {
    let sink: Box<dyn Write + Send> = match &settings.log_file {
        Some(path) => Box::new(
            File::options()
                .create(true)
                .append(true)
                .open(path)
                .with_context(|| format!("cannot open log_file {path:?}"))?,
        ),
        None => Box::new(std::io::stdout()),
    };
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BACKLOG_LINES).finish(sink);
    let level = match settings.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Every span is ractor's, and says only which actor is speaking.
    let events_only = tracing_subscriber::filter::filter_fn(|metadata| metadata.is_event());
    let subscriber =
        tracing_subscriber::fmt().with_writer(writer).with_max_level(level).with_target(false).finish();
    tracing::subscriber::set_global_default(tracing_subscriber::layer::SubscriberExt::with(
        subscriber,
        events_only,
    ))?;
    Ok(guard)
}
