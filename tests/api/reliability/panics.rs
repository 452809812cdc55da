//! A panic costs only the actor or the request that it happens in.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Daemon, HostDaemon, Route, Session, Shell, eventually, host};

const SLEEP: &str = "touch made; echo started; sleep 300";

fn wired(flags: &[&str]) -> HostDaemon {
    let builder = Daemon::builder().env("EXECD_FAILPOINTS", "{dir}/wires").args(flags.iter().copied());
    fs::create_dir(builder.path("wires")).unwrap();
    builder.start_with(Shell::Bash)
}

/// Makes the daemon panic at `place`, to which `provoke` leads it.
fn trip<T>(daemon: &Daemon, place: &str, provoke: impl FnOnce() -> T) -> T {
    let wire = daemon.path("wires").join(place);
    fs::write(&wire, "").unwrap();
    let result = provoke();
    eventually("the daemon panics", || !wire.exists());
    result
}

/// Runs `test` beside a session that must not notice. No process of the test's may be left.
fn beside_a_bystander(flags: &[&str], test: impl FnOnce(&HostDaemon)) {
    let daemon = wired(&[flags, &["--pool-size=0"]].concat());
    let (bystander, _) = daemon.session("");
    bystander.ok("A=1");
    let before = daemon.descendants();
    test(&daemon);
    eventually("its processes are gone", || daemon.descendants().iter().all(|pid| before.contains(pid)));
    assert_eq!(bystander.ok("echo $A"), "1\n");
}

fn has_status(session: &Session, status: &str) -> bool {
    let reply = session.get("");
    reply.status == 200 && reply.json(200)["status"] == status
}

#[test]
fn a_sessions_actor_takes_its_runs_and_terminals_along_and_leaves_its_layer() {
    beside_a_bystander(&["--max-sessions=2", "--max-runs=1"], |daemon| {
        let (session, workspace) = daemon.session("");
        let terminal = daemon.terminal(json!({ "isolated_session_id": session.created["session_id"] }));
        let _client = terminal.connect("");
        let mut run = session.start(json!({ "code": SLEEP }));
        run.next_line();
        let reply = trip(daemon, "SessionActor", || session.get("/changes"));
        assert_eq!(reply.status, 404, "{}", reply.text());
        assert_eq!(run.finish().last()["error"]["evalue"], "session terminated");
        eventually("the terminal is gone", || daemon.get(&terminal.url).status == 404);
        eventually("the layer is served", || has_status(&session, "destroyed"));
        session.commit();
        assert_eq!(host(&workspace, "ls"), "made\n");
        let successor = daemon.session_on(&workspace);
        successor.ok("true");
        successor.delete("").json(200);
    });
}

#[test]
fn a_sessions_task_ends_the_session_and_leaves_its_layer() {
    beside_a_bystander(&["--max-sessions=2"], |daemon| {
        for task in ["foreground", "background", "checkpoint"] {
            let (session, _) = daemon.session("");
            session.ok("touch made; sleep 300 &");
            match task {
                "foreground" => assert_eq!(trip(daemon, "run", || session.run(SLEEP)).exit_code(), -1),
                "background" => {
                    let run = trip(daemon, "run", || session.background(SLEEP));
                    session.delete(&run).json(200);
                    assert_eq!(session.get(&run).json(200)["error"], "session terminated");
                }
                // Its processes are paused at that moment.
                _ => drop(trip(daemon, "resume", || session.checkpoint())),
            }
            eventually("the session is dead", || has_status(&session, "dead"));
            session.post("/run", json!({ "code": "true" })).assert_error(
                409,
                "SESSION_ENDED",
                "internal error",
            );
            assert_eq!(session.diff_names(), ["made"]);
        }
    });
}

#[test]
fn a_route_gives_500() {
    beside_a_bystander(&[], |daemon| {
        trip(daemon, "route", || daemon.get("/ping")).assert_error(500, "RUNTIME_ERROR", "internal error");
    });
}

#[test]
fn a_commands_actor_ends_its_command() {
    beside_a_bystander(&["--max-commands=1"], |daemon| {
        let runner = daemon.runner(Route::Command);
        let mut run = runner.start(json!({ "command": SLEEP }));
        let id = run.id();
        run.next_line();
        trip(daemon, "CommandActor", || daemon.delete(&format!("/command?id={id}")));
        assert_eq!(run.finish().last()["type"], "error");
        eventually("the sleeper is gone", || runner.sleepers().is_empty());
        assert_eq!(runner.ok("echo ok"), "ok\n");
    });
}

