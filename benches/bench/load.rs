//! Sessions made and ended without pause, and a whole rollout.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::baselines::{Runc, bare_bwrap, bash, bwrap, succeed};
use crate::daemon::{Daemon, each_isolator, is_peer};
use crate::podman::{DEBIAN, Podman, debian_archive};
use crate::report::{Samples, header, row};
use crate::worker::{Floor, Worker};

const CLIENTS: usize = 4;
/// The kinds of work take turns, so that a drift in the machine's speed touches all alike.
const TURNS: u32 = 12;
const TURN: Duration = Duration::from_secs(1);
/// Comes before each turn and does not count, so that what the pool has stocked is used up.
const WARM_UP: Duration = Duration::from_millis(250);

type Cycle<'a> = Box<dyn FnMut() + Send + 'a>;

/// One kind of work, and its times so far.
struct Rate<'a> {
    work: String,
    /// Gives each client the cycle that it repeats.
    prepare: Box<dyn Fn() -> Cycle<'a> + 'a>,
    cycles: Samples,
    /// Summed over the clients.
    client_time: Duration,
}

impl<'a> Rate<'a> {
    fn new<F: FnMut() + Send + 'a>(work: &str, prepare: impl Fn() -> F + 'a) -> Self {
        let prepare = Box::new(move || Box::new(prepare()) as Cycle);
        Self { work: work.into(), prepare, cycles: Samples::default(), client_time: Duration::ZERO }
    }

    fn of_worker(work: &str, start: impl Fn() -> Worker + 'a) -> Self {
        Self::new(work, move || {
            let mut worker = start();
            move || worker.cycle()
        })
    }

    fn of_sessions(work: &str, daemon: &'a Daemon, body: &'a Value) -> Self {
        Self::new(work, move || {
            let mut client = daemon.client();
            move || {
                let session = client.create(body);
                client.run(&session, "true");
                client.call("DELETE", &session, "");
            }
        })
    }

    fn of_one_shots(work: &str, daemon: &'a Daemon, session: &Value) -> Self {
        let body = json!({ "session": session, "code": "true" }).to_string();
        Self::new(work, move || {
            let (mut client, body) = (daemon.client(), body.clone());
            move || {
                let events = client.call("POST", "/v1/isolated/run", &body);
                assert!(events.contains("execution_complete"), "{events}");
            }
        })
    }

    fn take_turn(&mut self) {
        let mut cycles = [(); CLIENTS].map(|()| (self.prepare)());
        let began = Instant::now();
        let client = |cycle: &mut Cycle| {
            while began.elapsed() < WARM_UP {
                cycle();
            }
            let (mut samples, warmed_up) = (Samples::default(), Instant::now());
            while began.elapsed() < WARM_UP + TURN {
                samples.time(&mut *cycle);
            }
            (samples, warmed_up.elapsed())
        };
        std::thread::scope(|scope| {
            for thread in cycles.each_mut().map(|cycle| scope.spawn(|| client(cycle))) {
                let (samples, elapsed) = thread.join().unwrap();
                self.cycles.absorb(samples);
                self.client_time += elapsed;
            }
        });
        drop(cycles);
        // For the kernel's deferred clean-up, and the pool's refill.
        std::thread::sleep(TURN / 2);
    }

    fn per_second(&self) -> f64 {
        (self.cycles.count() * CLIENTS) as f64 / self.client_time.as_secs_f64()
    }
}

/// The first is the baseline.
fn compare(mut rates: Vec<Rate>) {
    for _ in 0..TURNS {
        rates.iter_mut().for_each(Rate::take_turn);
    }
    println!(
        "| Work, {CLIENTS} at a time | Cycles a second | Median, ms | p99, ms | Against the baseline |\n|---|---|---|---|---|"
    );
    for rate in &rates {
        let (median, p99) = (rate.cycles.median_ms(), rate.cycles.percentile_ms(99));
        let (work, per_second) = (&rate.work, rate.per_second());
        let ratio = per_second / rates[0].per_second();
        println!("| {work} | {per_second:.1} | {median:.2} | {p99:.2} | {ratio:.2} times its rate |");
    }
}

