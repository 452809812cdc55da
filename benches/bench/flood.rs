//! What a session that floods its readers with output does to a neighbour.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::daemon::Daemon;
use crate::report::{Samples, header, row};

const RUNS: usize = 8;
/// For the runs to start.
const WARM_UP: Duration = Duration::from_secs(1);
const MEASURED: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);

struct Count<'a>(&'a AtomicUsize);

impl Write for Count<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.fetch_add(bytes.len(), Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Times `true` in one session while another runs `code`. Also returns the MB a second that were read.
fn beside(daemon: &Daemon, name: &str, code: &str) -> (Samples, f64) {
    let mut client = daemon.client();
    let workspace = json!({ "path": daemon.workspace(name, 1) });
    let quiet = client.create(&json!({ "workspace": workspace }));
    let busy = client.create(&json!({ "workspace": workspace, "limits": { "cpus": 0.5 } }));
    let url = format!("{busy}/run");
    let body = json!({ "code": code }).to_string();
    let received = AtomicUsize::new(0);
    scope(|scope| {
        for _ in 0..RUNS {
            scope.spawn(|| daemon.client().copy("POST", &url, &body, &mut Count(&received)));
        }
        sleep(WARM_UP);
        received.store(0, Relaxed);
        let began = Instant::now();
        let mut samples = Samples::default();
        while began.elapsed() < MEASURED {
            sleep(PAUSE);
            samples.time(|| client.run(&quiet, "true"));
        }
        let rate = received.load(Relaxed) as f64 / 1e6 / began.elapsed().as_secs_f64();
        client.call("DELETE", &busy, "");
        (samples, rate)
    })
}

pub fn neighbour() {
    let daemon = Daemon::start(&[]);
    let (baseline, _) = beside(&daemon, "loops", "while :; do :; done");
    let (flooded, rate) = beside(&daemon, "floods", "yes");
    header();
    row(
        &format!("`true` beside {RUNS} busy loops in a session with `cpus: 0.5` (baseline)"),
        &baseline,
        None,
    );
    row(&format!("Beside {RUNS} runs of `yes` there, to fast readers"), &flooded, Some(&baseline));
    println!("\nThose readers got {rate:.0} MB of events a second.");
}
