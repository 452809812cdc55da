//! What idle sessions cost.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::client::Client;
use crate::daemon::{Daemon, memory_kb};
use crate::lifecycle::create_sandbox;
use crate::podman::debian_archive;
use crate::report::{Samples, header, row};
use crate::sessions::PAUSE;

/// For the pool to give up what it stocked during a burst.
const SETTLING: Duration = Duration::from_secs(26);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A session that has run `true`, under this isolator.
    Session(&'static str),
    /// A sandbox of the lifecycle API, which has no shell yet.
    Sandbox,
}

/// A daemon that is to hold many of one kind.
struct Crowd {
    daemon: Daemon,
    kind: Kind,
    body: Value,
}

impl Crowd {
    fn start(kind: Kind) -> Self {
        let isolator = if let Kind::Session(isolator) = kind { isolator } else { "auto" };
        let daemon =
            Daemon::start(&["--isolator", isolator, "--max-sessions=8192", "--max-descriptors=20000"]);
        if kind == Kind::Sandbox {
            daemon.load(&debian_archive());
        }
        Self { body: json!({ "workspace": { "path": daemon.workspace("idle", 1000) } }), daemon, kind }
    }

    fn name(&self) -> String {
        match self.kind {
            Kind::Session(isolator) => format!("Sessions, {isolator}"),
            Kind::Sandbox => "Sandboxes with no shell".into(),
        }
    }

    fn create(&self, client: &mut Client) -> String {
        if self.kind == Kind::Sandbox { create_sandbox(client) } else { client.create(&self.body) }
    }

    /// The PSS of the daemon and all that descends from it.
    fn memory_kb(&self) -> u64 {
        self.daemon.family().iter().map(|pid| memory_kb(*pid, "smaps_rollup", "Pss:")).sum()
    }

    fn fill(&self, count: u64) {
        let mut client = self.daemon.client();
        for _ in 0..count {
            let created = self.create(&mut client);
            if self.kind != Kind::Sandbox {
                client.run(&created, "true");
            }
        }
        sleep(SETTLING);
    }
}

pub fn memory() {
    const COUNT: u64 = 200;
    println!(
        "| Idle | The daemon at first, RSS, kB | With its pool, PSS, kB | Each of {COUNT}, PSS, kB | The daemon then, RSS, kB |\n|---|---|---|---|---|"
    );
    for kind in [Kind::Session("bwrap"), Kind::Session("native"), Kind::Sandbox] {
        let crowd = Crowd::start(kind);
        let daemon = &crowd.daemon;
        let pss = || crowd.memory_kb();
        let rss = || memory_kb(daemon.pid(), "status", "VmRSS:");
        sleep(Duration::from_secs(1));
        let (before, idle_rss) = (pss(), rss());
        crowd.fill(COUNT);
        println!("| {} | {idle_rss} | {before} | {} | {} |", crowd.name(), (pss() - before) / COUNT, rss());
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

pub fn thousands() {
    const COUNT: u64 = 5000;
    println!(
        "| {COUNT} idle | Each, PSS, kB | The daemon's fds | Share of a core | Warm create, alone, ms | Among them, ms | Ratio |\n|---|---|---|---|---|---|---|"
    );
    for kind in [Kind::Session("bwrap"), Kind::Session("native"), Kind::Sandbox] {
        let crowds = [(); 2].map(|()| Crowd::start(kind));
        let crowded = &crowds[1].daemon;
        let empty_kb = crowds[1].memory_kb();
        crowds[1].fill(COUNT);
        let each_kb = (crowds[1].memory_kb() - empty_kb) / COUNT;
        let fds = std::fs::read_dir(format!("/proc/{}/fd", crowded.pid())).unwrap().count();
        let (before, began) = (processor_time(crowded), Instant::now());
        sleep(Duration::from_secs(20));
        let elapsed = began.elapsed();
        let percent = (processor_time(crowded) - before).as_secs_f64() / elapsed.as_secs_f64() * 100.0;
        let mut clients = crowds.each_ref().map(|crowd| crowd.daemon.client());
        let mut samples = <[Samples; 2]>::default();
        // In turns, in case the machine's speed drifts.
        for side in [0, 1].repeat(100) {
            sleep(PAUSE);
            let created = samples[side].time(|| crowds[side].create(&mut clients[side]));
            clients[side].call("DELETE", &created, "");
        }
        let [alone, among] = samples.map(|samples| samples.median_ms());
        let name = crowds[1].name();
        println!(
            "| {name} | {each_kb} | {fds} | {percent:.2}% | {alone:.3} | {among:.3} | {:.2} |",
            among / alone
        );
    }
}
