//! Random operations, through the API and the shell in turn, against a plain directory.

use std::process::Command;

use fastrand::Rng;
use serde_json::{Value, json};

use super::client::Files;
use crate::support::{Daemon, Reply, host};

const STEPS: usize = 50;
const START: &str =
    "mkdir -p a/b c; echo one >a/a; echo two >a/b/c; echo three >b; ln -s missing a/c; ln -s a c/b";
const DESCRIBE: &str = "find . -mindepth 1 -printf '%P %y %m\\n' | LC_ALL=C sort";
const CONTENTS: &str = "find . -type f | LC_ALL=C sort | xargs -r cat";

/// One operation as shell code, and as a request.
fn operation<'a>(random: &mut Rng, files: &'a Files) -> (String, Box<dyn FnOnce() -> Reply + 'a>) {
    let mut path =
        || (0..random.usize(1..=3)).map(|_| ["a", "b", "c"][random.usize(..3)]).collect::<Vec<_>>().join("/");
    let (path, other, text) = (path(), path(), format!("one {}\n", random.u16(..)));
    // `mkdir` alone makes no directory through a dangling link.
    let parents = |path: &str| format!("mkdir -p \"$(dirname \"$(realpath -m {path})\")\"");
    match random.usize(..8) {
        0 | 1 => (
            format!("{} && printf '{text}' >{path}", parents(&path)),
            Box::new(move || files.upload(&path, text)),
        ),
        2 => (
            format!("mkdir -p \"$(realpath -m {path})\""),
            Box::new(move || files.post("/directories", &path, json!({}))),
        ),
        3 => (format!("rm -f {path}"), Box::new(move || files.delete("/files", &path))),
        4 => (format!("rm -rf {path}"), Box::new(move || files.delete("/directories", &path))),
        5 => {
            let mode = [700, 750, 777][random.usize(..3)];
            (
                format!("chmod {mode} {path}"),
                Box::new(move || files.post("/files/permissions", &path, json!({ "mode": mode }))),
            )
        }
        6 => (
            format!("test -f {path} && sed -i --follow-symlinks s/o/0o/g {path}"),
            Box::new(move || files.post("/files/replace", &path, json!({ "old": "o", "new": "0o" }))),
        ),
        _ => {
            // To a name at the top, for which no parent has to be made.
            let top = if path.starts_with(&other[..1]) { "d".into() } else { other[..1].to_owned() };
            (format!("mv -T {path} {top}"), Box::new(move || files.rename(&path, &top)))
        }
    }
}

fn describe_through_the_api(files: &Files) -> (String, String) {
    let entries = files.get("/directories/list", ".", &[("depth", "99")]).json(200);
    let (mut lines, mut regular) = (Vec::new(), Vec::new());
    for (name, entry) in
        files.names("/directories/list", &[("depth", "99")]).into_iter().zip(entries.as_array().unwrap())
    {
        let kind = if entry["type"] == "symlink" { "l" } else { &entry["type"].as_str().unwrap()[..1] };
        lines.push(format!("{name} {kind} {}\n", entry["mode"]));
        regular.extend((kind == "f").then_some(name));
    }
    lines.sort();
    regular.sort();
    (lines.concat(), regular.iter().map(|name| files.read(name)).collect())
}

fn agree(seed: u64, unprivileged: bool, mut mount: Value) {
    let daemon = Daemon::builder().unprivileged(unprivileged).start();
    let (model, mut random) = (daemon.workspace(START), Rng::with_seed(seed));
    mount["path"] = json!(daemon.workspace(START));
    let session = daemon.create(json!({ "overlays": [mount] }));
    let files = Files::of(&session);
    for step in 0..STEPS {
        let (code, request) = operation(&mut random, &files);
        let should_work =
            Command::new("bash").args(["-c", &code]).current_dir(&model).output().unwrap().status.success();
        let context = format!("seed {seed}, step {step}: {code}");
        if step % 2 == 0 {
            let reply = request();
            assert_eq!(reply.status == 200, should_work, "{context}: {}", reply.text());
        } else {
            assert_eq!(session.run(&code).exit_code() == 0, should_work, "{context}");
        }
        let expected = (host(&model, DESCRIBE), host(&model, CONTENTS));
        assert_eq!((session.ok(DESCRIBE), session.ok(CONTENTS)), expected, "{context}");
        assert_eq!(describe_through_the_api(&files), expected, "{context}");
    }
}

#[test]
fn both_views_follow_a_plain_directory() {
    agree(1, false, json!({ "persist": true }));
    agree(2, false, json!({ "persist": false }));
    agree(3, false, json!({ "mode": "rw" }));
}

#[test]
fn both_views_follow_a_plain_directory_without_root() {
    agree(4, true, json!({ "persist": true }));
    agree(5, true, json!({ "persist": false }));
}
