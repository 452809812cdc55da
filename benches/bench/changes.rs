//! What filters save, and how changes, patch and commit grow with the number of files.

use std::io;
use std::process::Command;

use serde_json::json;

use crate::baselines::{bash, succeed};
use crate::daemon::Daemon;
use crate::report::{Samples, header, row};

const IGNORED: usize = 20_000;

/// Code that makes this many small files in `directory`, a hundred to a subdirectory.
fn make_files(directory: &str, count: usize, extension: &str) -> String {
    format!(
        "for ((d = 0; d < {count} / 100; d++)); do mkdir -p {directory}/d$d
            for f in {{1..100}}; do echo $d $f >{directory}/d$d/f$f.{extension}; done
        done"
    )
}

pub fn filtered() {
    const REPOSITORY: &str = "printf 'node_modules\\n*.o\\n' >.gitignore; git init -q; git add -A
        git -c user.name=n -c user.email=e commit -qm m";
    let daemon = Daemon::start(&[]);
    let workspace = daemon.workspace("w", 1000);
    succeed(bash(REPOSITORY).current_dir(&workspace));
    let mut client = daemon.client();
    header();
    for (rule, directory, extension) in [("node_modules", "node_modules", "js"), ("*.o", "build", "o")] {
        let session = client.create(&json!({ "workspace": { "path": workspace } }));
        client.run(&session, &make_files(directory, IGNORED, extension));
        succeed(&mut Command::new("sync"));
        let [mut baseline, mut patched] = <[Samples; 2]>::default();
        for round in 0..30 {
            client.run(&session, &format!("echo {round} | tee -a d0/f0.txt d1/f100.txt"));
            let patch =
                patched.time(|| client.call("GET", &format!("{session}/diff?format=patch&git=true"), ""));
            assert_eq!(patch.matches("diff --git").count(), 2, "{patch}");
            baseline.time(|| client.run(&session, "git add -A && git diff --cached"));
        }
        let work = format!("`git add -A; git diff --cached`: two edits, {IGNORED} files ignored as `{rule}`");
        row(&format!("{work} (baseline)"), &baseline, None);
        row("Patch of the same with `git=true`", &patched, Some(&baseline));
        client.call("DELETE", &session, "");
    }
}

/// The times of changes, patch and commit, for this many new files.
fn time_new_files(daemon: &Daemon, files: usize) -> [Samples; 3] {
    let mut client = daemon.client();
    let [mut listed, mut patched, mut committed] = <[Samples; 3]>::default();
    for round in 0..3 {
        let workspace = daemon.workspace(&format!("{files}-{round}"), 0);
        let session = client.create(&json!({ "workspace": { "path": workspace } }));
        client.run(&session, &make_files(".", files, "txt"));
        succeed(&mut Command::new("sync"));
        for _ in 0..3 {
            listed.time(|| client.copy("GET", &format!("{session}/changes"), "", &mut io::sink()));
            patched.time(|| client.copy("GET", &format!("{session}/diff?format=patch"), "", &mut io::sink()));
        }
        let reply = committed.time(|| client.call("POST", &format!("{session}/commit"), ""));
        assert!(reply.contains(&format!(r#""added":{}"#, files + files / 100)), "{reply}");
        client.call("DELETE", &session, "");
        std::fs::remove_dir_all(workspace).unwrap();
    }
    [listed, patched, committed]
}

pub fn growth() {
    let daemon = Daemon::start(&[]);
    let [small, large] = [20_000, 200_000].map(|files| time_new_files(&daemon, files));
    header();
    for ((work, small), large) in ["Changes", "Patch", "Commit"].iter().zip(&small).zip(&large) {
        row(&format!("{work} of 20,000 new files (baseline)"), small, None);
        row("The same of 200,000", large, Some(small));
    }
}