#[test]
fn a_shell_sessions_actor_or_task_ends_that_session() {
    beside_a_bystander(&["--max-shell-sessions=2"], |daemon| {
        for place in ["ShellActor", "shell-run"] {
            let runner = daemon.runner(Route::Session);
            let mut run = runner.start(json!({ "command": SLEEP }));
            run.next_line();
            let reply = trip(daemon, place, || runner.post(json!({ "command": SLEEP })));
            assert!(reply.status >= 400 || reply.text().contains(r#""type":"error""#), "{}", reply.text());
            assert_eq!(run.finish().last()["type"], "error");
            eventually("the sleepers are gone", || runner.sleepers().is_empty());
            assert!(runner.post(json!({ "command": "true" })).status >= 400);
        }
        eventually("their directories are gone", || daemon.in_namespace("ls -A /dev/shm").is_empty());
    });
}

#[test]
fn a_terminals_actor_ends_its_shell() {
    beside_a_bystander(&["--max-terminals=1"], |daemon| {
        let terminal = daemon.terminal(json!({}));
        let mut holder = terminal.connect("");
        assert_eq!(trip(daemon, "TerminalActor", || terminal.refusal("")).status, 404);
        assert_eq!(holder.notice()["type"], "exit");
        eventually("the terminal is gone", || daemon.get(&terminal.url).status == 404);
        daemon.terminal(json!({})).delete();
    });
}

#[test]
fn housekeeping_actors_start_again_and_do_their_work() {
    let daemon = wired(&["--command-retention=1s", "--upper-max-bytes=1MiB"]);
    let workspace = daemon.workspace("");
    for actor in ["Gc", "Quota", "Expiry", "Pool"] {
        // The second panic shows that there was an actor again.
        for _ in 0..2 {
            trip(&daemon, actor, || {
                eventually("the actor gets a message", || {
                    daemon.session_on(&workspace).delete("").json(200);
                    actor != "Pool" || !daemon.path("wires/Pool").exists()
                });
            });
        }
    }
    let idle = daemon.create(json!({ "workspace": { "path": workspace }, "idle_timeout_seconds": 1 }));
    let greedy = daemon.session_on(&workspace);
    greedy.background("head -c 2M /dev/zero >big; sleep 300");
    let command = daemon.runner(Route::Command).run("true").texts("init").concat();
    let status = || daemon.get(&format!("/command/status/{command}")).status;
    eventually("the idle session ends", || idle.get("").status == 404);
    eventually("the greedy session is stopped", || has_status(&greedy, "dead"));
    eventually("the command is forgotten", || status() != 200);
}

#[test]
fn the_pool_refills_again_after_a_refill_has_panicked() {
    let daemon = wired(&[]);
    let workspace = daemon.workspace("");
    let cycle = || daemon.session_on(&workspace).delete("").json(200);
    fs::write(daemon.path("wires/refill"), "").unwrap();
    eventually("a refill panics", || {
        cycle();
        !daemon.path("wires/refill").exists()
    });
    // These use up what was warm before the panic.
    for _ in 0..3 {
        cycle();
    }
    eventually("a sandbox is warm again", || !daemon.descendants_named("execd-init").is_empty());
}

#[test]
fn a_session_is_scanned_again_after_a_scan_has_panicked() {
    let daemon = wired(&["--upper-max-bytes=1MiB"]);
    for place in ["scan", "walk"] {
        let (session, workspace) = daemon.session("touch signal");
        // It writes when the test says so, with no run whose end would have it measured.
        let writer = "(until [ -s signal ]; do sleep .02; done; head -c 2M /dev/zero >big; sleep 300) &";
        trip(&daemon, place, || session.ok(writer));
        host(&workspace, "echo go >>signal");
        eventually("the session is stopped", || has_status(&session, "dead"));
        session.delete("").json(200);
    }
}

#[test]
fn a_session_works_and_is_recorded_after_the_manifest_write_has_panicked() {
    let mut daemon = wired(&[]);
    let created = trip(&daemon, "manifest", || daemon.session("").0.created);
    daemon.attach(created.clone()).ok("touch made");
    let manifest =
        daemon.path("state/sessions").join(created["session_id"].as_str().unwrap()).join("session.json");
    eventually("the manifest is written", || manifest.metadata().unwrap().len() > 0);
    daemon.0.signal(Signal::KILL);
    assert_eq!(daemon.builder.clone().start().attach(created).diff_names(), ["made"]);
}
