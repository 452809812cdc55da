//! What a snapshot costs, beside `podman commit`.

use std::process::Command;
use std::thread::sleep;

use serde_json::json;

use crate::baselines::succeed;
use crate::daemon::Daemon;
use crate::podman::{DEBIAN, Podman, debian_archive};
use crate::report::{Samples, header, row};
use crate::sessions::PAUSE;

const ROUNDS: usize = 30;
const WRITE: &str = "echo small >/etc/written";

pub fn take() {
    let podman = Podman::start();
    let mut baseline = Samples::default();
    succeed(&mut Command::new("sync"));
    for round in 0..ROUNDS {
        let container = format!("written-{round}");
        succeed(podman.run().args(["--name", &container, DEBIAN, "sh", "-c", WRITE]));
        baseline.time(|| succeed(podman.command().args(["commit", "--quiet", &container])));
    }
    drop(podman);

    let daemon = Daemon::start(&[]);
    daemon.load(&debian_archive());
    succeed(&mut Command::new("sync"));
    let mut client = daemon.client();
    let mut taken = Samples::default();
    for _ in 0..ROUNDS {
        let session = client.create(&json!({ "image": DEBIAN }));
        client.run(&session, WRITE);
        sleep(PAUSE);
        taken.time(|| client.call("POST", &format!("{session}/snapshots"), ""));
        client.call("DELETE", &session, "");
    }
    header();
    row("`podman commit` after a small write (baseline)", &baseline, None);
    row("Snapshot after a small write, flushed", &taken, Some(&baseline));
}
