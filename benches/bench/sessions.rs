//! What an isolated session costs to create and to keep.

use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::daemon::{Daemon, memory_kb};
use crate::report::{Samples, header, row};

const ROUNDS: usize = 200;
/// Comes before every sample, the baseline's too, so that each starts on a quiet machine and a
/// warm create finds the pool refilled.
pub const PAUSE: Duration = Duration::from_millis(40);

/// One sandbox from bubblewrap alone, running `true`. This takes bubblewrap 0.11.
pub fn bare_bwrap(workspace: &Path) {
    let mut bwrap = Command::new("bwrap");
    bwrap.args(
        "--unshare-pid --unshare-uts --unshare-ipc --ro-bind / / --tmpfs /tmp --dev /dev --proc /proc"
            .split(' '),
    );
    bwrap.arg("--overlay-src").arg(workspace).arg("--tmp-overlay").arg(workspace).arg("true");
    assert!(bwrap.status().unwrap().success());
}

pub fn create() {
    let (warm_daemon, cold_daemon) = (Daemon::start(&[]), Daemon::start(&["--pool-size", "0"]));
    let (mut warm, mut cold) = (warm_daemon.client(), cold_daemon.client());
    let workspace = warm_daemon.workspace("used", 1000);
    let used = json!({ "workspace": { "path": workspace } });
    let [
        mut baseline,
        mut created,
        mut first_run,
        mut unused,
        mut unpooled,
        mut later_run,
        mut deleted,
        mut ping,
    ] = <[Samples; 8]>::default();
    // The kinds take turns, so that a drift in the machine's speed touches all alike.
    for round in 0..ROUNDS {
        sleep(PAUSE);
        baseline.time(|| bare_bwrap(&workspace));

        sleep(PAUSE);
        let session = first_run.time(|| {
            let session = created.time(|| warm.create(&used));
            warm.run(&session, "true");
            session
        });
        sleep(PAUSE);
        later_run.time(|| warm.run(&session, "true"));
        sleep(PAUSE);
        ping.time(|| warm.call("GET", "/ping", ""));
        deleted.time(|| warm.call("DELETE", &session, ""));

        let new = json!({ "workspace": { "path": warm_daemon.workspace(&format!("new{round}"), 1) } });
        sleep(PAUSE);
        let session = unused.time(|| warm.create(&new));
        warm.call("DELETE", &session, "");

        sleep(PAUSE);
        let session = unpooled.time(|| cold.create(&used));
        cold.call("DELETE", &session, "");
    }
    header();
    row("Bare bwrap (baseline)", &baseline, None);
    row("Warm create, on a workspace used before", &created, Some(&baseline));
    row("The same, and a first `true`", &first_run, Some(&baseline));
    row("Warm create, on a new workspace", &unused, Some(&baseline));
    row("Cold create (no pool)", &unpooled, Some(&baseline));
    row("`true` in a live session", &later_run, None);
    row("Delete", &deleted, None);
    row("`/ping`", &ping, None);
}

pub fn memory() {
    const SESSIONS: u64 = 200;
    let daemon = Daemon::start(&[]);
    let settled_pss = || {
        sleep(Duration::from_secs(1));
        daemon.family().iter().map(|pid| memory_kb(*pid, "smaps_rollup", "Pss:")).sum::<u64>()
    };
    let (before, idle_rss) = (settled_pss(), memory_kb(daemon.pid(), "status", "VmRSS:"));
    let (mut client, body) =
        (daemon.client(), json!({ "workspace": { "path": daemon.workspace("w", 1000) } }));
    for _ in 0..SESSIONS {
        let session = client.create(&body);
        client.run(&session, "true");
    }
    println!("| Memory | kB |\n|---|---|");
    println!("| Idle daemon, RSS | {idle_rss} |");
    println!("| Idle daemon and its warm pool, PSS | {before} |");
    println!(
        "| Each of {SESSIONS} idle sessions, PSS, with the daemon's share | {} |",
        (settled_pss() - before) / SESSIONS
    );
}
