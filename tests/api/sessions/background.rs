//! Background runs: status, logs and stop.

use serde_json::{Value, json};

use crate::support::{Daemon, Session, eventually};

fn finished(session: &Session, run: &str) -> Value {
    eventually("the run finishes", || session.get(run).json(200)["running"] == false);
    session.get(run).json(200)
}

fn logs(session: &Session, run: &str, cursor: u64) -> (String, u64) {
    let reply = session.get(&format!("{run}/logs?cursor={cursor}"));
    (reply.text(), reply.headers["EXECD-ISOLATED-TAIL-CURSOR"].to_str().unwrap().parse().unwrap())
}

#[test]
fn a_run_inherits_the_state_and_leaves_no_trace() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("mkdir d");
    session.ok("export A=1; cd d; mkfifo /tmp/go");
    let run = session
        .background("trap 'echo bye' EXIT; echo $A ${PWD##*/}; A=2; read </tmp/go; echo err >&2; (exit 3)");
    eventually("the first line is logged", || logs(&session, &run, 0) == ("1 d\n".into(), 4));
    let running = session.get(&run).json(200);
    assert!(
        running["running"] == true
            && running.get("exit_code").is_none()
            && running.get("finished_at").is_none()
    );

    assert_eq!(session.ok("echo >/tmp/go; echo $A"), "1\n");
    let status = finished(&session, &run);
    assert!(status["exit_code"] == 3 && status.get("error").is_none(), "{status}");
    assert_eq!(logs(&session, &run, 4), ("err\nbye\n".into(), 12));
    assert_eq!(logs(&session, &run, 99), (String::new(), 99));
    assert!(session.diff_names().is_empty());
}

#[test]
fn they_work_in_every_mode() {
    let daemon = Daemon::start();
    let path = daemon.workspace("");
    for mount in [json!({ "path": path, "mode": "ro" }), json!({ "path": path, "persist": false })] {
        let session = daemon.create(json!({ "overlays": [mount] }));
        let run = session.background("echo hi");
        assert_eq!(finished(&session, &run)["exit_code"], 0);
        assert_eq!(logs(&session, &run, 0).0, "hi\n");
    }
}

#[test]
fn stop_ends_one_run() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let (doomed, spared) = (session.background("sleep 301 & sleep 302"), session.background("sleep 303"));
    eventually("all three sleep", || session.run("pgrep -c sleep").stdout() == "3\n");
    session.delete(&doomed).json(200);
    assert_eq!(session.get(&doomed).json(200)["reason"], "interrupted");
    assert_eq!(session.ok("pgrep -a sleep | cut -d' ' -f2-"), "sleep 303\n");
    assert_eq!(session.get(&spared).json(200)["running"], true);
    session.delete(&doomed).json(200);
}

#[test]
fn a_long_log_keeps_its_end() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let run = session.background("seq 3000000");
    finished(&session, &run);
    let all: String = (1..=3_000_000).map(|number| format!("{number}\n")).collect();
    let (text, cursor) = logs(&session, &run, 0);
    assert!(cursor == all.len() as u64 && text == all[all.len() - (16 << 20)..]);
}

#[test]
fn a_run_that_loses_its_session_says_so() {
    let daemon = Daemon::start();
    let session = daemon.create(json!({ "workspace": { "path": daemon.workspace(""), "persist": {} } }));
    let run = session.background("sleep 300");
    session.delete("").json(200);
    assert_eq!(finished(&session, &run)["error"], "session terminated");
}

#[test]
fn bad_ids_cursors_and_counts_are_refused() {
    let daemon = Daemon::builder().args(["--max-runs-per-session", "2"]).start();
    let (session, _) = daemon.session("");
    for unknown in ["/runs/nope", "/runs/00000000-0000-4000-8000-000000000000/logs"] {
        session.get(unknown).assert_error(404, "SESSION_NOT_FOUND", "no run");
    }
    let [run, _] = [session.background("sleep 300"), session.background("sleep 300")];
    session.get(&format!("{run}/logs?cursor=-1")).assert_error(400, "INVALID_REQUEST_BODY", "cursor");
    session.post("/run", json!({ "code": "true" })).assert_error(
        429,
        "LIMIT_EXCEEDED",
        "max_runs_per_session",
    );
    session.delete(&run).json(200);
    session.ok("true");
}
