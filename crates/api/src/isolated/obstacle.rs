//! What a host does that keeps every session from starting.

/// The daemon adds the description of one to `Capabilities::message`, where `execctl doctor` finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Gvisor,
    OldKernel,
    HiddenCalls,
    NoUserNamespaces,
    AppArmorRestriction,
    NoCapability,
    CoveredProc,
    Confinement,
}

impl Obstacle {
    const ALL: [Self; 8] = [
        Self::Gvisor,
        Self::OldKernel,
        Self::HiddenCalls,
        Self::NoUserNamespaces,
        Self::AppArmorRestriction,
        Self::NoCapability,
        Self::CoveredProc,
        Self::Confinement,
    ];

    pub fn description(self) -> &'static str {
        match self {
            Self::Gvisor => "the daemon runs under gVisor, which lacks system calls that sessions need",
            Self::OldKernel => "the kernel is older than Linux 5.12",
            Self::HiddenCalls => "a seccomp filter hides system calls that this kernel has",
            Self::NoUserNamespaces => "this host gives unprivileged users no user namespaces",
            Self::AppArmorRestriction => "AppArmor restricts user namespaces to programs with a profile",
            Self::NoCapability => "the daemon's container does not grant it CAP_SYS_ADMIN",
            Self::CoveredProc => "parts of /proc are covered, so a user namespace may not mount a new one",
            Self::Confinement => "a seccomp filter or a security module confines the daemon",
        }
    }

    pub fn named_in(message: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|obstacle| message.contains(obstacle.description()))
    }
}
