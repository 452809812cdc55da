//! `doctor`: a daemon's capabilities, with a remedy for each thing that is missing.

use std::collections::HashMap;

use anyhow::Result;
use console::style;
use execd_api::isolated::{Capabilities, ProtectionStatus};
use execd_api::paths::CAPABILITIES;
use serde::Serialize;
use serde_json::json;

use crate::cli::Address;
use crate::client::{NoDaemon, Verbatim};
use crate::private_daemon::{PrivateDaemon, new_directory};
use crate::remedies::{self, Remedies};
use crate::show::{self, plain};

const ADD_SUBORDINATE_IDS: &str = "Install the package uidmap, and give this user a range in /etc/subuid and \
    /etc/subgid, as `usermod --add-subuids 100000-165535 --add-subgids 100000-165535 USER` does.";

struct Feature {
    name: &'static str,
    works: fn(&Capabilities) -> bool,
    /// What the daemon's message calls it.
    known_as: &'static str,
    /// Whether `try`, diff and commit need it.
    is_essential: bool,
    remedies: Remedies,
    /// The `known_as` of an earlier feature, whose remedy is this one's too while both are missing.
    depends_on: Option<&'static str>,
}

impl Feature {
    const fn depending_on(self, other: &'static str) -> Self {
        Self { depends_on: Some(other), ..self }
    }
}

const fn optional(
    name: &'static str,
    works: fn(&Capabilities) -> bool,
    known_as: &'static str,
    remedies: Remedies,
) -> Feature {
    Feature { name, works, known_as, is_essential: false, remedies, depends_on: None }
}

const fn essential(
    name: &'static str,
    works: fn(&Capabilities) -> bool,
    known_as: &'static str,
    remedies: Remedies,
) -> Feature {
    Feature { is_essential: true, ..optional(name, works, known_as, remedies) }
}

const OVERLAY: &str = "workspace mode overlay";
const PERSIST: &str = "persist";
const PRIVATE_NETWORK: &str = "share_net: false under setpriv";

const FEATURES: [Feature; 10] = [
    essential("Copy-on-write workspaces", |found| found.overlay_available, OVERLAY, remedies::OVERLAY),
    essential("Stored changes", |found| found.persist.available, PERSIST, remedies::PERSIST)
        .depending_on(OVERLAY),
    optional("Commit", |found| found.commit_supported, "commit", &[("", "Turn allow_commit on.")])
        .depending_on(PERSIST),
    optional(
        "Private network",
        |found| found.share_net_overridable,
        PRIVATE_NETWORK,
        &[("", "Give execd CAP_NET_ADMIN (under Docker: `--cap-add NET_ADMIN`).")],
    ),
    optional(
        "Egress policies",
        |found| found.network_supported,
        "network",
        &[("", "Load nftables with `sudo modprobe -a nf_tables nft_chain_nat nft_redir`.")],
    )
    .depending_on(PRIVATE_NETWORK),
    optional(
        "User namespaces",
        |found| found.userns_available,
        "uid_mode userns",
        &[("", "Use uid_mode setpriv, the default, which needs none.")],
    ),
    optional(
        "Running as other users",
        |found| found.identity_switch_available,
        "a uid or gid other than the daemon's under setpriv",
        &[
            ("Invalid argument", "Map at least 65,536 ids into the user namespace that execd runs in."),
            ("", "Run execd as root with CAP_SYS_ADMIN, CAP_SETUID and CAP_SETGID."),
        ],
    ),
    optional("Memory limits", |found| found.limits.memory_bytes, "limits.memory_bytes", remedies::LIMITS),
    optional("CPU limits", |found| found.limits.cpus, "limits.cpus", remedies::LIMITS),
    optional("Process limits", |found| found.limits.pids, "limits.pids", remedies::LIMITS),
];

#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    essential: bool,
    detail: Option<String>,
    fix: Option<&'static str>,
}

pub fn run(address: &Address, local: bool, json: bool) -> Result<u8> {
    let remote = || address.client()?.get::<Verbatim<Capabilities>>(CAPABILITIES);
    let (url, capabilities) = match (!local).then(remote) {
        Some(Err(error)) if error.is::<NoDaemon>() && address.given_url().is_none() => (None, probe_host()?),
        Some(capabilities) => (Some(address.url()), capabilities?),
        None => (None, probe_host()?),
    };
    let checks = examine(&capabilities.parsed);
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

fn examine(capabilities: &Capabilities) -> Vec<Check> {
    let message = capabilities.message.as_deref().unwrap_or_default();
    let isolation =
        |ok, detail, fix| Check { name: "Isolation", ok, essential: true, detail: Some(detail), fix };
    if !capabilities.available {
        let fix = remedies::for_isolation(message, capabilities.isolator.is_some());
        // Nothing else can be probed without it.
        return vec![isolation(false, message.into(), fix)];
    }
    let isolator = [&capabilities.isolator, &capabilities.version]
        .map(|part| part.as_deref().unwrap_or_default())
        .join(" ");
    let mut checks = vec![isolation(true, isolator, None)];
    let mut fixes = HashMap::new();
    for feature in FEATURES {
        let ok = (feature.works)(capabilities);
        let detail = cause(message, feature.known_as).filter(|_| !ok);
        let inherited = feature.depends_on.and_then(|other| fixes[other]);
        let own = || remedies::choose(feature.remedies, detail.as_deref().unwrap_or_default());
        let fix = inherited.or_else(own).filter(|_| !ok);
        fixes.insert(feature.known_as, fix);
        checks.push(Check { name: feature.name, ok, essential: feature.is_essential, detail, fix });
    }
    if let Some(users) = &capabilities.container_users {
        let ok = users.state == ProtectionStatus::Active;
        checks.push(Check {
            name: "Several users in a container",
            ok,
            essential: false,
            detail: users.message.clone(),
            fix: (!ok).then_some(ADD_SUBORDINATE_IDS),
        });
    }
    let guard = &capabilities.session_guard;
    let ok = guard.state == ProtectionStatus::Active;
    checks.push(Check {
        name: "Sessions cannot call the daemon",
        ok,
        essential: false,
        detail: guard.message.clone(),
        fix: (!ok).then_some("Set EXECD_ACCESS_TOKEN."),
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

/// A remedy that consecutive checks share is printed once, after the last of them.
fn print(check: &Check, next: Option<&Check>) -> Result<()> {
    let verdict = match (check.ok, check.essential) {
        (true, _) => style("ok   ").green(),
        (false, false) => style("lacks").yellow(),
        (false, true) => style("FAILS").red().bold(),
    };
    let detail = check.detail.as_deref().map(|detail| format!(": {}", plain(detail))).unwrap_or_default();
    show::line(format_args!("  {verdict}  {}{}", check.name, style(detail).dim()))?;
    let fix = check.fix.filter(|_| next.is_none_or(|next| next.fix != check.fix));
    fix.map_or(Ok(()), |fix| show::line(format_args!("         {fix}")))
}
