//! Checkpoints, rollbacks, forks, commits and diffs.

use std::io;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;

use serde_json::{Value, json};

use crate::baselines::{bare_bwrap, bash, succeed};
use crate::daemon::Daemon;
use crate::report::{Samples, header, row};
use crate::sessions::PAUSE;

const ROUNDS: usize = 100;
const LARGE: usize = 100_000;

fn field(reply: &str, pointer: &str) -> String {
    serde_json::from_str::<Value>(reply).unwrap().pointer(pointer).unwrap().as_str().unwrap().into()
}

pub fn branch() {
    let daemon = Daemon::start(&[]);
    header();
    for files in [1000, LARGE] {
        let (workspace, mut client) = (daemon.workspace(&files.to_string(), files), daemon.client());
        succeed(&mut Command::new("sync"));
        let session = client.create(&json!({ "workspace": { "path": workspace } }));
        let [mut baseline, mut checkpoint, mut rollback, mut fork, mut fork_and_run, mut looped] =
            <[Samples; 6]>::default();
        for round in 0..ROUNDS {
            sleep(PAUSE);
            baseline.time(|| bare_bwrap(&workspace));

            client.run(&session, &format!("echo {round} >d0/f{round}.txt"));
            sleep(PAUSE);
            let made = checkpoint.time(|| client.call("POST", &format!("{session}/checkpoints"), ""));
            let chosen = json!({ "checkpoint_id": field(&made, "/checkpoint_id") }).to_string();

            let mut write_and_roll_back = || {
                client.run(&session, "echo x >d1/f100.txt");
                client.call("POST", &format!("{session}/rollback"), &chosen);
            };
            sleep(PAUSE);
            rollback.time(&mut write_and_roll_back);
            looped.time(&mut write_and_roll_back);

            sleep(PAUSE);
            let child = fork_and_run.time(|| {
                let reply = fork.time(|| client.call("POST", &format!("{session}/fork"), &chosen));
                let child = format!("/v1/isolated/session/{}", field(&reply, "/sessions/0/session_id"));
                client.run(&child, "true");
                child
            });
            client.call("DELETE", &child, "");
        }
        row(&format!("Bare bwrap, {files} files (baseline)"), &baseline, None);
        row("Checkpoint after a small write", &checkpoint, Some(&baseline));
        row("A small write and a rollback", &rollback, Some(&baseline));
        row("The same, straight after another", &looped, Some(&baseline));
        row("Fork of a checkpoint, from the warm pool", &fork, Some(&baseline));
        row("The same, and a first `true`", &fork_and_run, Some(&baseline));
    }
}

pub fn commit() {
    let daemon = Daemon::start(&[]);
    let (workspace, mut client) = (daemon.workspace("w", LARGE), daemon.client());
    let [source, target] = ["source", "target"].map(|name| workspace.with_file_name(name));
    for copy in [&source, &target] {
        succeed(Command::new("cp").arg("-a").arg(&workspace).arg(copy));
    }
    let [mut baseline, mut committed] = <[Samples; 2]>::default();
    for round in 0..10 {
        // The length changes too, since rsync would miss an edit within the same second.
        let edit = format!("for n in $(seq 0 99); do echo {round} >>d$((n * 10))/f$((n * 1000)).txt; done");
        succeed(bash(&edit).current_dir(&source));
        let session = client.create(&json!({ "workspace": { "path": workspace } }));
        client.run(&session, &edit);
        succeed(&mut Command::new("sync"));
        baseline.time(|| {
            succeed(Command::new("rsync").args(["-aHAX", "--delete"]).arg(source.join("")).arg(&target))
        });
        succeed(&mut Command::new("sync"));
        let reply = committed.time(|| client.call("POST", &format!("{session}/commit"), ""));
        assert!(reply.contains(r#""modified":100"#), "{reply}");
        client.call("DELETE", &session, "");
    }
    header();
    row("`rsync -aHAX --delete`, 100 of 100,000 files changed (baseline)", &baseline, None);
    row("Commit of the same, flushed to disk", &committed, Some(&baseline));
}

/// Copies 200 MB of this machine's own headers, scripts and libraries into `data`.
const GATHER: &str = "mkdir data; find /usr/include /usr/share /usr/lib -type f -readable -size -4M -printf '%s %p\\0' |
    awk 'BEGIN { RS = ORS = \"\\0\" } sum < 2e8 { sum += $1; sub(/^[0-9]+ /, \"\"); print }' | xargs -0 cp --parents -t data";

pub fn diff() {
    let daemon = Daemon::start(&[]);
    let (workspace, plain, mut client) =
        (daemon.workspace("w", 1000), daemon.workspace("plain", 0), daemon.client());
    let session = client.create(&json!({ "workspace": { "path": workspace } }));
    client.run(&session, GATHER);
    succeed(bash(GATHER).current_dir(&plain));
    succeed(&mut Command::new("sync"));
    let (theirs, ours) = (plain.join("tar.tgz"), plain.join("diff.tgz"));
    let [mut baseline, mut exported] = <[Samples; 2]>::default();
    for _ in 0..3 {
        baseline
            .time(|| succeed(Command::new("tar").arg("czf").arg(&theirs).arg("data").current_dir(&plain)));
        let mut file = io::BufWriter::with_capacity(128 << 10, std::fs::File::create(&ours).unwrap());
        exported.time(|| client.copy("GET", &format!("{session}/diff"), "", &mut file));
    }
    let megabytes = |path: &Path| path.metadata().unwrap().len() as f64 / 1e6;
    header();
    row(&format!("`tar czf` of 200 MB, giving {:.1} MB (baseline)", megabytes(&theirs)), &baseline, None);
    row(&format!("Diff of the same, giving {:.1} MB", megabytes(&ours)), &exported, Some(&baseline));
}
