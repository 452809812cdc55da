//! Hardening: what every host process gives up between fork and exec.
//!
//! The methods that run in the child make only plain system calls.

use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities, set_keep_capabilities, set_no_new_privs};

use super::landlock::{Landlock, Ruleset, kernel_state};
use crate::process::privileges::{Ambient, keep_capabilities, trim_bounding_set};
use crate::process::seccomp::Seccomp;

/// These configure the daemon, though they are no secrets. Under hardening, only the entrypoint gets them.
pub const CONFIGURATION_VARIABLES: [&str; 3] = ["JUPYTER_HOST", "EXECD_ISOLATION_CONFIG", "EXECD_ENVS"];

static HARDENING: OnceLock<Hardening> = OnceLock::new();

/// Whether one of the protections is in force.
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

/// The paths that Landlock allows besides the built-in ones.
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

/// A mistake in the settings. `install_hardening` returns it inside an `io::Error`.
#[derive(Debug, thiserror::Error)]
#[error("{key}: {cause}")]
pub struct InvalidSetting {
    pub key: &'static str,
    pub cause: String,
}

pub struct Hardening {
    /// Absent if capabilities are left alone.
    kept: Option<CapabilitySet>,
    seccomp: Option<Seccomp>,
    landlock: Option<Landlock>,
}

/// Hardens every host process started from now on. A protection that this host cannot
/// provide is left out and reported; only a mistake in the settings is an error. This blocks.
pub fn install_hardening(settings: HardeningSettings) -> io::Result<HardeningReport> {
    let mut report = HardeningReport {
        cap_drop: ProtectionState::Disabled,
        seccomp: ProtectionState::Disabled,
        landlock: ProtectionState::Disabled,
    };
    let mut hardening = Hardening { kept: None, seccomp: None, landlock: None };
    if let Some(names) = settings.keep_capabilities {
        if settings.seccomp_deny.is_some_and(|deny| deny.iter().any(|name| name == "execve")) {
            let cause = "with execve denied, no program could start".into();
            return Err(io::Error::other(InvalidSetting { key: "seccomp_deny", cause }));
        }
        let wanted = parse_capabilities(names)?;
        let own = capabilities(None)?;
        hardening.kept = Some(wanted & own.permitted);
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
            Ok(seccomp) => {
                hardening.seccomp = Some(seccomp);
                report.seccomp = ProtectionState::Active;
            }
            Err(error) => report.seccomp = ProtectionState::Unsupported(error.to_string()),
        }
    }
    match settings.landlock.map(|paths| (kernel_state(), Landlock::new(&paths))) {
        Some((state, Ok(landlock))) => {
            hardening.landlock = Some(landlock);
            report.landlock = state;
        }
        Some((_, Err(state))) => report.landlock = state,
        None => {}
    }
    if hardening.kept.is_some() || hardening.landlock.is_some() {
        HARDENING.set(hardening).map_err(|_| io::Error::other("hardening is installed already"))?;
    }
    Ok(report)
}

fn parse_capabilities(names: &[String]) -> io::Result<CapabilitySet> {
    let parse = |name: &String| {
        let upper = name.to_ascii_uppercase();
        CapabilitySet::from_name(upper.strip_prefix("CAP_").unwrap_or(&upper)).ok_or_else(|| {
            let cause = format!("{name:?} is not a capability");
            io::Error::other(InvalidSetting { key: "keep_capabilities", cause })
        })
    };
    names.iter().map(parse).collect()
}

impl Hardening {
    pub fn get() -> Option<&'static Self> {
        HARDENING.get()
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
            keep_capabilities(kept, Ambient::Raise)?;
        }
        ruleset.map(Ruleset::enforce).transpose()?;
        // Last, because it may forbid calls that the steps above make.
        self.seccomp.as_ref().map_or(Ok(()), Seccomp::apply)
    }
}
