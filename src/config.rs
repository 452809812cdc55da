//! The checks that settings must pass, at start, at a reload and under `--check-config`.

use std::io::{self, Write};

use execd_actors::Hooks;
use execd_conf::{Cli, ConfigError, HooksConfig, HooksSource, Settings, Sources};
use execd_sys::process::host::InvalidSetting;

use crate::hardening::Protections;
use crate::telemetry::Collector;

/// With fewer, the daemon could not start a session beside the fds that it keeps in reserve.
const MIN_FDS: usize = 128;

pub fn checked(sources: &Sources) -> Result<Settings, ConfigError> {
    let mut settings = sources.settings()?;
    crate::memory_limit::fit_default_caps(sources, &mut settings);
    let unlimited = Settings::default();
    for (key, memory_bytes, cpus, pids) in [
        ("session_memory", settings.session_memory.map(|size| size.0), None, None),
        ("session_cpus", None, settings.session_cpus, None),
        ("session_pids", None, None, settings.session_pids),
    ] {
        execd_actors::limits(&unlimited, memory_bytes, cpus, pids)
            .map_err(|cause| sources.blame(key, cause))?;
    }
    if settings.max_descriptors.is_some_and(|count| count < MIN_FDS) {
        return Err(sources.blame("max_descriptors", format!("it must be at least {MIN_FDS}")));
    }
    execd_images::registry::check_settings(&settings).map_err(|(key, cause)| sources.blame(key, cause))?;
    match Collector::find(&settings) {
        // The OTEL_ variables may be meant for the workload, so they never stop the daemon.
        Err((key, cause)) if !sources.is_overridden(key) => Err(sources.blame(key, cause)),
        _ => Ok(settings),
    }
}

/// The container's hooks, checked and as they were given.
pub fn hooks(source: &HooksSource) -> Result<(Hooks, HooksConfig), ConfigError> {
    let given = source.read()?;
    Ok((Hooks::of_container(&given).map_err(|cause| source.blame(cause))?, given))
}

/// Reports an invalid hardening setting with the file and line that it comes from.
pub fn set_up_hardening(sources: &Sources, settings: &Settings) -> anyhow::Result<Protections> {
    Protections::set_up(settings).map_err(|error| {
        match error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref()) {
            Some(InvalidSetting { key, cause }) => sources.blame(key, cause).into(),
            None => error,
        }
    })
}

/// A warning for each file whose secrets an edit could show to sessions.
pub fn exposures(sources: &Sources) -> impl Iterator<Item = String> {
    sources.exposed_files().map(|path| {
        format!(
            "{path:?} holds a secret, and sessions that are running when the file is replaced can read it; \
             move it to execd.yaml in a directory of its own, and give that directory to --config"
        )
    })
}

/// Carries out `--check-config` or `--print-config`. Neither writes a file or opens a port.
pub fn inspect(cli: &Cli, sources: &Sources, settings: &Settings) -> anyhow::Result<()> {
    set_up_hardening(sources, settings)?;
    hooks(&cli.hooks())?;
    crate::reload::certificate::read(settings)?;
    let export = Collector::find(settings).err().map(|(key, cause)| format!("{key}: {cause}"));
    for warning in exposures(sources).chain(export).chain(cli.warnings.clone()) {
        eprintln!("execd: warning: {warning}");
    }
    let report = match cli.print_config {
        Some(_) => settings.to_yaml()?,
        None => "the settings are valid\n".into(),
    };
    Ok(io::stdout().write_all(report.as_bytes())?)
}
