//! Snapshots: taking them, starting from them, and moving them to another daemon.

mod faults;
mod images;
mod listing;
mod shell;
mod workspaces;

use std::fs;

use serde_json::{Value, json};

use crate::support::{Daemon, Session, test_image};

/// Prints all that a snapshot must keep of the files under the current directory. BusyBox can run it. Its own
/// link count is left out, since an overlay goes on counting the deleted names of a lower layer's file.
const LOOK: &str = r#"list() {
    find . \( -path ./proc -o -path ./sys -o -path ./dev -o -path ./run -o -path ./etc/hosts -o -path ./etc/hostname \
        -o -path ./etc/resolv.conf -o -path ./etc/mtab \) -prune -o "$@"
}
{ list -type d -exec stat -c '%n %a %u:%g' {} +
  list ! -type d -exec stat -c '%N %F %a %u:%g %h %s %Y' {} + | sed -E '/^..bin/s/(:0) [0-9]+/\1/'
  list -type f -size -64 -exec md5sum {} +; } | sort"#;

fn look(session: &Session, directory: &str) -> String {
    session.ok(&format!("(cd {directory} && {LOOK})"))
}

fn on_busybox(daemon: &Daemon) -> Session<'_> {
    daemon.load("busybox", &fs::read(test_image("busybox-docker.tar")).unwrap());
    daemon.create(json!({ "image": "busybox" }))
}

/// Returns its id.
#[track_caller]
fn take(session: &Session, body: Value) -> String {
    session.post("/snapshots", body).json(201)["snapshot_id"].as_str().unwrap().into()
}

#[track_caller]
fn start_from<'a>(daemon: &'a Daemon, snapshot: &str) -> Session<'a> {
    daemon.create(json!({ "snapshot_id": snapshot }))
}

#[track_caller]
fn save(daemon: &Daemon, snapshot: &str) -> Vec<u8> {
    let reply = daemon.get(&format!("/v1/images/save?source={snapshot}"));
    assert_eq!(reply.status, 200, "{}", reply.text());
    reply.body
}

/// Saves a snapshot, and loads it on another daemon. Returns the archive.
#[track_caller]
fn carry(from: &Daemon, snapshot: &str, to: &Daemon) -> Vec<u8> {
    let archive = save(from, snapshot);
    to.request("POST", "/v1/images/load", &[], &archive).json(200);
    archive
}

/// Kills the daemon, and starts another on its state.
fn restart(daemon: Daemon) -> Daemon {
    let builder = daemon.builder.clone();
    drop(daemon);
    builder.start()
}

fn count(daemon: &Daemon, directory: &str) -> usize {
    daemon.path("state").join(directory).read_dir().unwrap().count()
}
