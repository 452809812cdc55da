//! `doctor`: a daemon's capabilities, with a remedy for each thing that is missing.

use anyhow::Result;
use console::style;
use execd_api::isolated::{Capabilities, ProtectionStatus};
use execd_api::paths::CAPABILITIES;
use serde::Serialize;
use serde_json::json;

use crate::cli::Address;
use crate::client::{Client, NoDaemon, Verbatim};
use crate::private_daemon::{PrivateDaemon, new_directory};
use crate::show::{self, plain};

const USER_NAMESPACES: &str = "User namespaces";

const INSTALL_BWRAP: &str = "Install bubblewrap 0.8 or later (`apt install bubblewrap`, `dnf install bubblewrap`), \
    or point EXECD_BWRAP_PATH at it.";
const ALLOW_NAMESPACES: &str = "Run execd as root with CAP_SYS_ADMIN (under Docker: `--cap-add SYS_ADMIN \
    --security-opt seccomp=unconfined --security-opt apparmor=unconfined`), or allow user namespaces.";
const ADD_SUBORDINATE_IDS: &str = "Install the package uidmap, and give this user a range in /etc/subuid and \
    /etc/subgid, as `usermod --add-subuids 100000-165535 --add-subgids 100000-165535 USER` does.";
const DELEGATE_CGROUP: &str = "Give execd a cgroup of its own, as `systemd-run --user --scope -p Delegate=yes execd` \
    does, or set cgroup_root to a delegated one.";

/// Each is a sysctl, its value that forbids user namespaces, and a value that allows them.
const USERNS_SYSCTLS: [(&str, &str, &str); 3] = [
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
];

struct Feature {
    name: &'static str,
    works: fn(&Capabilities) -> bool,
    /// What the daemon's message calls it.
    known_as: &'static str,
    /// Whether `try`, diff and commit need it.
    is_essential: bool,
    fix: &'static str,
}

const fn optional(
    name: &'static str,
    works: fn(&Capabilities) -> bool,
    known_as: &'static str,
    fix: &'static str,
) -> Feature {
    Feature { name, works, known_as, is_essential: false, fix }
}

const fn essential(
    name: &'static str,
    works: fn(&Capabilities) -> bool,
    known_as: &'static str,
    fix: &'static str,
) -> Feature {
    Feature { is_essential: true, ..optional(name, works, known_as, fix) }
}

const FEATURES: [Feature; 10] = [
    essential(
        "Copy-on-write workspaces",
        |found| found.overlay_available,
        "workspace mode overlay",
        "Use Linux 5.12 or later, and load overlayfs with `modprobe overlay`.",
    ),
    essential(
        "Stored changes",
        |found| found.persist.available,
        "persist",
        "Set upper_root, or TMPDIR for `try`, to a writable directory on ext4, XFS, Btrfs or tmpfs.",
    ),
    optional(
        "Commit",
        |found| found.commit_supported,
        "commit",
        "Turn allow_commit on, and have stored changes work.",
    ),
    optional(
        "Private network",
        |found| found.share_net_overridable,
        "share_net: false under setpriv",
        "Give execd CAP_NET_ADMIN (under Docker: `--cap-add NET_ADMIN`).",
    ),
    optional(
        "Egress policies",
        |found| found.network_supported,
        "network",
        "Have private networks work, and load nftables with `modprobe -a nf_tables nft_chain_nat nft_redir`.",
    ),
    optional(
        USER_NAMESPACES,
        |found| found.userns_available,
        "uid_mode userns",
        "Allow user namespaces on the host.",
    ),
    optional(
        "Running as other users",
        |found| found.identity_switch_available,
        "a uid or gid other than the daemon's under setpriv",
        "Run execd as root with CAP_SYS_ADMIN, CAP_SETUID and CAP_SETGID.",
    ),
    optional("Memory limits", |found| found.limits.memory_bytes, "limits.memory_bytes", DELEGATE_CGROUP),
    optional("CPU limits", |found| found.limits.cpus, "limits.cpus", DELEGATE_CGROUP),
    optional("Process limits", |found| found.limits.pids, "limits.pids", DELEGATE_CGROUP),
];

#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    essential: bool,
    detail: Option<String>,
    fix: Option<String>,
}

