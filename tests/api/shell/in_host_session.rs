//! `/session`: what a shell on the host does that an isolated one does not.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Daemon, HostDaemon, Route, Shell, eventually};

#[test]
fn a_session_from_create_to_delete() {
    let daemon = HostDaemon::start();
    let id =
        daemon.request("POST", "/session", &[], b"").json(200)["session_id"].as_str().unwrap().to_owned();
    let run = |body| daemon.stream(&format!("/session/{id}/run"), body).finish();
    let first = run(json!({ "command": "echo out; echo err >&2", "cwd": "/usr" }));
    assert_eq!((first.texts("init"), first.texts("stdout")), (vec![&*id], vec!["out\n", "err\n"]));
    assert!(first.last()["type"] == "execution_complete" && first.last()["exit_code"].is_null());
    let second = run(json!({ "command": "pwd; exit 3" }));
    assert_eq!((&*second.stdout(), &second.last()["error"]["ename"]), ("/usr\n", &json!("CommandExecError")));

    let url = format!("/session/{id}");
    daemon.post(&format!("{url}/run"), json!({})).assert_error(400, "INVALID_REQUEST_BODY", "command");
    daemon.delete(&url).json(200);
    daemon.delete(&url).assert_error(404, "CONTEXT_NOT_FOUND", &id);
    daemon.post(&format!("{url}/run"), json!({ "command": "true" })).assert_error(500, "RUNTIME_ERROR", &id);
}

#[test]
fn create_makes_its_directory_and_is_bounded() {
    let daemon = Daemon::builder().args(["--max-shell-sessions", "1"]).start_with(Shell::Bash);
    daemon.post("/session", json!({ "cwd": "/etc/passwd/x" })).assert_error(
        400,
        "INVALID_REQUEST_BODY",
        "passwd",
    );
    let id = daemon.post("/session", json!({ "cwd": "~/a/b" })).json(200)["session_id"].take();
    let url = format!("/session/{}", id.as_str().unwrap());
    let run = daemon.stream(&format!("{url}/run"), json!({ "command": "pwd" })).finish();
    assert_eq!(run.stdout(), format!("{}\n", daemon.path("home/a/b").display()));
    daemon.post("/session", json!({})).assert_error(429, "LIMIT_EXCEEDED", "max_shell_sessions");
    daemon.delete(&url).json(200);
    daemon.post("/session", json!({})).json(200);
}

#[test]
fn delete_ends_its_runs_and_jobs_and_no_others() {
    let daemon = HostDaemon::start();
    let (session, other) = (daemon.runner(Route::Session), daemon.runner(Route::Session));
    other.ok("sleep 300 &");
    session.run("sleep 301 & exit");
    let detached = session.ok("sleep 302 & setsid sleep 303 & echo $!");
    let mut events = session.start(json!({ "command": "sleep 304 & sleep 305 | cat" }));
    eventually("all sleep", || session.sleepers() == "301 302 303 304 305");
    daemon.delete(&format!("/command?id={}", events.id())).json(200);
    assert_eq!((&*session.sleepers(), &*other.sleepers()), ("303", "300"));
    assert_eq!(events.finish().last()["error"]["traceback"], json!(["signal: terminated"]));
    other.ok(&format!("kill {detached}"));
}

#[test]
fn a_session_survives_the_loss_of_its_files() {
    let daemon = HostDaemon::start();
    let session = daemon.runner(Route::Session);
    session.ok("A=kept");
    session.ok("true");
    daemon.in_namespace("until find /dev/shm -mindepth 1 -delete; do :; done");
    assert_eq!(session.ok("echo $A"), "kept\n");
}

#[test]
fn a_session_recovers_from_a_full_spool() {
    let daemon = HostDaemon::start();
    let session = daemon.runner(Route::Session);
    session.ok("true");
    daemon.in_namespace("mount -o remount,size=1M /dev/shm; ! cat /dev/zero >/dev/shm/filler 2>&-");
    session.post(json!({ "command": "A=lost" })).assert_error(500, "RUNTIME_ERROR", "No space");
    daemon.in_namespace("rm /dev/shm/filler");
    session.ok("A=kept");
    session.start(json!({ "command": "sleep 300", "timeout": 100 })).finish();
    assert_eq!(session.ok("echo $A"), "kept\n");
}

#[test]
fn a_run_that_locks_its_output_spares_the_next() {
    let daemon = Daemon::builder().unprivileged(true).start_with(Shell::Bash);
    let session = daemon.runner(Route::Session);
    for _ in 0..3 {
        session.ok("chmod a-w /dev/stdout");
        assert_eq!(session.ok("echo heard"), "heard\n");
    }
}

#[test]
fn sessions_and_commands_leave_nothing_behind() {
    let daemon = Daemon::builder().args(["--pool-size", "0"]).start_with(Shell::Bash);
    let count = |path: &str| fs::read_dir(format!("/proc/{}/{path}", daemon.pid())).unwrap().count();
    // This starts the watchdog and the drain, whose sockets the daemon keeps.
    let first = daemon.runner(Route::Session);
    first.ok("sleep 300 &");
    daemon.delete(&first.url).json(200);
    let descriptors = count("fd");
    for _ in 0..30 {
        let session = daemon.runner(Route::Session);
        let events = session.start(json!({ "command": "sleep 300" }));
        daemon.stream("/command", json!({ "command": "echo ok" })).finish();
        daemon.delete(&session.url).json(200);
        assert_eq!(events.finish().exit_code(), -1);
    }
    eventually("all is released", || {
        count("fd") <= descriptors && count("root/dev/shm") == 0 && daemon.has_no_workload()
    });
}

#[test]
fn a_restart_removes_what_a_killed_daemon_left() {
    let builder = Daemon::builder().prelude("mkdir -p shm; mount --bind shm /dev/shm");
    let mut killed = HostDaemon(builder.clone().start());
    let living = HostDaemon(builder.clone().args(["--upper-root", "{dir}/other"]).start());
    let session = living.runner(Route::Session);
    killed.runner(Route::Session).ok("true");
    killed.0.signal(Signal::KILL);
    let left = || fs::read_dir(builder.path("shm")).unwrap().count();
    assert_eq!(left(), 2);
    let _restarted = builder.clone().start();
    assert_eq!((left(), &*session.ok("echo ok")), (1, "ok\n"));
}
