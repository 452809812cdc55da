//! The hardening floor: what every host process gives up between fork and exec.
//!
//! The methods that run in the child make only plain system calls.

use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, configure_capability_in_ambient_set, set_capabilities,
    set_keep_capabilities, set_no_new_privs,
};

use super::landlock::{Landlock, Ruleset};
use crate::process::raw::trim_bounding_set;
use crate::process::seccomp::Seccomp;

/// These configure the daemon, though they are no secrets. Under the floor, only the entrypoint gets them.
pub const CONFIGURATION_VARIABLES: [&str; 3] = ["JUPYTER_HOST", "EXECD_ISOLATION_CONFIG", "EXECD_ENVS"];

static FLOOR: OnceLock<Hardening> = OnceLock::new();

/// Whether a layer of confinement is in force.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProtectionState {
    Active,
    Degraded(String),
    Unsupported(String),
    Disabled,
}

pub struct HardeningSettings<'a> {
    /// Switches on the capability drop and seccomp. These are the capabilities to keep, by name.
    pub keep_capabilities: Option<&'a [String]>,
    pub seccomp_deny: Option<&'a [String]>,
    /// Switches on Landlock.
    pub landlock: Option<LandlockPaths>,
}

/// Beyond the built-in ones.
pub struct LandlockPaths {
    /// These may be missing.
    pub usual_writable: Vec<PathBuf>,
    pub extra_writable: Vec<PathBuf>,
    pub extra_readable: Vec<PathBuf>,
}

pub struct HardeningReport {
    pub cap_drop: ProtectionState,
    pub seccomp: ProtectionState,
    pub landlock: ProtectionState,
}

pub struct Hardening {
    /// Absent if capabilities are left alone.
    kept: Option<CapabilitySet>,
    seccomp: Option<Seccomp>,
    landlock: Option<Landlock>,
}

/// Puts the floor under every host process started from now on. A layer that this host cannot
/// provide is left out and reported; only a mistake in the settings is an error. This blocks.
pub fn install_hardening(settings: HardeningSettings) -> io::Result<HardeningReport> {
    let mut report = HardeningReport {
        cap_drop: ProtectionState::Disabled,
        seccomp: ProtectionState::Disabled,
        landlock: ProtectionState::Disabled,
    };
    let mut floor = Hardening { kept: None, seccomp: None, landlock: None };
    if let Some(names) = settings.keep_capabilities {
        if settings.seccomp_deny.is_some_and(|deny| deny.iter().any(|name| name == "execve")) {
            return Err(io::Error::other("seccomp_deny: with execve denied, no program could start"));
        }
        let (wanted, own) = (parse_capabilities(names)?, capabilities(None)?);
        floor.kept = Some(wanted & own.permitted);
        report.cap_drop = match wanted - own.permitted {
            _ if !own.effective.contains(CapabilitySet::SETPCAP) => ProtectionState::Degraded(
                "without CAP_SETPCAP the bounding set stays, though no_new_privs keeps it out of reach"
                    .into(),
            ),
            lacking if !lacking.is_empty() => {
                ProtectionState::Degraded(format!("the daemon lacks {lacking:?}, so workloads do too"))
            }
            _ => ProtectionState::Active,
        };
        match Seccomp::deny_list(settings.seccomp_deny).and_then(Seccomp::tried) {
            Ok(seccomp) => (floor.seccomp, report.seccomp) = (Some(seccomp), ProtectionState::Active),
            Err(error) => report.seccomp = ProtectionState::Unsupported(error.to_string()),
        }
    }
    match settings.landlock.map(|paths| Landlock::new(&paths)) {
        Some(Ok(landlock)) => (floor.landlock, report.landlock) = (Some(landlock), ProtectionState::Active),
        Some(Err(state)) => report.landlock = state,
        None => {}
    }
    if floor.kept.is_some() || floor.landlock.is_some() {
        FLOOR.set(floor).map_err(|_| io::Error::other("the floor is in place already"))?;
    }
    Ok(report)
}

fn parse_capabilities(names: &[String]) -> io::Result<CapabilitySet> {
    let parse = |name: &String| {
        let upper = name.to_ascii_uppercase();
        CapabilitySet::from_name(upper.strip_prefix("CAP_").unwrap_or(&upper))
            .ok_or_else(|| io::Error::other(format!("keep_capabilities: {name:?} is not a capability")))
    };
    names.iter().map(parse).collect()
}

impl Hardening {
    pub fn get() -> Option<&'static Self> {
        FLOOR.get()
    }

    pub fn strips_variables(&self) -> bool {
        self.kept.is_some()
    }

    /// Runs in the parent, once for each child.
    pub fn ruleset(&self) -> io::Result<Option<Ruleset>> {
        self.landlock.as_ref().map(Landlock::ruleset).transpose()
    }

    /// Trimming the bounding set takes a capability that the identity switch may remove.
    pub fn before_identity(&self) -> Result<(), Errno> {
        if let Some(kept) = self.kept {
            trim_bounding_set(kept)?;
            set_keep_capabilities(true)?;
        }
        set_no_new_privs(true)
    }

    pub fn after_identity(&self, ruleset: Option<&Ruleset>) -> Result<(), Errno> {
        if let Some(kept) = self.kept {
            set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
            // Only the ambient set survives exec for a user other than root.
            kept.iter().try_for_each(|capability| configure_capability_in_ambient_set(capability, true))?;
        }
        ruleset.map(Ruleset::enforce).transpose()?;
        // Last, because it may forbid calls that the steps above make.
        self.seccomp.as_ref().map_or(Ok(()), Seccomp::apply)
    }
}