pub fn run(address: &Address, local: bool, json: bool) -> Result<u8> {
    let remote =
        || Client::new(&address.url(), address.token.clone())?.get::<Verbatim<Capabilities>>(CAPABILITIES);
    let (url, capabilities) = match (!local).then(remote) {
        Some(Err(error)) if error.is::<NoDaemon>() && address.given_url().is_none() => (None, probe_host()?),
        Some(capabilities) => (Some(address.url()), capabilities?),
        None => (None, probe_host()?),
    };
    let checks = examine(&capabilities.parsed, url.is_none());
    let ok = checks.iter().all(|check| check.ok || !check.essential);
    if json {
        show::json(&json!({ "ok": ok, "daemon": url, "checks": checks, "capabilities": capabilities }))?;
    } else {
        show::line(url.map_or("This host, as this user:".into(), |url| format!("The daemon at {url}:")))?;
        for (index, check) in checks.iter().enumerate() {
            print(check, checks.get(index + 1))?;
        }
        show::line(match (ok, checks.iter().all(|check| check.ok)) {
            (true, true) => "Everything works.",
            (true, false) => "Sessions work. What is marked `lacks` is optional.",
            (false, _) => "Fix what is marked `FAILS`, then run this again.",
        })?;
    }
    Ok((!ok).into())
}

fn probe_host() -> Result<Verbatim<Capabilities>> {
    PrivateDaemon::start(new_directory(None)?, true)?.client.get(CAPABILITIES)
}

fn examine(capabilities: &Capabilities, is_local: bool) -> Vec<Check> {
    let message = capabilities.message.as_deref().unwrap_or_default();
    let sysctl = is_local.then(sysctl_fix).flatten();
    let isolation =
        |ok, detail, fix| Check { name: "Isolation", ok, essential: true, detail: Some(detail), fix };
    if !capabilities.available {
        let lacks_bwrap = capabilities.isolator.is_none() && message.contains("bwrap");
        let fix = if lacks_bwrap { INSTALL_BWRAP.into() } else { sysctl.unwrap_or(ALLOW_NAMESPACES.into()) };
        // Nothing else can be probed without it.
        return vec![isolation(false, message.into(), Some(fix))];
    }
    let isolator = [&capabilities.isolator, &capabilities.version]
        .map(|part| part.as_deref().unwrap_or_default())
        .join(" ");
    let mut checks = vec![isolation(true, isolator, None)];
    for feature in FEATURES {
        let ok = (feature.works)(capabilities);
        let fix = sysctl.clone().filter(|_| feature.name == USER_NAMESPACES);
        checks.push(Check {
            name: feature.name,
            ok,
            essential: feature.is_essential,
            detail: cause(message, feature.known_as).filter(|_| !ok),
            fix: (!ok).then(|| fix.unwrap_or(feature.fix.into())),
        });
    }
    if let Some(users) = &capabilities.container_users {
        let ok = users.state == ProtectionStatus::Active;
        checks.push(Check {
            name: "Several users in a container",
            ok,
            essential: false,
            detail: users.message.clone(),
            fix: (!ok).then(|| ADD_SUBORDINATE_IDS.into()),
        });
    }
    let guard = &capabilities.session_guard;
    let ok = guard.state == ProtectionStatus::Active;
    checks.push(Check {
        name: "Sessions cannot call the daemon",
        ok,
        essential: false,
        detail: guard.message.clone(),
        fix: (!ok).then(|| "Set EXECD_ACCESS_TOKEN.".into()),
    });
    checks
}

/// Finds one feature's cause in `Capabilities::message`, the only field that has most of them. The
/// message joins its parts with semicolons, which a cause may hold too.
fn cause(message: &str, known_as: &str) -> Option<String> {
    const MARK: &str = " is unavailable: ";
    let mut pieces = message.split("; ");
    let first = pieces.find_map(|piece| piece.strip_prefix(known_as)?.strip_prefix(MARK))?;
    Some(
        [first]
            .into_iter()
            .chain(pieces.take_while(|piece| !piece.contains(MARK)))
            .collect::<Vec<_>>()
            .join("; "),
    )
}

/// The remedy, if a sysctl of this host forbids user namespaces.
fn sysctl_fix() -> Option<String> {
    let value = |name: &str| std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
    let (name, _, open) = USERNS_SYSCTLS
        .into_iter()
        .find(|(name, closed, _)| value(name).is_ok_and(|value| value.trim() == *closed))?;
    Some(format!("Allow user namespaces with `sudo sysctl {name}={open}`."))
}

/// A remedy that consecutive checks share is printed once, after the last of them.
fn print(check: &Check, next: Option<&Check>) -> Result<()> {
    let verdict = match (check.ok, check.essential) {
        (true, _) => style("ok   ").green(),
        (false, false) => style("lacks").yellow(),
        (false, true) => style("FAILS").red().bold(),
    };
    let detail = check.detail.as_deref().map(|detail| format!(": {}", plain(detail))).unwrap_or_default();
    show::line(format_args!("  {verdict}  {}{}", check.name, style(detail).dim()))?;
    let fix = check.fix.as_ref().filter(|_| next.is_none_or(|next| next.fix != check.fix));
    fix.map_or(Ok(()), |fix| show::line(format_args!("         {fix}")))
}
