//! What `doctor` advises for each cause. No remedy lowers a protection of the whole host.

use execd_api::isolated::Obstacle;

/// Pairs of a text in the cause and its remedy. The first that matches applies, so the last text is empty.
pub type Remedies = &'static [(&'static str, &'static str)];

pub fn choose(remedies: Remedies, cause: &str) -> Option<&'static str> {
    remedies.iter().find(|(text, _)| cause.contains(text)).map(|(_, remedy)| *remedy)
}

pub fn for_isolation(cause: &str, has_isolator: bool) -> Option<&'static str> {
    let remedies = if has_isolator { FAILED_TRIAL } else { NO_ISOLATOR };
    Obstacle::named_in(cause).map(for_obstacle).or_else(|| choose(remedies, cause))
}

fn for_obstacle(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::Gvisor => {
            "Run execd on Linux itself: under runc, or in a virtual machine such as Kata's. Commands and \
            files work without sessions."
        }
        Obstacle::OldKernel => "Upgrade the kernel to Linux 5.12 or later.",
        Obstacle::HiddenCalls => {
            "Upgrade the container engine, or allow that call in the seccomp profile of execd's container or unit."
        }
        Obstacle::NoUserNamespaces => {
            "Run execd as root, which needs no user namespace. deploy/execd.service does that."
        }
        Obstacle::AppArmorRestriction => {
            "Install execd in /usr/local/bin, copy deploy/apparmor/execd to /etc/apparmor.d, and run \
            `sudo apparmor_parser -r /etc/apparmor.d/execd`."
        }
        Obstacle::NoCapability => {
            "Run the container as root with `--cap-add SYS_ADMIN --security-opt seccomp=unconfined \
            --security-opt apparmor=unconfined`, or as deploy/kubernetes/execd.yaml does. In OpenSandbox, \
            set the extension bootstrap.execd.isolation to enable."
        }
        Obstacle::CoveredProc => {
            "Start the container with `--security-opt systempaths=unconfined`, or the pod with \
            `procMount: Unmasked`."
        }
        Obstacle::Confinement => {
            "Let execd's container or unit mount and create namespaces. Under Docker: `--security-opt \
            seccomp=unconfined --security-opt apparmor=unconfined`, or with SELinux `label=disable`."
        }
    }
}

const NO_ISOLATOR: Remedies = &[
    (
        "cannot load",
        "Make that seccomp filter a compiled one that execd's user can read, or name another in \
        EXECD_SECCOMP_PROFILE.",
    ),
    ("seccomp deny list", "Correct the setting seccomp_deny."),
    (
        "",
        "Install bubblewrap 0.8 or later (`apt install bubblewrap`, `dnf install bubblewrap`), point \
        EXECD_BWRAP_PATH at it, or set EXECD_ISOLATOR=auto.",
    ),
];

const USE_A_SHELL: &str = "Point EXECD_SHELL at a shell that execd's user can run, outside /tmp and /run.";

const FAILED_TRIAL: Remedies = &[
    ("bwrap: ", "Set EXECD_ISOLATOR=auto, which does without bubblewrap where that fails."),
    ("the shell", USE_A_SHELL),
    ("as uid", USE_A_SHELL),
    ("Too many open files", "Raise execd's limit on open files."),
    ("create a user namespace", "Run execd as root with CAP_SYS_ADMIN, outside any chroot."),
    ("", "`dmesg` and the audit log may say what refused that step."),
];

pub const OVERLAY: Remedies = &[
    ("No such device", "Load overlayfs with `sudo modprobe overlay`."),
    ("", "`dmesg` may say why overlayfs refused. Until then, use the workspace modes rw and ro."),
];

pub const PERSIST: Remedies = &[
    ("is full", "Free some space on the disk of upper_root, or of TMPDIR for `try`."),
    ("No space left", "Free some space on the disk of upper_root, or of TMPDIR for `try`."),
    ("is on an overlay", "Mount a volume at upper_root."),
    ("Permission denied", "Give upper_root to execd's user, or set it to a directory of that user's."),
    ("", "Set upper_root, or TMPDIR for `try`, to a writable directory on ext4, XFS or Btrfs."),
];

pub const LIMITS: Remedies = &[
    (
        "Read-only file system",
        "The cgroup tree is read-only, as in most containers. In one of execd's own, set claim_cgroup.",
    ),
    ("no cgroup hierarchy", "Mount cgroup2 at /sys/fs/cgroup."),
    ("cgroup v1", "Run execd as root, or boot with cgroup v2, which can be delegated to a user."),
    ("cannot read the cgroup", "Set cgroup_root to a directory of the cgroup v2 tree, or unset it."),
    (
        "join the session's cgroup",
        "Start execd inside the delegated tree that holds cgroup_root. A user can move processes only \
        within such a tree.",
    ),
    ("swap is on", "Boot with `swapaccount=1`, so that the kernel counts swap."),
    ("enable the cpu controller", "Start execd, and all that shares its cgroup, with no real-time priority."),
    (
        " has no ",
        "Pass that controller down to execd's cgroup: with `Delegate=yes` in its unit, and for a user \
        also in user@.service, or through cgroup.subtree_control of the groups above it.",
    ),
    ("other processes share", DELEGATE_CGROUP),
    ("cannot write to the cgroup", DELEGATE_CGROUP),
    ("", "`dmesg` and the audit log may say what refused that step."),
];

const DELEGATE_CGROUP: &str = "Give execd a cgroup of its own, as `systemd-run --scope -p Delegate=yes execd` \
    does (add `--user` unless you are root), or set cgroup_root to a delegated one.";
