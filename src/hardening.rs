//! Sets up the confinement of host processes, and reports which protections are in effect.

use anyhow::Context;
use execd_api::isolated::{Hardening, InitMode, Protection, ProtectionStatus};
use execd_conf::Settings;
use execd_sys::process::host::{
    HardeningReport, HardeningSettings, LandlockPaths, ProtectionState, install_hardening, withhold_variables,
};
use rustix::process::{DumpableBehavior, getpid, set_child_subreaper, set_dumpable_behavior};

pub struct Protections {
    init_mode: InitMode,
    cap_drop: ProtectionState,
    seccomp: ProtectionState,
    landlock: ProtectionState,
    ebpf: ProtectionState,
}

impl Protections {
    /// Call this before the daemon starts any child. It blocks.
    pub fn set_up(settings: &Settings) -> anyhow::Result<Self> {
        let init_mode = match settings.init {
            false => InitMode::None,
            true if getpid().is_init() => InitMode::Pid1,
            true => set_child_subreaper(Some(getpid()))
                .map(|()| InitMode::Subreaper)
                .context("cannot become a subreaper")?,
        };
        if settings.init || settings.hardening {
            // Otherwise a workload of the same uid could read the token out of our memory or environment.
            set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot become non-dumpable")?;
        }
        // No child ever gets the access token. Without hardening, programs may need the other
        // secrets, such as Jupyter's token or a collector's headers.
        withhold_variables(Settings::secret_variables().filter(|_| settings.hardening).collect());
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
        let [cap_drop, seccomp, landlock] = [cap_drop, seccomp, landlock].map(|state| match state {
            ProtectionState::Active if !settings.init => ProtectionState::Degraded(partial.into()),
            state => state,
        });
        Ok(Self { init_mode, cap_drop, seccomp, landlock, ebpf: ProtectionState::Disabled })
    }

    pub fn with_audit(self, ebpf: ProtectionState) -> Self {
        Self { ebpf, ..self }
    }

    pub fn shortcomings(&self) -> impl Iterator<Item = String> {
        let Self { cap_drop, seccomp, landlock, ebpf, .. } = self;
        let named = [("cap_drop", cap_drop), ("seccomp", seccomp), ("landlock", landlock), ("ebpf", ebpf)];
        named.into_iter().filter_map(|(name, state)| match state {
            ProtectionState::Degraded(cause) | ProtectionState::Unsupported(cause) => {
                Some(format!("{name}: {cause}"))
            }
            ProtectionState::Active | ProtectionState::Disabled => None,
        })
    }

    /// For the capabilities reply.
    pub fn report(&self) -> Hardening {
        Hardening {
            cap_drop: describe(&self.cap_drop),
            ebpf: describe(&self.ebpf),
            init_mode: self.init_mode,
            landlock: describe(&self.landlock),
            seccomp: describe(&self.seccomp),
            signal_shield: self.init_mode == InitMode::Pid1,
        }
    }
}

fn describe(state: &ProtectionState) -> Protection {
    let (state, message) = match state {
        ProtectionState::Active => (ProtectionStatus::Active, None),
        ProtectionState::Degraded(cause) => (ProtectionStatus::Degraded, Some(cause.clone())),
        ProtectionState::Unsupported(cause) => (ProtectionStatus::Unsupported, Some(cause.clone())),
        ProtectionState::Disabled => (ProtectionStatus::Disabled, Some("it is not enabled".into())),
    };
    Protection { message, state }
}
