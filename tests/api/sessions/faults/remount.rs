//! A remount that fails never leaves a session writing where no diff or commit looks.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{Daemon, Reply, Session};

const ROUTES: [&str; 3] = ["/rollback", "/commit", "/checkpoints"];

/// Makes a request that remounts the workspace, while each `call` fails in the sandbox's init.
fn remount_with_fault<'a>(daemon: &'a Daemon, route: &str, call: &str) -> (Session<'a>, Reply) {
    let (session, _) = daemon.session("");
    let body = match route {
        "/rollback" => json!({ "checkpoint_id": session.checkpoint() }),
        "/commit" => json!({ "reset_upper_after": true }),
        _ => json!({}),
    };
    session.ok("echo 1 >before");
    let [init] = daemon.descendants_named("execd-init")[..] else { panic!("there should be one sandbox") };
    let mut strace = Command::new("strace")
        .args(["-p", &init.to_string(), &format!("--trace={call}"), &format!("--inject={call}:error=ENOMEM")])
        .stderr(Stdio::piped())
        .spawn()
        .expect("THESE TESTS NEED strace");
    let mut trace = BufReader::new(strace.stderr.take().unwrap()).lines();
    assert!(trace.next().unwrap().unwrap().contains("attached"));
    let reply = session.post(route, body);
    strace.kill().unwrap();
    strace.wait().unwrap();
    assert!(trace.any(|line| line.unwrap().contains("(INJECTED)")), "{route}: {}", reply.text());
    (session, reply)
}

#[test]
fn a_failure_after_the_new_layer_is_mounted_ends_the_session_and_keeps_its_changes() {
    let daemon = Daemon::builder().args(["--pool-size=0"]).start();
    for route in ROUTES {
        // Init duplicates the new mounts' descriptors for its reply.
        let (session, reply) = remount_with_fault(&daemon, route, "fcntl");
        // The commit itself was applied.
        if route != "/commit" {
            reply.assert_error(409, "SESSION_ENDED", "");
        }
        assert_eq!(session.get("").json(200)["status"], "dead", "{route}");
        assert_eq!(daemon.descendants_named("execd-init"), [0; 0]);
        assert_eq!(session.diff_names(), ["before"], "{route}");
    }
}

#[test]
fn a_failure_before_anything_is_mounted_leaves_the_session_as_it_was() {
    let daemon = Daemon::builder().args(["--pool-size=0"]).start();
    for route in ["/rollback", "/commit"] {
        let (session, reply) = remount_with_fault(&daemon, route, "fsopen");
        reply.assert_error(500, "RUNTIME_ERROR", "mount an overlay");
        session.ok("echo 2 >later");
        assert_eq!(session.diff_names(), ["before", "later"], "{route}");
        session.delete("").json(200);
    }
}