pub fn throughput() {
    let daemons = each_isolator(&[]);
    let first = &daemons[0].1;
    let (workspace, runc) = (&first.workspace("w", 1000), &Runc::new(first.workspace("runc", 0)));
    let (podman, floor) = (&Podman::start(), &Floor::compile(&first.workspace("floor", 0)));
    let on_directory = json!({ "overlays": [{ "path": workspace, "persist": false }] });
    let on_image = json!({ "image": DEBIAN });
    let mut rates = vec![Rate::new("Bare bwrap, running `true` (baseline)", || || bare_bwrap(workspace))];
    for (name, daemon) in &daemons {
        rates.push(Rate::of_sessions(&format!("Create, `true`, delete; {name}"), daemon, &on_directory));
    }
    if !is_peer() {
        rates.push(Rate::of_one_shots("A one-shot `true`; native", &daemons[1].1, &on_directory));
        first.load(&debian_archive());
        rates.push(Rate::of_sessions("Create, `true`, delete; an image with its network", first, &on_image));
    }
    rates.extend([
        Rate::new("Floor for bwrap: bare bwrap, running `bash -c true`", || {
            || succeed(bwrap(workspace).args(["/bin/bash", "-c", "true"]))
        }),
        Rate::of_worker("Floor for native: the same sandbox from a C loop", || floor.start(workspace, &[])),
        Rate::of_worker("Floor for an image: that loop with a network namespace", || {
            floor.start(workspace, &["network"])
        }),
        Rate::of_worker("Sandlock, running `bash -c true`", || Worker::sandlock(workspace)),
        Rate::new("`runc run`, running `true`", || || runc.run()),
        Rate::new("`podman run --rm`, running `bash -c true`", || {
            || succeed(podman.run().args(["--rm", DEBIAN, "bash", "-c", "true"]))
        }),
    ]);
    compare(rates);
}

/// What each part of a sandbox costs the kernel.
pub fn floor() {
    let daemon = Daemon::start(&[]);
    let (workspace, floor) = (&daemon.workspace("w", 1000), &Floor::compile(&daemon.workspace("floor", 0)));
    let kinds: [(&str, &[&str]); 7] = [
        ("The C loop (baseline)", &[]),
        ("Without the covers in `/proc`", &["covers"]),
        ("Without bash's locale", &["locale"]),
        ("Without the home's overlay", &["home"]),
        ("Without six of its nine tmpfs", &["scratch"]),
        ("Without the seccomp filter", &["seccomp"]),
        ("Without any of those", &["covers", "locale", "home", "scratch", "seccomp"]),
    ];
    compare(kinds.map(|(work, parts)| Rate::of_worker(work, move || floor.start(workspace, parts))).into());
}

const TEST: &str = "import unittest, calc\nclass Calc(unittest.TestCase):\n def test(self): self.assertEqual(calc.add(1, 2), 3)\n";
const EDIT: &str = "sed -i 's/a - b/a + b/' calc.py";
const CHECK: &str = "/usr/bin/python3 -Bm unittest test_calc 2>/dev/null";

pub fn rollout() {
    let daemons = each_isolator(&[]);
    let workspace = daemons[0].1.workspace("repository", 10_000);
    std::fs::write(workspace.join("calc.py"), "def add(a, b): return a - b\n").unwrap();
    std::fs::write(workspace.join("test_calc.py"), TEST).unwrap();
    let git = "git init -q && git add . && git -c user.name=bench -c user.email=bench@example.com commit -qm files && sync";
    succeed(bash(git).current_dir(&workspace));
    let body = json!({ "workspace": { "path": workspace } });
    let ([mut baseline, mut work], mut ours) = (<[Samples; 2]>::default(), <[Samples; 2]>::default());
    let mut clients: Vec<_> = daemons.iter().map(|(_, daemon)| daemon.client()).collect();
    let in_bwrap =
        |code: String| succeed(bwrap(&workspace).arg("--chdir").arg(&workspace).args(["bash", "-ec", &code]));
    for _ in 0..40 {
        baseline.time(|| in_bwrap(format!("{EDIT}; {CHECK}; git status --short | grep -q calc.py")));
        work.time(|| in_bwrap(format!("{EDIT}; {CHECK}")));
        for (client, samples) in clients.iter_mut().zip(&mut ours) {
            samples.time(|| {
                let session = client.create(&body);
                client.run(&session, EDIT);
                client.run(&session, CHECK);
                assert!(client.call("GET", &format!("{session}/changes"), "").contains("calc.py"));
                client.call("DELETE", &session, "");
            });
        }
    }
    header();
    row("Bare bwrap: edit, Python test, `git status`, on 10,000 files (baseline)", &baseline, None);
    row("The same without listing the changes", &work, Some(&baseline));
    for ((name, _), samples) in daemons.iter().zip(&ours) {
        row(&format!("Create, edit, Python test, `changes`, delete; {name}"), samples, Some(&baseline));
    }
}
