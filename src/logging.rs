//! Logs. They name sessions and paths, and never hold code, variables or tokens.

use std::fs::File;
use std::io::{IsTerminal, Write};

use anyhow::Context;
use execd_conf::{LogFormat, LogLevel, Settings};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry, fmt, reload};

/// Past this many unwritten lines, new ones are dropped: a stuck log must not stop the daemon.
const BACKLOG_LINES: usize = 4096;

/// Changes the level of the running log.
pub struct LevelHandle(reload::Handle<LevelFilter, Registry>);

impl LevelHandle {
    pub fn set(&self, level: LogLevel) {
        self.0.reload(filter(level)).expect("the global subscriber is never dropped");
    }
}

fn filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    }
}

pub fn start(settings: &Settings) -> anyhow::Result<(WorkerGuard, LevelHandle)> {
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
    let is_text = match settings.log_format {
        LogFormat::Auto => settings.log_file.is_none() && std::io::stdout().is_terminal(),
        format => format == LogFormat::Text,
    };
    let lines = fmt::layer().with_writer(writer).with_target(false);
    let lines = if is_text { lines.boxed() } else { lines.json().flatten_event(true).boxed() };
    let (level, handle) = reload::Layer::new(filter(settings.log_level));
    // Every span is ractor's, and says only which actor is speaking.
    let events_only = filter_fn(|metadata| metadata.is_event());
    tracing::subscriber::set_global_default(Registry::default().with(level).with(lines).with(events_only))?;
    Ok((guard, LevelHandle(handle)))
}
