//! The link between the daemon and init, when descriptors run out and when init fails.

use std::path::Path;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use serde_json::json;

use crate::support::{Daemon, Fault, Reply, eventually};

/// With no pool, so that its one init is the session's.
fn unpooled() -> Daemon {
    Daemon::builder().args(["--pool-size", "0"]).start()
}

fn only_init(daemon: &Daemon) -> i32 {
    eventually("one sandbox is left", || daemon.descendants_named("execd-init").len() == 1);
    daemon.descendants_named("execd-init")[0]
}

/// Lowers the daemon's limit on descriptors until it is dropped.
struct Shortage(Option<Pid>, Rlimit);

impl Shortage {
    fn new(daemon: &Daemon, limit: u64) -> Self {
        let pid = Pid::from_raw(daemon.pid().cast_signed());
        let lowered = Rlimit { current: Some(limit), ..getrlimit(Resource::Nofile) };
        Self(pid, prlimit(pid, Resource::Nofile, lowered).unwrap())
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        let _ = prlimit(self.0, Resource::Nofile, self.1);
    }
}

/// Sends `request` with room for one more descriptor each time, until it succeeds. `check` follows each refusal.
fn with_ever_more_descriptors(daemon: &Daemon, request: impl Fn() -> Reply, check: impl Fn()) -> Reply {
    // With fewer, the daemon would give up its reserve in order to accept the connection.
    const FEWEST: usize = 2;
    for spare in FEWEST..200 {
        let is_free = |fd: &u64| !Path::new(&format!("/proc/{}/fd/{fd}", daemon.pid())).is_symlink();
        let shortage = Shortage::new(daemon, (0..).filter(is_free).nth(spare).unwrap());
        let reply = request();
        drop(shortage);
        if reply.status < 300 {
            assert!(spare > FEWEST, "descriptors were never short");
            return reply;
        }
        reply.assert_error(429, "LIMIT_EXCEEDED", "RLIMIT_NOFILE");
        // A new connection also has the daemon refill its reserve.
        daemon.get("/ping").json(200);
        check();
    }
    panic!("it never succeeded");
}

#[test]
fn a_lack_of_descriptors_refuses_the_request_and_spares_the_session() {
    let daemon = unpooled();
    // Init's replies carry a descriptor for each mount, so these make them the largest need.
    let mut overlays = vec![json!({ "path": daemon.workspace("") })];
    overlays.extend((0..15).map(|_| json!({ "path": daemon.workspace(""), "mode": "ro" })));
    let create = || daemon.try_create(json!({ "overlays": overlays }));
    let session = daemon.attach(with_ever_more_descriptors(&daemon, create, || {}).json(201));
    let shows = |text: &str| assert_eq!(session.ok("cat f"), text);

    session.ok("echo first >f");
    let checkpoint =
        with_ever_more_descriptors(&daemon, || session.post("/checkpoints", json!({})), || shows("first\n"));
    let body = json!({ "checkpoint_id": checkpoint.json(201)["checkpoint_id"] });
    session.ok("echo second >f; touch g");
    with_ever_more_descriptors(&daemon, || session.post("/rollback", body.clone()), || shows("second\n"));
    shows("first\n");
    assert_eq!(session.changes(), ["added f"]);
}

#[test]
fn a_change_of_mounts_whose_reply_does_not_fit_is_completed() {
    for (route, status, expected) in [("/checkpoints", 201, "second\n"), ("/rollback", 200, "first\n")] {
        let daemon = unpooled();
        let (session, workspace) = daemon.session("");
        session.ok("echo first >f");
        let body = json!({ "checkpoint_id": session.checkpoint() });
        session.ok("echo second >f");

        let init = only_init(&daemon);
        let mut stop = Fault::inject_into(init, "umount2", "signal=STOP", 1);
        std::thread::scope(|scope| {
            let request = scope.spawn(|| session.post(route, body));
            stop.wait_for("stopped by SIGSTOP");
            stop.end();
            let shortage = Shortage::new(&daemon, 3);
            kill_process(Pid::from_raw(init).unwrap(), Signal::CONT).unwrap();
            eventually("the reply has lost its descriptors", || {
                daemon.log().contains("waiting for descriptors")
            });
            drop(shortage);
            request.join().unwrap().json(status);
        });
        assert_eq!(session.ok("cat f; echo new >g"), expected);
        // The file routes use the descriptors that were lost.
        assert_eq!(session.get(&format!("/files/download?path={}/g", workspace.display())).text(), "new\n");
        assert_eq!(session.changes(), ["added f", "added g"]);
    }
}

#[test]
fn a_swap_that_init_refuses_leaves_the_session_as_it_was() {
    let daemon = unpooled();
    let (session, _) = daemon.session("");
    let body = json!({ "checkpoint_id": session.checkpoint() });
    session.ok("touch f");
    let fault = Fault::inject_into(only_init(&daemon), "fsopen", "error=ENOMEM", 1);
    session.post("/rollback", body).assert_error(500, "RUNTIME_ERROR", "Cannot allocate memory");
    assert!(fault.end());
    session.ok("touch g");
    assert_eq!(session.changes(), ["added f", "added g"]);
}

#[test]
fn the_cause_of_inits_death_reaches_the_log_and_the_session() {
    // The first is a panic in the middle of a swap, and the second an error that init returns.
    for call in ["umount2", "recvmsg"] {
        let daemon = unpooled();
        let (session, _) = daemon.session("");
        let body = json!({ "checkpoint_id": session.checkpoint() });
        session.ok("touch f");
        let fault = Fault::inject_into(only_init(&daemon), call, "error=EIO", 1);
        assert!(session.post("/rollback", body).status >= 400);
        eventually("the session is dead", || session.get("").json(200)["status"] == "dead");
        fault.end();
        let state = session.get("").json(200);
        assert!(state["message"].as_str().unwrap().contains("Input/output error"), "{state}");
        eventually("the cause is logged", || {
            daemon
                .log()
                .lines()
                .any(|line| line.contains("init failed") && line.contains("Input/output error"))
        });
    }
}
