//! Confines host processes to a list of paths. See <https://docs.kernel.org/userspace-api/landlock.html>.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use landlock::{ABI, Access, AccessFs, BitFlags, PathBeneath, RulesetAttr, RulesetCreatedAttr};
use rustix::fs::{FileType, Mode, OFlags, fstat, open};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use super::hardening::{LandlockPaths, ProtectionState};
use crate::process::raw::last_errno;

/// Later versions govern device ioctls too, which terminals need.
const VERSION: ABI = ABI::V3;

/// Never all of `/proc`, which shows the daemon's command line.
const READABLE: &str = "/usr /bin /sbin /lib /lib32 /lib64 /etc /opt /proc/sys /proc/cpuinfo /proc/meminfo \
    /proc/stat /proc/loadavg /proc/uptime /proc/version /proc/filesystems /sys/devices/system/cpu";
const WRITABLE: &str =
    "/tmp /run /dev/shm /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/pts";

pub struct Landlock {
    rules: Vec<(OwnedFd, BitFlags<AccessFs>)>,
}

fn rule(path: &Path, access: BitFlags<AccessFs>) -> Result<(OwnedFd, BitFlags<AccessFs>), Errno> {
    let fd = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let is_directory = FileType::from_raw_mode(fstat(&fd)?.st_mode).is_dir();
    Ok((fd, if is_directory { access } else { access & AccessFs::from_file(VERSION) }))
}

/// What this kernel's Landlock does, where it has one at all.
#[allow(unsafe_code)]
pub fn kernel_state() -> ProtectionState {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory.
    let version = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0_usize, ASK_VERSION)
    };
    let truncation = "any file that a process's uid may write can be truncated";
    match version {
        1 => ProtectionState::Degraded(format!(
            "before Linux 5.19, every rename or link between two directories gives EXDEV, and {truncation}"
        )),
        2 => ProtectionState::Degraded(format!("before Linux 6.2, {truncation}")),
        _ => ProtectionState::Active,
    }
}

impl Landlock {
    /// Fails with the state to report.
    pub fn new(paths: &LandlockPaths) -> Result<Self, ProtectionState> {
        let read = AccessFs::from_read(VERSION);
        let write = AccessFs::from_all(VERSION);
        let built_in = |list: &'static str, access| {
            list.split_whitespace().flat_map(move |path| rule(path.as_ref(), access))
        };
        let usual = paths.usual_writable.iter().flat_map(|path| rule(path, write));
        let mut rules: Vec<_> =
            built_in(READABLE, read).chain(built_in(WRITABLE, write)).chain(usual).collect();
        for (extra, access) in [(&paths.extra_readable, read), (&paths.extra_writable, write)] {
            for path in extra {
                let off = |errno| {
                    ProtectionState::Degraded(format!("Landlock is off: cannot open {path:?}: {errno}"))
                };
                rules.push(rule(path, access).map_err(off)?);
            }
        }
        let landlock = Self { rules };
        landlock.ruleset().map_err(|error| ProtectionState::Unsupported(error.to_string()))?;
        Ok(landlock)
    }

    /// Each child needs its own, since it adds its own `/proc/self`.
    pub fn ruleset(&self) -> io::Result<Ruleset> {
        let build = || {
            let created =
                landlock::Ruleset::default().handle_access(AccessFs::from_all(VERSION))?.create()?;
            self.rules
                .iter()
                .try_fold(created, |ruleset, (fd, access)| ruleset.add_rule(PathBeneath::new(fd, *access)))
        };
        let fd: Option<OwnedFd> = build().map_err(io::Error::other)?.into();
        let fd = fd.ok_or_else(|| io::Error::other("this kernel has no Landlock, or has it switched off"))?;
        Ok(Ruleset(fcntl_dupfd_cloexec(fd, crate::process::exec::FIRST_PRIVATE_FD)?))
    }
}

pub struct Ruleset(OwnedFd);

impl Ruleset {
    /// Runs in the child, where the crate's calls, which may allocate, are not allowed.
    #[allow(unsafe_code)]
    pub fn enforce(&self) -> Result<(), Errno> {
        const RULE_PATH_BENEATH: u32 = 1;
        #[repr(C, packed)]
        struct Beneath {
            allowed_access: u64,
            parent_fd: i32,
        }
        if let Ok(own) = open(c"/proc/self", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            let allowed_access = (AccessFs::ReadFile | AccessFs::ReadDir).bits();
            let beneath = Beneath { allowed_access, parent_fd: own.as_raw_fd() };
            // SAFETY: the kernel only reads `beneath`, which is laid out as `landlock_path_beneath_attr`.
            unsafe {
                libc::syscall(
                    libc::SYS_landlock_add_rule,
                    self.0.as_raw_fd(),
                    RULE_PATH_BENEATH,
                    &raw const beneath,
                    0,
                )
            };
        }
        // SAFETY: the call takes no pointer.
        let failed = unsafe { libc::syscall(libc::SYS_landlock_restrict_self, self.0.as_raw_fd(), 0) } != 0;
        if failed { Err(last_errno()) } else { Ok(()) }
    }
}
