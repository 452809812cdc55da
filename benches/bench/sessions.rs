//! What an isolated session costs to create, and to run code in.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::baselines::{Runc, bare_bwrap, bash, succeed};
use crate::daemon::{Daemon, each_isolator, is_peer};
use crate::report::{Samples, header, row};
use crate::worker::Worker;

const ROUNDS: usize = 100;
/// It may change the shell's state, so the shell saves that afterwards.
const NOT_PLAIN: &str = "cd d0 && echo $A && cd ..";
/// Comes before every sample, the baseline's too, so that each starts on a quiet machine and a
/// warm create finds the pool refilled.
pub const PAUSE: Duration = Duration::from_millis(40);

/// Times a create, and the same with a first `true`. Returns the session.
fn create_and_run(
    client: &mut crate::client::Client,
    body: &serde_json::Value,
    samples: &mut [Samples; 2],
) -> String {
    let [created, first_run] = samples;
    sleep(PAUSE);
    first_run.time(|| {
        let session = created.time(|| client.create(body));
        client.run(&session, "true");
        session
    })
}

pub fn create() {
    let daemon = Daemon::start(&[]);
    let unpooled = if is_peer() { Vec::new() } else { each_isolator(&["--pool-size", "0"]) };
    let (workspace, runc, mut client) =
        (daemon.workspace("used", 1000), Runc::new(daemon.workspace("runc", 0)), daemon.client());
    let used = json!({ "workspace": { "path": workspace } });
    let mut cold: Vec<_> =
        unpooled.iter().map(|(name, daemon)| (name, daemon.client(), Default::default())).collect();
    let ([mut baseline, mut container, mut deleted], [mut warm, mut unused]) =
        (<[Samples; 3]>::default(), <[[Samples; 2]; 2]>::default());
    // The kinds take turns, so that a drift in the machine's speed touches all alike.
    for round in 0..ROUNDS {
        sleep(PAUSE);
        baseline.time(|| bare_bwrap(&workspace));

        let session = create_and_run(&mut client, &used, &mut warm);
        sleep(PAUSE);
        deleted.time(|| client.call("DELETE", &session, ""));

        let new = json!({ "workspace": { "path": daemon.workspace(&format!("new{round}"), 1) } });
        let session = create_and_run(&mut client, &new, &mut unused);
        client.call("DELETE", &session, "");

        for (_, client, samples) in &mut cold {
            let session = create_and_run(client, &used, samples);
            client.call("DELETE", &session, "");
        }
    }
    let (mut sandlock, mut in_sandlock) = (Worker::sandlock(&workspace), Samples::default());
    // Apart, because runc changes the host's mounts for a moment, which can empty the pool.
    for _ in 0..ROUNDS / 2 {
        sleep(PAUSE);
        container.time(|| runc.run());
        sleep(PAUSE);
        in_sandlock.time(|| sandlock.cycle());
    }
    header();
    row("Bare bwrap (baseline)", &baseline, None);
    row("`runc run`", &container, Some(&baseline));
    row("Sandlock: start, `bash -c true` and end", &in_sandlock, Some(&baseline));
    let both = |work: &str, [created, first_run]: &[Samples; 2]| {
        row(work, created, Some(&baseline));
        row(&format!("{work}, and a first `true`"), first_run, Some(&baseline));
    };
    both(if is_peer() { "Create" } else { "Warm create" }, &warm);
    both(if is_peer() { "Create on a new workspace" } else { "Warm create on a new workspace" }, &unused);
    cold.iter().for_each(|(name, _, samples)| both(&format!("Cold create, {name}"), samples));
    row("Delete", &deleted, None);
}

pub fn run() {
    let daemon = Daemon::start(&[]);
    let (mut client, body) =
        (daemon.client(), json!({ "workspace": { "path": daemon.workspace("w", 1000) } }));
    let session = client.create(&body);
    let mut ratios = Vec::new();
    header();
    for (pace, pause, rounds) in [("back to back", Duration::ZERO, 2000), ("after a pause", PAUSE, ROUNDS)] {
        let [mut baseline, mut ping, mut run, mut not_plain] = <[Samples; 4]>::default();
        let measure = |samples: &mut Samples, work: &mut dyn FnMut()| {
            for _ in 0..rounds / 10 {
                sleep(pause);
                samples.time(&mut *work);
            }
        };
        for _ in 0..10 {
            measure(&mut baseline, &mut || succeed(&mut bash("true")));
            measure(&mut ping, &mut || drop(client.call("GET", "/ping", "")));
            measure(&mut run, &mut || client.run(&session, "true"));
            measure(&mut not_plain, &mut || client.run(&session, NOT_PLAIN));
        }
        row(&format!("Bare `bash -c true`, {pace} (baseline)"), &baseline, None);
        row(&format!("`/ping`, {pace}"), &ping, None);
        row(&format!("`true` in a live session, {pace}"), &run, Some(&baseline));
        row(&format!("`{NOT_PLAIN}` there, {pace}"), &not_plain, Some(&baseline));
        ratios.push(format!("{:.2} {pace}", (run.median_ms() - ping.median_ms()) / baseline.median_ms()));
    }
    let (mut beside, is_over) = (Samples::default(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut other = daemon.client();
            while !is_over.load(Ordering::Relaxed) {
                let session = other.create(&body);
                sleep(PAUSE / 2);
                other.call("DELETE", &session, "");
            }
        });
        (0..5000).for_each(|_| beside.time(|| client.run(&session, "true")));
        is_over.store(true, Ordering::Relaxed);
    });
    row("The same back to back, while the pool refills every 20 ms", &beside, None);
    println!("\n`true` less a `/ping`, as a share of the baseline: {}.", ratios.join(", "));
}
