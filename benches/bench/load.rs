//! Sessions made and ended without pause, and a whole rollout.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::baselines::{Runc, bare_bwrap, bash, bwrap, succeed};
use crate::daemon::each_isolator;
use crate::report::{Samples, header, row};

const CLIENTS: usize = 4;
const TURNS: u32 = 4;
const TURN: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Rate {
    cycles: Samples,
    elapsed: Duration,
}

impl Rate {
    /// Has each client repeat the cycle that `prepare` gives it, for one turn.
    fn measure<F: FnMut()>(&mut self, prepare: impl Fn() -> F + Sync) {
        let began = Instant::now();
        let client = || {
            let (mut cycle, mut samples) = (prepare(), Samples::default());
            while began.elapsed() < TURN {
                samples.time(&mut cycle);
            }
            samples
        };
        std::thread::scope(|scope| {
            [(); CLIENTS]
                .map(|()| scope.spawn(client))
                .into_iter()
                .for_each(|thread| self.cycles.absorb(thread.join().unwrap()));
        });
        self.elapsed += began.elapsed();
        // For the kernel's deferred clean-up, and the pool's refill.
        std::thread::sleep(TURN / 4);
    }

    fn per_second(&self) -> f64 {
        self.cycles.count() as f64 / self.elapsed.as_secs_f64()
    }
}

pub fn throughput() {
    let daemons = each_isolator(&[]);
    let (workspace, runc) = (daemons[0].1.workspace("w", 1000), Runc::new(daemons[0].1.workspace("runc", 0)));
    let body = json!({ "overlays": [{ "path": workspace, "persist": false }] });
    let [mut baseline, mut with_shell, mut shell, mut container] = <[Rate; 4]>::default();
    let mut ours = <[Rate; 2]>::default();
    for _ in 0..TURNS {
        baseline.measure(|| || bare_bwrap(&workspace));
        with_shell.measure(|| || succeed(bwrap(&workspace).args(["/bin/bash", "-c", "true"])));
        shell.measure(|| || succeed(&mut bash("true")));
        container.measure(|| || runc.run());
        for ((_, daemon), rate) in daemons.iter().zip(&mut ours) {
            rate.measure(|| {
                let (mut client, body) = (daemon.client(), &body);
                move || {
                    let session = client.create(body);
                    client.run(&session, "true");
                    client.call("DELETE", &session, "");
                }
            });
        }
    }
    println!(
        "| Work, {CLIENTS} at a time | Cycles a second | Median, ms | p99, ms | Against the baseline |\n|---|---|---|---|---|"
    );
    let print = |work: &str, rate: &Rate| {
        let (median, p99) = (rate.cycles.median_ms(), rate.cycles.percentile_ms(99));
        let ratio = rate.per_second() / baseline.per_second();
        println!(
            "| {work} | {:.0} | {median:.2} | {p99:.2} | {ratio:.2} times its rate |",
            rate.per_second()
        );
    };
    print("Bare bwrap, running `true` (baseline)", &baseline);
    print("Bare bwrap, running `bash -c true`", &with_shell);
    print("`bash -c true`, with no sandbox", &shell);
    print("`runc run`, running `true`", &container);
    daemons
        .iter()
        .zip(&ours)
        .for_each(|((name, _), rate)| print(&format!("Create, `true`, delete; {name}"), rate));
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
