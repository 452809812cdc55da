//! Creating, describing and ending sessions.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Daemon, eventually, host};

fn listed(daemon: &Daemon, query: &str) -> Vec<Value> {
    let reply = daemon.get(&format!("/v1/isolated/sessions{query}")).json(200);
    reply["sessions"].as_array().unwrap().iter().map(|session| session["status"].clone()).collect()
}

fn stored(daemon: &Daemon) -> usize {
    fs::read_dir(daemon.path("state/sessions")).unwrap().count()
}

fn unpooled() -> crate::support::Builder {
    Daemon::builder().args(["--pool-size", "0"])
}

#[test]
fn each_request_form_has_its_own_defaults() {
    let daemon = Daemon::start();
    let path = daemon.workspace("");
    let flat = daemon
        .create(json!({ "workspace": { "path": path }, "profile": "balanced", "uid": null, "unknown": 1 }));
    let state = flat.get("").json(200);
    assert_eq!(state, flat.created);
    assert_eq!(state["overlays"], json!([{ "path": path, "mode": "overlay", "persist": true }]));
    assert_eq!(state["artifacts"]["diff_url"], format!("{}/diff", flat.url));
    assert_eq!((&state["idle_timeout_seconds"], state.get("idle_remaining_seconds")), (&json!(0), None));
    assert_eq!((&state["status"], &state["last_run_at"]), (&json!("active"), &state["created_at"]));

    let nested = daemon
        .create(json!({ "isolation": { "workspace": { "path": path }, "profile": "balanced" } }))
        .created;
    assert_eq!(
        nested["isolation"],
        json!({ "profile": "balanced", "workspace": { "path": path, "mode": "rw" } })
    );
    assert_eq!([&nested["idle_timeout_seconds"], &nested["idle_remaining_seconds"]], [1800, 1800]);
    assert_eq!(listed(&daemon, ""), ["active", "active"]);
}

#[test]
fn a_bad_create_names_its_cause_and_does_nothing() {
    let daemon = unpooled().start();
    let path = daemon.path("new");
    let with = |field: &str, value: Value| json!({ "workspace": { "path": path }, field: value });
    let invalid = [
        (json!({}), "`workspace` or `overlays`"),
        (json!("text"), "expected an object"),
        (json!({ "workspace": { "path": "relative" } }), "absolute"),
        (json!({ "workspace": { "path": path, "mode": "cow" } }), "workspace.mode"),
        (json!({ "workspace": { "path": path, "mode": "rw", "persist": true } }), "persist"),
        (
            json!({ "workspace": { "path": path, "persist": { "max_size_bytes": 1_u64 << 40 } } }),
            "upper_max_bytes",
        ),
        (with("overlays", json!([{ "path": path }])), "twice"),
        (with("overlays", json!([{ "path": "/usr/" }])), "segment"),
        (
            with("overlays", (0..16).map(|n| json!({ "path": path.join(n.to_string()) })).collect()),
            "at most 16",
        ),
        (with("uid", json!(-1)), "uid"),
        (with("uid_mode", json!("sudo")), "uid_mode"),
        (with("idle_timeout_seconds", json!(-1)), "idle_timeout_seconds"),
        (with("env_passthrough", json!({ "mode": "some" })), "env_passthrough.mode"),
    ];
    for (body, cause) in invalid {
        daemon.try_create(body).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    for (body, cause) in [(&b"{"[..], "EOF"), (b"{} x", "trailing")] {
        daemon.request("POST", "/v1/isolated/session", &[], body).assert_error(
            400,
            "INVALID_REQUEST_BODY",
            cause,
        );
    }
    let nested = daemon.request("POST", "/v1/isolated/session", &[], &[b'['; 100_000]);
    nested.assert_error(413, "LIMIT_EXCEEDED", "max_json_depth");
    daemon.try_create(with("profile", json!("lax"))).assert_error(400, "RUNTIME_ERROR", "lax");
    daemon.try_create(with("overlays", json!([{ "path": "/etc/passwd" }]))).assert_error(
        400,
        "RUNTIME_ERROR",
        "not a directory",
    );
    daemon
        .try_create(json!({ "workspace": { "path": path, "mode": "rw", "map_owner": true } }))
        .assert_error(400, "INVALID_REQUEST_BODY", "map_owner");
    assert!(!path.exists() && listed(&daemon, "").is_empty());
    eventually("the probes' layers are gone", || stored(&daemon) == 0);
}

#[test]
fn unknown_sessions_and_routes_are_404() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.delete("").json(200);
    for url in [&session.url, "/v1/isolated/session/not-a-uuid"] {
        let replies = [
            daemon.get(url),
            daemon.delete(url),
            daemon.get(&format!("{url}/diff")),
            daemon.post(&format!("{url}/run"), json!({ "code": ":" })),
        ];
        replies.iter().for_each(|reply| reply.assert_error(404, "SESSION_NOT_FOUND", "no session"));
    }
    daemon.get("/v1/isolated/nothing").assert_error(404, "NOT_FOUND", "route");
    daemon.get("/v1/isolated/session").assert_error(405, "METHOD_NOT_ALLOWED", "method");
    assert_eq!(daemon.post(&session.url, json!({})).headers["allow"], "GET, DELETE");
}

