//! What ended sessions and checkpoints keep.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Daemon, Fault, Reply, Session, eventually, host};

const OUTGROW: &str = "head -c 3M /dev/zero >big";

fn body(daemon: &Daemon, persist: Value) -> Value {
    json!({ "workspace": { "path": daemon.workspace(""), "persist": persist } })
}

fn assert_refused(reply: &Reply) {
    reply.assert_error(429, "LIMIT_EXCEEDED", "max_retained_sessions (2)");
}

fn outgrow_cap(session: &Session) {
    // The run lasts until a scan stops it, since other tests' deletions can hide its growth from the estimate.
    assert_eq!(session.run(&format!("{OUTGROW}; sleep 300")).last()["reason"], "quota");
}

#[test]
fn retained_and_dead_sessions_have_a_total_that_drops_no_layer() {
    let mut daemon = Daemon::builder().args(["--max-retained-sessions=2", "--upper-max-bytes=1MiB"]).start();
    let retained = body(&daemon, json!({ "retain_seconds": 600 }));
    let [deleted, dead, late] = [(); 3].map(|()| daemon.create(retained.clone()));
    deleted.ok("touch a");
    deleted.delete("").json(200);
    outgrow_cap(&dead);
    assert_refused(&daemon.try_create(retained.clone()));
    assert_refused(&daemon.try_create(body(&daemon, json!(true))));
    assert_refused(&late.post("/fork", json!({})));

    let in_memory = daemon.create(body(&daemon, json!(false)));
    outgrow_cap(&in_memory);
    eventually("a session with no stored layer is not kept", || in_memory.get("").status == 404);
    late.post("/reset", json!({})).json(200);
    late.ok("touch b");
    late.delete("").json(200);
    // A dead session that is then deleted still counts once.
    dead.delete("").json(200);

    let created = [deleted, dead, late].map(|session| session.created);
    daemon.signal(Signal::TERM);
    let daemon = daemon.builder.clone().start();
    for (created, name) in created.into_iter().zip(["a", "big", "b"]).take(2) {
        assert_refused(&daemon.try_create(retained.clone()));
        let session = daemon.attach(created);
        assert_eq!(session.diff_names(), [name]);
        session.delete("?purge=true").json(200);
    }
    daemon.create(retained);
}

#[test]
fn an_expired_session_gives_its_place_back() {
    let daemon = Daemon::builder().args(["--max-retained-sessions=1"]).start();
    let brief = body(&daemon, json!({ "retain_seconds": 1 }));
    let session = daemon.create(brief.clone());
    session.delete("").json(200);
    eventually("there is room", || daemon.try_create(brief.clone()).status == 201);
    assert_eq!(session.get("").status, 404);
}

#[test]
fn retained_layers_count_towards_the_stored_total_until_they_are_purged() {
    let mut daemon = Daemon::builder().args(["--upper-total-max-bytes=2MiB"]).start();
    let session = daemon.create(body(&daemon, json!({ "retain_seconds": 600 })));
    session.ok(OUTGROW);
    session.delete("").json(200);
    let created = session.created;
    let create = |daemon: &Daemon| daemon.try_create(body(daemon, json!(true))).status;
    eventually("the total is reached", || create(&daemon) == 429);
    daemon.signal(Signal::KILL);
    let daemon = daemon.builder.clone().start();
    eventually("the total is reached again", || create(&daemon) == 429);
    daemon.attach(created).delete("?purge=true").json(200);
    eventually("there is room", || create(&daemon) == 201);
}

#[test]
fn a_layer_that_is_deleted_while_descriptors_are_short_is_removed_later() {
    let daemon = Daemon::builder().args(["--pool-size=0"]).start();
    let count = |name: &str| daemon.path("state").join(name).read_dir().unwrap().count();
    eventually("the probe's layer is gone", || count("sessions") == 0);
    let (session, _) = daemon.session("");
    session.ok("touch a");
    session.checkpoint();
    let fault = Fault::inject(&daemon, "unlinkat", "error=EMFILE", 1);
    let reply = session.delete("?purge=true");
    assert!(fault.end());
    reply.json(200);
    eventually("the layers are gone", || count("sessions") + count("frozen") == 0);
}

#[test]
fn a_checkpoint_holds_no_descriptor_and_still_knows_what_was_committed() {
    let daemon = Daemon::builder().args(["--pool-size=0"]).start();
    let (session, workspace) = daemon.session("");
    let open_files = || fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    session.ok("echo old >a");
    session.commit();
    let first = session.checkpoint();
    let before = open_files();
    for _ in 0..40 {
        session.checkpoint();
    }
    eventually("the descriptors are closed", || open_files() < before + 10);

    session.post("/reset", json!({})).json(200);
    host(&workspace, "echo newer >a");
    session.fork(json!({ "checkpoint_id": first }))[0].commit();
    assert_eq!(host(&workspace, "cat a"), "newer\n");
}

#[test]
fn a_dead_session_can_be_forked_from_a_checkpoint_until_it_is_deleted() {
    let daemon = Daemon::builder().args(["--upper-max-bytes=1MiB"]).start();
    for persist in [true, false] {
        let session = daemon.create(body(&daemon, json!(persist)));
        session.ok("echo good >a; A=1");
        let good = json!({ "checkpoint_id": session.checkpoint() });
        outgrow_cap(&session);
        assert_eq!(
            session.get("/checkpoints").json(200)["checkpoints"][0]["checkpoint_id"],
            good["checkpoint_id"]
        );
        for (route, body) in [("/rollback", good.clone()), ("/fork", json!({})), ("/checkpoints", json!({}))]
        {
            session.post(route, body).assert_error(409, "SESSION_ENDED", "cap");
        }
        let fork = session.fork(good).remove(0);
        session.delete("").json(200);
        assert_eq!(fork.ok("ls; cat a; echo $A"), "a\ngood\n1\n");
        fork.delete("").json(200);
        eventually("the layers are freed", || daemon.path("state/frozen").read_dir().unwrap().count() == 0);
    }
}

#[test]
fn large_checkpoints_are_refused_while_shell_state_is_at_its_total() {
    let daemon = Daemon::builder().args(["--shell-state-total-max-bytes=2MiB"]).start();
    let (session, _) = daemon.session("");
    let mut checkpoints = Vec::new();
    let refusal = loop {
        session.ok(&format!("A={}$(printf %300000s | tr ' ' x)", checkpoints.len()));
        let reply = session.post("/checkpoints", json!({}));
        if reply.status != 201 {
            break reply;
        }
        checkpoints.push(reply.json(201)["checkpoint_id"].as_str().unwrap().to_owned());
        assert!(checkpoints.len() < 16);
    };
    refusal.assert_error(429, "LIMIT_EXCEEDED", "shell_state_total_max_bytes");
    // A fork adds no state, and a neighbour's small one still fits.
    session.fork(json!({ "checkpoint_id": checkpoints[0] }))[0].delete("").json(200);
    let (neighbour, _) = daemon.session("");
    neighbour.ok("B=1");
    neighbour.checkpoint();
    for checkpoint in checkpoints {
        session.delete(&format!("/checkpoints/{checkpoint}")).json(200);
    }
    session.checkpoint();
    assert_eq!(session.fork(json!({}))[0].ok("echo ${#A}"), "300001\n");
}
