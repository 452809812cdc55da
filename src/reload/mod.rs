//! Applies the configuration files again when they change. It has a thread of its own, and blocks.

pub mod certificate;
mod poll;
mod watch;

use execd_conf::{Cli, LiveSettings, Sources};

use self::watch::ConfigWatcher;
use crate::logging::LevelHandle;
use crate::runtime_init::Binding;
use crate::{config, telemetry};

/// `sources` is the reading that `live` was made from.
pub fn start(cli: Cli, sources: Sources, live: LiveSettings, log_level: LevelHandle) {
    // A pipe can be read only once.
    let is_rereadable = sources.paths().all(|path| path.is_file() || !path.exists());
    let files: Vec<_> = sources.paths().map(Into::into).collect();
    if files.is_empty() || !is_rereadable {
        return;
    }
    let mut reloader = Reloader { cli, sources, live, log_level, failure: None };
    let mut watch = ConfigWatcher::new(files);
    // The first round finds a change that came before the watch did.
    let started = std::thread::Builder::new().name("reload".into()).spawn(move || {
        loop {
            reloader.reload();
            watch.wait();
        }
    });
    if let Err(error) = started {
        tracing::warn!(%error, "cannot watch the configuration, so a change to it needs a restart");
    }
}

struct Reloader {
    cli: Cli,
    /// The last good reading.
    sources: Sources,
    live: LiveSettings,
    log_level: LevelHandle,
    /// What was wrong with the latest reading.
    failure: Option<String>,
}

impl Reloader {
    fn reload(&mut self) {
        let failure = self.try_reload().err().map(|error| error.to_string());
        if let Some(error) = failure.as_ref().filter(|_| failure != self.failure) {
            telemetry::count_reload(false);
            tracing::error!(%error, "reload failed; keeping the old settings");
        }
        self.failure = failure;
    }

    fn try_reload(&mut self) -> anyhow::Result<()> {
        let sources = self.cli.read()?;
        if sources.has_same_text(&self.sources) && self.failure.is_none() {
            return Ok(());
        }
        // An empty file is most likely being written, and the defaults would open every allowlist.
        if let Some(path) = sources.emptied_since(&self.sources) {
            anyhow::bail!(
                "{} is empty or missing; to mean the defaults, leave a comment in it",
                path.display()
            );
        }
        let wanted = config::checked(&sources)?;
        let current = self.live.get();
        let mut next = current.with_live_from(&wanted);
        // An edit that drops the token by mistake must not leave the daemon open.
        if wanted.access_token.expose().is_none() {
            next.access_token = current.access_token.clone();
        }
        let changed = next.differences(&current);
        let waiting = next.differences(&wanted);
        if !changed.is_empty() {
            self.log_level.set(next.log_level);
            self.live.replace(next);
            execd_budget::configure(&self.live.get());
        }
        telemetry::count_reload(true);
        for (keys, warning) in [
            (waiting, "these changes need a restart"),
            (sources.overridden_changes_since(&self.sources), "a flag or variable overrides these changes"),
        ] {
            if !keys.is_empty() {
                tracing::warn!(keys = keys.join(","), "{warning}");
            }
        }
        if changed.contains(&"access_token") && Binding::current_verifier().is_some() {
            tracing::warn!("the new access_token has no effect, since a runtime init has bound a hash");
        }
        config::exposures(&sources).for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!(changed = changed.join(","), "settings reloaded");
        self.sources = sources;
        Ok(())
    }
}