#[test]
fn an_idle_session_ends_but_never_during_a_run() {
    let daemon = Daemon::start();
    let path = daemon.workspace("");
    let [idle, foreground, background, never] = [1, 1, 1, 0].map(|seconds| {
        daemon.create(json!({ "workspace": { "path": path }, "idle_timeout_seconds": seconds }))
    });
    background.background("sleep 300");
    assert_eq!(foreground.ok("sleep 1.6; echo survived"), "survived\n");
    foreground.ok("true");
    eventually("the idle ones end", || idle.get("").status == 404 && foreground.get("").status == 404);
    background.ok("true");
    never.ok("true");
}

#[test]
fn a_default_run_timeout_can_be_set() {
    let daemon = Daemon::builder().args(["--run-timeout", "200ms"]).start();
    let (session, _) = daemon.session("");
    assert_eq!(session.run("sleep 300").last()["reason"], "timeout");
    assert_eq!(session.start(json!({ "code": "sleep .4", "timeout_seconds": 0 })).finish().exit_code(), 0);
}

#[test]
fn retained_layers_outlive_their_session_for_a_time() {
    let daemon = unpooled().start();
    let path = daemon.workspace("");
    let create = |seconds: u64| {
        daemon.create(json!({ "isolation": { "workspace": { "path": path, "persist": { "enabled": true, "retain_seconds": seconds } } } }))
    };
    let (long, short) = (create(3600), create(1));
    long.ok("touch a");
    for session in [&long, &short] {
        session.delete("").json(200);
    }
    eventually("the short retention ends", || short.get("").status == 404 && stored(&daemon) == 1);
    assert_eq!((listed(&daemon, ""), listed(&daemon, "?all=true")), (vec![], vec![json!("destroyed")]));
    long.post("/run", json!({ "code": ":" })).assert_error(409, "SESSION_ENDED", "deleted");
    long.delete("").assert_error(404, "SESSION_NOT_FOUND", "purge");
    assert_eq!((long.diff_names(), &long.commit()["added"]), (vec!["a".into()], &json!(1)));
    long.delete("?purge=true").json(200);
    eventually("the layer is removed", || stored(&daemon) == 0);
}

#[test]
fn a_session_over_its_cap_is_stopped_alone() {
    let daemon = Daemon::builder().with_own_disk().args(["--upper-max-bytes", "32MiB"]).start();
    let (neighbour, path) = daemon.session("");
    for persist in [true, false] {
        for code in ["head -c 45M /dev/zero >big", "head -c 45M /dev/zero >big; sleep 300"] {
            let writer = daemon.create(json!({ "workspace": { "path": path, "persist": persist } }));
            writer.ok("head -c 20M /dev/zero >big");
            assert_eq!(writer.run(code).last()["reason"], "quota", "{code}");
            assert_eq!(writer.get("").json(200)["status"], "dead");
            writer.post("/run", json!({ "code": ":" })).assert_error(409, "SESSION_ENDED", "33554432 bytes");
            assert!(!persist || writer.diff_names() == ["big"]);
            writer.delete("").json(200);
        }
    }
    let lingerer = daemon.session_on(&path);
    lingerer.ok("(sleep .6; head -c 45M /dev/zero >big) &");
    eventually("a writer with no run is stopped too", || lingerer.get("").json(200)["status"] == "dead");
    neighbour.ok("touch fine");
}

