//! Sets up the confinement of host processes, and keeps a true account of it.

use anyhow::Context;
use execd_conf::Settings;
use execd_sys::process::host::{
    HardeningReport, HardeningSettings, LandlockPaths, ProtectionState, install_hardening, withhold_variables,
};
use rustix::process::{DumpableBehavior, getpid, set_child_subreaper, set_dumpable_behavior};
use serde_json::{Value, json};

pub struct Protections {
    init_mode: &'static str,
    layers: Vec<(&'static str, ProtectionState)>,
}

impl Protections {
    /// Call this before the daemon starts any child. It blocks.
    pub fn set_up(settings: &Settings) -> anyhow::Result<Self> {
        let init_mode = match settings.init {
            false => "none",
            true if getpid().is_init() => "pid1",
            true => set_child_subreaper(Some(getpid()))
                .map(|()| "subreaper")
                .context("cannot become a subreaper")?,
        };
        if settings.init || settings.hardening {
            // Or a workload of the same uid could read the token out of our memory or environment.
            set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot become non-dumpable")?;
        }
        // Without hardening, programs may rely on the others: Jupyter's token, or a collector's headers.
        withhold_variables(match settings.hardening {
            true => Settings::secret_variables().collect(),
            false => Vec::from_iter(Settings::variable("access_token")),
        });
        let HardeningReport { cap_drop, seccomp, landlock } = install_hardening(HardeningSettings {
            keep_capabilities: settings.hardening.then_some(&settings.keep_capabilities),
            seccomp_deny: settings.seccomp_deny.as_deref(),
            landlock: settings.landlock.then(|| LandlockPaths {
                usual_writable: settings.allowed_writable.to_vec(),
                extra_writable: settings.landlock_extra_writable.to_vec(),
                extra_readable: settings.landlock_extra_readable.to_vec(),
            }),
        })?;
        let partial = "it covers commands, shells and terminals, but without EXECD_INIT not the entrypoint and its kernels";
        let layers =
            [("cap_drop", cap_drop), ("seccomp", seccomp), ("landlock", landlock)].map(|(name, state)| {
                match state {
                    ProtectionState::Active if !settings.init => {
                        (name, ProtectionState::Degraded(partial.into()))
                    }
                    state => (name, state),
                }
            });
        Ok(Self { init_mode, layers: layers.into() })
    }

    pub fn with_audit(mut self, state: ProtectionState) -> Self {
        self.layers.push(("ebpf", state));
        self
    }

    pub fn shortcomings(&self) -> impl Iterator<Item = String> {
        self.layers.iter().filter_map(|(name, state)| match state {
            ProtectionState::Degraded(cause) | ProtectionState::Unsupported(cause) => {
                Some(format!("{name}: {cause}"))
            }
            ProtectionState::Active | ProtectionState::Disabled => None,
        })
    }

    /// As capabilities gives it.
    pub fn report(&self) -> Value {
        let mut report = json!({ "init_mode": self.init_mode, "signal_shield": self.init_mode == "pid1" });
        for (name, state) in &self.layers {
            report[name] = match state {
                ProtectionState::Active => json!({ "state": "active" }),
                ProtectionState::Degraded(cause) => json!({ "state": "degraded", "message": cause }),
                ProtectionState::Unsupported(cause) => json!({ "state": "unsupported", "message": cause }),
                ProtectionState::Disabled => json!({ "state": "disabled", "message": "it is not enabled" }),
            };
        }
        report
    }
}
