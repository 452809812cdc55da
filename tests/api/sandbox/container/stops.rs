//! Timeouts, pauses and limits reach every user's processes.

use serde_json::json;

use super::{AS_NOBODY, allowing, container};
use crate::support::eventually;

const SU: &str = "su nobody -s /bin/sh -c";

#[test]
fn a_timeout_ends_what_su_has_started_and_nothing_else() {
    let daemon = allowing().start();
    let session = container(&daemon, json!({}));
    let sleepers = || session.ok("pgrep -a sleep | cut -d' ' -f2- | sort; :");
    session.ok(&format!("{SU} 'sleep 300 &'"));
    // A process is as old as the next run until the clock's next tick.
    eventually("it is older", || {
        session.ok("ps -o etimes= -C sleep; :").trim().parse::<u32>().unwrap_or(0) > 0
    });
    let terminal = daemon.terminal(json!({ "isolated_session_id": session.created["session_id"] }));
    let mut client = terminal.connect("");

    // Whether PAM resets the limits depends on the host's configuration.
    let orphan = format!("{SU} 'prlimit --locks=unlimited: sleep 302 &'");
    let stubborn = format!("{SU} 'trap \"\" TERM; echo started; sleep 303'");
    let mut run = session.start(json!({ "code": format!("{orphan}; {stubborn}"), "timeout_seconds": 3 }));
    run.find(|event| event["text"] == "started\n" || event["type"] == "error");
    client.ask("$(setsid -f sleep 301 >/dev/null 2>&1; echo started)");
    run.for_each(drop);
    eventually("only the others' processes are left", || sleepers() == "sleep 300\nsleep 301\n");
}

#[test]
fn a_checkpoint_and_a_rollback_reach_other_users() {
    let daemon = allowing().start();
    let session = container(&daemon, json!({}));
    session.ok(&format!("chmod 777 .; {AS_NOBODY} sh -c 'exec 3>>log; echo 1 >&3; exec sleep 300' &"));
    eventually("it has written", || session.run("cat log").stdout() == "1\n");
    let reply = session.post("/commit", json!({ "reset_upper_after": true }));
    assert!(reply.status == 409 && reply.text().contains("(pid "), "{}", reply.text());
    let checkpoint = session.checkpoint();
    session.ok("echo 2 >>log");
    session.roll_back(&checkpoint);
    assert_eq!(session.ok("cat log; stat -c %u log; pgrep -c sleep; :"), "1\n65534\n0\n");
}

#[test]
fn limits_hold_after_su() {
    let daemon = allowing().args(["--pool-size", "0"]).start();
    let session = container(&daemon, json!({ "limits": { "memory_bytes": 64 << 20, "pids": 20 } }));
    let run = session.run(&format!("{SU} \"exec /usr/bin/python3 -c 'b\\\"x\\\" * (200 << 20)'\""));
    assert_eq!((run.exit_code(), &run.last()["reason"]), (137, &json!("memory")));
    let forks = session.fails(&format!("{SU} 'for i in $(seq 50); do sleep 300 & done'"));
    assert!(forks.to_lowercase().contains("fork"), "{forks}");
    session.delete("").json(200);
}