#[test]
fn a_deleted_sessions_files_do_not_hide_anothers_growth() {
    let daemon = Daemon::builder().with_own_disk().args(["--upper-max-bytes", "100MiB"]).start();
    let (deleted, path) = daemon.session("");
    deleted.ok("head -c 80M /dev/zero | split -a 4 -b 4096");
    deleted.delete("").json(200);
    let writer = daemon.session_on(&path);
    let place = daemon.path("state/sessions").join(deleted.url.rsplit('/').next().unwrap());
    daemon.in_namespace(&format!("while [ -e {place:?} ]; do :; done"));
    assert_eq!(writer.run("fallocate -l 110M big").last()["reason"], "quota");
}

#[test]
fn counts_and_totals_have_limits() {
    let daemon = Daemon::builder()
        .args(["--max-sessions", "2", "--upper-total-max-bytes", "1MiB", "--max-body-bytes", "1KiB"])
        .start();
    let (session, path) = daemon.session("");
    let body = json!({ "workspace": { "path": path } });
    let second = daemon.create(body.clone());
    daemon.try_create(body.clone()).assert_error(429, "LIMIT_EXCEEDED", "max_sessions");
    session.post("/run", json!({ "code": ":".repeat(2000) })).assert_error(
        413,
        "LIMIT_EXCEEDED",
        "max_body_bytes",
    );
    session.ok("head -c 2M /dev/zero >big");
    second.delete("").json(200);
    eventually("the total is reached", || {
        let reply = daemon.try_create(body.clone());
        reply.status == 429 && reply.text().contains("upper_total_max_bytes")
            || daemon.attach(reply.json(201)).delete("").status != 200
    });
}

#[test]
fn a_killed_sandbox_leaves_a_dead_session_with_its_layer() {
    let daemon = unpooled().start();
    let (session, _) = daemon.session("");
    let mut run = session.start(json!({ "code": "touch a; echo started; sleep 300" }));
    run.next_line();
    let init = daemon
        .descendants()
        .into_iter()
        .find(|pid| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "execd-init\n"));
    kill_process(Pid::from_raw(init.unwrap()).unwrap(), Signal::KILL).unwrap();
    assert_eq!(run.finish().last()["error"]["evalue"], "session terminated");
    eventually("the session is dead", || session.get("").json(200)["status"] == "dead");
    assert_eq!(session.diff_names(), ["a"]);
}

#[test]
fn create_and_delete_leak_nothing() {
    let daemon = unpooled().start();
    let path = daemon.workspace("");
    let inventory = || {
        let mounts = fs::read_to_string(format!("/proc/{}/mountinfo", daemon.pid())).unwrap().lines().count();
        (
            daemon.descendants().len(),
            stored(&daemon),
            mounts,
            fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count(),
        )
    };
    // The first job that outlives its run starts the drain, whose socket the daemon keeps.
    let first = daemon.session_on(&path);
    first.ok("sleep 300 &");
    first.delete("").json(200);
    eventually("only the fork server is left", || matches!(inventory(), (1, 0, ..)));
    let before = inventory();
    for round in 0..200 {
        let session = daemon.session_on(&path);
        if round % 10 == 0 {
            session.ok("mkdir -p a/b; sleep 300 &");
            session.background("yes | head -c 100000; sleep 300");
        }
        session.delete("").json(200);
    }
    eventually("all is as before", || inventory() <= before && inventory().2 == before.2);
}

#[test]
fn a_restart_keeps_persisted_layers_and_nothing_else() {
    for signal in [Signal::TERM, Signal::KILL] {
        let mut daemon = Daemon::start();
        let path = daemon.workspace("mkdir d; touch d/x");
        let created = [(); 3].map(|()| daemon.session_on(&path).created);
        daemon.attach(created[2].clone()).ok("echo old >a");
        daemon.attach(created[2].clone()).commit();
        daemon.attach(created[2].clone()).ok("mv d e; sleep 300 &");
        host(&path, "echo newer >a");
        daemon.create(json!({ "workspace": { "path": path, "persist": false } }));
        let processes = daemon.descendants();
        assert_eq!(daemon.signal(signal).success(), signal == Signal::TERM);
        let is_running = |pid: &i32| {
            fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
        };
        eventually("no process is left", || !processes.iter().any(is_running));

        let restarted = daemon.builder.clone().start();
        assert_eq!(listed(&restarted, "?all=true"), ["destroyed"; 3]);
        eventually("only their layers are left", || stored(&restarted) == 3);
        let session = restarted.attach(created[2].clone());
        assert_eq!(session.diff_names(), ["a", ".wh.d", "e/", "e/x"]);
        session.commit();
        assert_eq!(host(&path, "cat a; echo */*"), "newer\ne/x\n");
    }
}

