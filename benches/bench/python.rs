//! The Python package, beside this benchmark's own client. `benches/python_package.py` is the other half.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::json;

use crate::daemon::Daemon;
use crate::report::{Samples, header, row};

/// `make bench` installs the first. All three lie below the directory in which cargo runs a benchmark.
const PYTHON: &str = "target/python-venv/bin/python";
const SCRIPT: &str = "benches/python_package.py";
const IN_PRIVATE_NETWORK: &str = "python/tests/run.sh";
const RUNS_PER_TURN: usize = 200;

fn finish(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?} failed");
}

pub fn client() {
    let daemon = Daemon::start(&["--isolator", "native"]);
    let (url, workspace) = (format!("http://{}", daemon.address), daemon.workspace("w", 1000));
    let mut client = daemon.client();
    let session = client.create(&json!({ "workspace": { "path": workspace } }));

    let mut command = Command::new(PYTHON);
    command.args([SCRIPT, "live-runs", &url, session.rsplit('/').next().unwrap()]);
    let mut python = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut turns = BufReader::new(python.stdout.take().unwrap()).lines();
    let [mut baseline, mut package] = <[Samples; 2]>::default();
    for _ in 0..10 {
        writeln!(python.stdin.as_ref().unwrap(), "{RUNS_PER_TURN}").unwrap();
        let times = turns.next().expect("the script failed").unwrap();
        times
            .split(' ')
            .for_each(|nanoseconds| package.add(Duration::from_nanos(nanoseconds.parse().unwrap())));
        (0..RUNS_PER_TURN).for_each(|_| baseline.time(|| client.run(&session, "true")));
    }
    assert!(python.wait().unwrap().success());
    header();
    row("`true` in a live session, by this benchmark's client (baseline)", &baseline, None);
    row("The same by `session.run`", &package, Some(&baseline));
    println!();
    finish(Command::new(PYTHON).args([SCRIPT, "crowd", &url]).arg(workspace));
}

pub fn fleet() {
    let workspace = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let binaries = Path::new(env!("CARGO_BIN_EXE_execd")).parent().unwrap();
    let mut command = Command::new(IN_PRIVATE_NETWORK);
    command.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    // Cargo sets this, and it slows the start of every program.
    command.env_remove("LD_LIBRARY_PATH");
    finish(command.args([PYTHON, SCRIPT, "fleet"]).arg(workspace.path()));
}
