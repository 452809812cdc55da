//! What idle sessions cost.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::daemon::{Daemon, memory_kb};
use crate::report::{Samples, header, row};
use crate::sessions::PAUSE;

/// For the pool to give up what it stocked during a burst.
const SETTLING: Duration = Duration::from_secs(26);

fn fill(daemon: &Daemon, count: u64) -> Vec<String> {
    let (mut client, body) =
        (daemon.client(), json!({ "workspace": { "path": daemon.workspace("idle", 1000) } }));
    let create = |_| {
        let session = client.create(&body);
        client.run(&session, "true");
        session
    };
    (0..count).map(create).collect()
}

pub fn memory() {
    const SESSIONS: u64 = 200;
    println!(
        "| Isolator | Idle daemon, RSS, kB | With its pool, PSS, kB | Each of {SESSIONS} idle sessions, PSS, kB | The daemon then, RSS, kB |\n|---|---|---|---|---|"
    );
    for name in ["bwrap", "native"] {
        let daemon = Daemon::start(&["--isolator", name]);
        let pss = || daemon.family().iter().map(|pid| memory_kb(*pid, "smaps_rollup", "Pss:")).sum::<u64>();
        let rss = || memory_kb(daemon.pid(), "status", "VmRSS:");
        sleep(Duration::from_secs(1));
        let (before, idle_rss) = (pss(), rss());
        fill(&daemon, SESSIONS);
        sleep(SETTLING);
        println!("| {name} | {idle_rss} | {before} | {} | {} |", (pss() - before) / SESSIONS, rss());
    }
}

/// The time for which the daemon and all its sandboxes have run.
fn processor_time(daemon: &Daemon) -> Duration {
    let threads = daemon
        .family()
        .into_iter()
        .flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")))
        .flatten()
        .flatten();
    let statistics = threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")));
    statistics.map(|line| Duration::from_nanos(line.split(' ').next().unwrap().parse().unwrap())).sum()
}

pub fn commit() {
    const SESSIONS: usize = 2000;
    let [alone, crowded] =
        [(); 2].map(|()| Daemon::start(&["--isolator", "native", "--max-sessions", "4096"]));
    let workspaces =
        [&alone, &crowded].map(|daemon| json!({ "workspace": { "path": daemon.workspace("w", 1000) } }));
    let mut clients = [&alone, &crowded].map(Daemon::client);
    for _ in 0..SESSIONS {
        let session = clients[1].create(&workspaces[1]);
        clients[1].run(&session, "test -e d0/f0.txt");
    }
    sleep(SETTLING);
    let sessions = [0, 1].map(|side| clients[side].create(&workspaces[side]));
    let mut samples = <[Samples; 2]>::default();
    // In turns, in case the disk's speed drifts.
    for side in [0, 1].repeat(100) {
        clients[side].run(&sessions[side], "echo more >>d0/f0.txt");
        sleep(PAUSE);
        let reply =
            samples[side].time(|| clients[side].call("POST", &format!("{}/commit", sessions[side]), ""));
        assert!(reply.contains(r#""modified":1"#), "{reply}");
    }
    let [mut plain, mut refreshing] = <[Samples; 2]>::default();
    for _ in 0..200 {
        clients[0].call("POST", "/command", r#"{"command": "true"}"#);
        for samples in [&mut refreshing, &mut plain] {
            sleep(PAUSE);
            samples.time(|| clients[0].run(&sessions[0], "true"));
        }
    }
    header();
    row("Commit of one file, with no other session (baseline)", &samples[0], None);
    row("Among 2,000 idle sessions that have read that file", &samples[1], Some(&samples[0]));
    row("`true` in a session (baseline)", &plain, None);
    row("`true` after a host command, so with a refresh", &refreshing, Some(&plain));
}

pub fn thousand() {
    let [empty, crowded] = [(); 2].map(|()| Daemon::start(&["--isolator", "native"]));
    let workspace = crowded.workspace("w", 1000);
    let creates = |daemon: &Daemon| {
        let (mut client, mut samples) = (daemon.client(), Samples::default());
        for _ in 0..100 {
            sleep(PAUSE);
            let session = samples.time(|| client.create(&json!({ "workspace": { "path": workspace } })));
            client.call("DELETE", &session, "");
        }
        samples
    };
    let mut baseline = creates(&empty);
    let sessions = fill(&crowded, 1000);
    crowded
        .client()
        .run(&sessions[0], "for d in $(seq 100); do mkdir n$d; (cd n$d; seq 1000 | xargs touch); done");
    sleep(SETTLING);
    let (began, before) = (Instant::now(), processor_time(&crowded));
    sleep(Duration::from_secs(10));
    let share = (processor_time(&crowded) - before).as_secs_f64() / began.elapsed().as_secs_f64();
    let among = creates(&crowded);
    drop(crowded);
    // Before and after, in case the machine's speed drifts.
    baseline.absorb(creates(&empty));
    header();
    row("Warm create, with no other session (baseline)", &baseline, None);
    row("Among 1,000 sessions, one with 100,000 changed files", &among, Some(&baseline));
    println!("\nThose sessions, idle, take {:.2}% of a core.", share * 100.0);
}