#[test]
fn a_layer_that_a_host_crash_may_have_torn_is_not_served() {
    let mut daemon = unpooled().start();
    let created = {
        let (session, _) = daemon.session("");
        session.ok("touch a");
        session.created
    };
    daemon.signal(Signal::KILL);
    host(
        &daemon.path("state"),
        "sed -i \"s/$(cat /proc/sys/kernel/random/boot_id)/another-boot/\" sessions/*/session.json",
    );
    let restarted = daemon.builder.clone().start();
    restarted.attach(created).post("/commit", json!({})).assert_error(409, "LAYER_REFUSED", "host went down");
}

#[test]
fn sigterm_lets_runs_finish_and_then_ends_the_rest() {
    let mut daemon = Daemon::builder().args(["--graceful-shutdown-timeout", "2s"]).start();
    let [mut brief, mut endless] = ["sleep .2", "sleep 300"]
        .map(|code| daemon.session("").0.start(json!({ "code": format!("echo started; {code}") })));
    brief.next_line();
    endless.next_line();
    assert!(daemon.signal(Signal::TERM).success());
    assert_eq!(brief.finish().exit_code(), 0);
    assert_eq!(endless.finish().last()["error"]["evalue"], "session terminated");
}

#[test]
fn a_delete_forgets_the_session_at_once_and_its_files_too_if_asked_or_short_of_room() {
    for (disk, query, waits) in [("100G", "", false), ("100G", "?purge=true", true), ("100M", "", true)] {
        let daemon =
            unpooled().prelude(&format!("mkdir state; mount -t tmpfs -o size={disk} none state")).start();
        let find = |what| {
            daemon.in_namespace(&format!(
                "find {} {what} 2>/dev/null || true",
                daemon.path("state/sessions").display()
            ))
        };
        let (session, _) = daemon.session("");
        session.ok("touch {1..3000}");
        session.delete(query).json(200);
        assert_eq!(find("-name session.json"), "");
        assert!(!waits || find("-mindepth 1").is_empty(), "{disk}{query}");
        eventually("the layer is removed", || find("-mindepth 1").is_empty());
    }
}

#[test]
fn no_process_of_the_session_is_left_when_a_delete_is_answered_even_if_its_init_is_stopped() {
    for is_stopped in [false, true] {
        let daemon = unpooled().start();
        let (session, _) = daemon.session("");
        // A process with much memory is slow to exit.
        let hold = "import time; memory = b'x' * (200 << 20); open('/tmp/held', 'w'); time.sleep(300)";
        session.ok(&format!("trap '' TERM; setsid sleep 300 & python3 -c \"{hold}\" &"));
        session.ok("until test -e /tmp/held; do sleep .01; done");
        let workload = ["bash", "sleep", "python3"].map(|name| daemon.descendants_named(name)).concat();
        assert_eq!(workload.len(), 3);
        for init in daemon.descendants_named("execd-init").into_iter().filter(|_| is_stopped) {
            let _ = kill_process(Pid::from_raw(init).unwrap(), Signal::STOP);
        }
        session.delete("").json(200);
        assert!(workload.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()), "{is_stopped}");
    }
}

#[test]
fn a_restart_measures_its_retained_sessions_a_few_at_a_time() {
    const SESSIONS: usize = 150;
    let mut daemon = unpooled().env("TOKIO_WORKER_THREADS", "2").start();
    let workspace = daemon.workspace("");
    (0..SESSIONS).for_each(|_| drop(daemon.session_on(&workspace).ok("head -c 4096 /dev/zero >f")));
    daemon.signal(Signal::TERM);
    let daemon = daemon.builder.clone().start();
    eventually("every layer is measured", || {
        let metrics = daemon.get("/metrics/prometheus").text();
        let line =
            metrics.lines().find(|line| line.starts_with("execd_layer_bytes") && line.contains("disk"));
        line.unwrap().rsplit(' ').next().unwrap().parse::<usize>().unwrap() >= SESSIONS * 4096
    });
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().count();
    assert!(threads < 30, "{threads} threads");
}
