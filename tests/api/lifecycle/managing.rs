//! Listing, metadata, expiry, pause, forks, policies and restarts.

use std::time::{Duration, SystemTime};

use execd_api::Time;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{IMAGE, Sandbox, create, start, try_create};
use crate::support::{Daemon, eventually};

fn ids(daemon: &Daemon, query: &str) -> Vec<Value> {
    let page = daemon.get(&format!("/v1/sandboxes?{query}")).json(200);
    page["items"].as_array().unwrap().iter().map(|item| item["id"].clone()).collect()
}

#[test]
fn a_sandbox_is_described_without_nulls_or_credentials_and_is_gone_after_its_delete() {
    let daemon = start(Daemon::builder());
    let image = json!({ "uri": IMAGE, "auth": { "username": "name", "password": "hunter2" } });
    let reply = try_create(&daemon, json!({ "image": image, "timeout": null, "extensions": { "a/b": "c" } }));
    let created = reply.json(202);
    assert!(!reply.text().contains("hunter2") && !reply.text().contains(":null"), "{created}");
    assert_eq!(
        (&created["status"]["state"], &created["extensions"]),
        (&json!("Running"), &json!({ "a/b": "c" }))
    );
    assert!(reply.headers.contains_key("x-request-id"));

    let sandbox = Sandbox::with_id(&daemon, created["id"].as_str().unwrap());
    assert_eq!(daemon.get(&sandbox.url).json(200), created);
    daemon.delete(&sandbox.url).json(204);
    let again = daemon.request("DELETE", &sandbox.url, &[("X-Request-ID", "mine")], b"");
    again.assert_error(404, "SANDBOX_NOT_FOUND", &sandbox.id);
    assert_eq!(again.headers["x-request-id"], "mine");
    assert_eq!((sandbox.get("/ping").status, daemon.get(&sandbox.session).status), (404, 404));

    let other = create(&daemon, json!({}));
    daemon.delete(&other.session).json(200);
    assert_eq!(daemon.get(&other.url).status, 404);
}

#[test]
fn the_list_has_filters_and_pages() {
    let daemon = start(Daemon::builder());
    let all = [json!({ "a/b": "c d", "e": "f" }), json!({ "e": "f" }), json!({})]
        .map(|metadata| create(&daemon, json!({ "metadata": metadata })));
    daemon.create(json!({ "image": IMAGE }));
    let [first, second, third] = [0, 1, 2].map(|index| &*all[index].id);
    all[1].manage("POST", "/pause", json!({})).json(202);
    assert_eq!(ids(&daemon, ""), [first, second, third]);
    assert_eq!(ids(&daemon, "metadata=a%252Fb%3Dc%2520d%26e%3Df"), [first]);
    assert_eq!(ids(&daemon, "metadata=e%3Df&state=Paused&state=Stopping"), [second]);
    assert_eq!(ids(&daemon, "page=2&pageSize=2"), [third]);
    let pagination =
        json!({ "page": 1, "pageSize": 2, "totalItems": 3, "totalPages": 2, "hasNextPage": true });
    assert_eq!(daemon.get("/v1/sandboxes?pageSize=2").json(200)["pagination"], pagination);
    for (query, cause) in [("state=Asleep", "Asleep"), ("page=0", "page"), ("pageSize=1001", "pageSize")] {
        daemon.get(&format!("/v1/sandboxes?{query}")).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }

    let patched = all[0].manage("PATCH", "/metadata", json!({ "e": null, "g": "h" })).json(200);
    assert_eq!(patched["metadata"], json!({ "a/b": "c d", "g": "h" }));
    let too_long = json!({ "g": null, "long": "x".repeat(70_000) });
    all[0].manage("PATCH", "/metadata", too_long).assert_error(400, "INVALID_REQUEST_BODY", "at most");
    assert_eq!(ids(&daemon, "metadata=g%3Dh"), [first]);
}

#[test]
fn a_sandbox_is_deleted_at_its_deadline_which_can_be_moved() {
    let daemon = start(Daemon::builder());
    let renew = |sandbox: &Sandbox, time: &str| {
        sandbox.manage("POST", "/renew-expiration", json!({ "expiresAt": time }))
    };
    let (kept, shortened) =
        (create(&daemon, json!({ "timeout": 600 })), create(&daemon, json!({ "timeout": 600 })));
    assert_eq!(
        renew(&kept, "2100-01-01T08:00:00+08:00").json(200)["expiresAt"],
        "2100-01-01T00:00:00.000000Z"
    );
    assert_eq!(daemon.get(&kept.url).json(200)["expiresAt"], "2100-01-01T00:00:00.000000Z");
    renew(&kept, "1950-01-01T00:00:00Z").assert_error(400, "INVALID_REQUEST_BODY", "future");

    shortened.background("sleep 600");
    let soon = || Time(SystemTime::now() + Duration::from_millis(300)).to_string();
    eventually("it is renewed in time", || renew(&shortened, &soon()).status == 200);
    let brief = create(&daemon, json!({ "timeout": 1 }));
    for sandbox in [&shortened, &brief] {
        eventually("its session is gone", || daemon.get(&sandbox.session).status == 404);
    }
    assert_eq!(ids(&daemon, ""), [&*kept.id]);
}

#[test]
fn a_pause_stops_the_processes_and_all_work() {
    let daemon = start(Daemon::builder().env("EXECD_ALLOWED_WRITABLE", "{dir}"));
    // With limits a cgroup is frozen, and without them the processes get SIGSTOP.
    for limits in [json!({ "pids": "100" }), json!({})] {
        let directory = daemon.workspace("");
        let volume = json!({ "name": "out", "mountPath": "/out", "host": { "path": directory } });
        let sandbox = create(&daemon, json!({ "resourceLimits": limits, "volumes": [volume] }));
        sandbox.background("until [ -e /out/go ]; do sleep 0.01; done; touch /out/went");
        sandbox.manage("POST", "/resume", json!({})).assert_error(409, "SESSION_BUSY", "Running");
        sandbox.manage("POST", "/pause", json!({})).json(202);
        std::fs::write(directory.join("go"), "").unwrap();

        assert_eq!(sandbox.status()["state"], "Paused");
        sandbox.manage("POST", "/pause", json!({})).assert_error(409, "SESSION_BUSY", "Paused");
        sandbox.get("/ping").assert_error(409, "SESSION_BUSY", "Paused");
        for prefix in [&sandbox.url, &sandbox.session] {
            assert_eq!(daemon.get(&format!("{prefix}/proxy/80/")).status, 409);
        }
        let branching = ["checkpoints", "fork", "reset"].map(|route| (route, json!({})));
        for (route, body) in branching.into_iter().chain([("run", json!({ "code": "true" }))]) {
            let reply = daemon.post(&format!("{}/{route}", sandbox.session), body);
            reply.assert_error(409, "SESSION_BUSY", "paused");
        }
        // Another sandbox gets as far in the same loop.
        create(&daemon, json!({})).ok("sleep 0.1");
        assert!(!directory.join("went").exists());

        sandbox.manage("POST", "/resume", json!({})).json(202);
        sandbox.eventually("test -e /out/went");
        sandbox.manage("POST", "/pause", json!({})).json(202);
        daemon.delete(&sandbox.url).json(204);
    }
    eventually("no process is left", || daemon.descendants_named("sh").is_empty());
}

#[test]
fn a_fork_is_a_sandbox_and_a_rollback_starts_the_entrypoint_again() {
    let daemon = start(Daemon::builder());
    let entrypoint = ["sh", "-c", "echo $A >>/starts; exec sleep 600"];
    let body =
        json!({ "entrypoint": entrypoint, "env": { "A": "x" }, "metadata": { "a": "b" }, "timeout": 600 });
    let sandbox = create(&daemon, body);
    let has_started = |sandbox: &Sandbox, count| {
        sandbox.eventually(&format!(
            "test $(grep -c x /starts) = {count} && test $(ps -o args | grep -c ^sleep) = 1"
        ));
    };
    has_started(&sandbox, 1);
    let checkpoint = daemon.post(&format!("{}/checkpoints", sandbox.session), json!({})).json(201);

    let forks = daemon.post(&format!("{}/fork", sandbox.session), json!({})).json(201);
    let fork = Sandbox::with_id(&daemon, forks["sessions"][0]["session_id"].as_str().unwrap());
    has_started(&fork, 2);
    let (own, parents) = (daemon.get(&fork.url).json(200), daemon.get(&sandbox.url).json(200));
    assert_eq!((&own["metadata"], &own["expiresAt"]), (&parents["metadata"], &parents["expiresAt"]));

    sandbox.ok("touch /later");
    daemon.post(&format!("{}/rollback", sandbox.session), checkpoint).json(200);
    has_started(&sandbox, 2);
    sandbox.ok("test ! -e /later");
    daemon.post(&format!("{}/reset", sandbox.session), json!({})).json(200);
    has_started(&sandbox, 1);
    assert_eq!(sandbox.status()["state"], "Running");
}

#[test]
fn the_policy_is_served_at_its_port_and_at_its_route() {
    let daemon = start(Daemon::builder());
    let sandbox = create(&daemon, json!({ "networkPolicy": { "defaultAction": "deny" } }));
    let rule = json!({ "action": "allow", "target": "example.test" });
    let patched =
        sandbox.manage("PATCH", "/proxy/18080/policy?dropEstablished=false", json!([rule])).json(200);
    assert_eq!(
        (&patched["policy"]["defaultAction"], &patched["policy"]["egress"]),
        (&json!("deny"), &json!([rule]))
    );
    assert_eq!(daemon.get(&format!("{}/networkpolicy", sandbox.url)).json(200), patched);
    assert_eq!(daemon.get(&format!("{}/network", sandbox.session)).json(200), patched["policy"]);
    let removed = sandbox.manage("DELETE", "/proxy/18080/policy", json!(["example.test"]));
    assert!(removed.status == 200 && !removed.text().contains("example.test"));
}

#[test]
fn after_a_restart_a_sandbox_is_terminated_and_its_files_can_start_another() {
    let mut daemon = start(Daemon::builder());
    let sandbox = create(&daemon, json!({ "entrypoint": ["sleep", "600"], "env": { "SECRET": "hunter2" } }));
    sandbox.ok("echo kept >/file");
    sandbox.manage("PATCH", "/metadata", json!({ "a": "b" })).json(200);
    let id = sandbox.id;
    daemon.signal(Signal::KILL);
    crate::support::host(&daemon.path("state/sessions"), "! grep -q hunter2 */*.json");

    let daemon = daemon.builder.clone().start();
    let sandbox = Sandbox::with_id(&daemon, &id);
    let found = daemon.get(&sandbox.url).json(200);
    assert_eq!((&found["status"]["state"], &found["metadata"]), (&json!("Terminated"), &json!({ "a": "b" })));
    assert_eq!(sandbox.get("/ping").status, 409);
    let snapshot = sandbox.manage("POST", "/snapshots", json!({})).json(202);
    daemon.delete(&sandbox.url).json(204);
    assert_eq!(daemon.get(&sandbox.session).status, 404);
    assert_eq!(create(&daemon, json!({ "snapshotId": snapshot["id"] })).ok("cat /file"), "kept\n");
}

#[test]
fn a_pause_straight_after_a_fork_or_a_reset_does_not_end_the_sandbox() {
    let daemon = start(Daemon::builder());
    let sandbox = create(&daemon, json!({ "entrypoint": ["sleep", "600"] }));
    for _ in 0..10 {
        let forks = daemon.post(&format!("{}/fork", sandbox.session), json!({})).json(201);
        let fork = Sandbox::with_id(&daemon, forks["sessions"][0]["session_id"].as_str().unwrap());
        for _ in 0..2 {
            fork.manage("POST", "/pause", json!({})).json(202);
            fork.manage("POST", "/resume", json!({})).json(202);
            fork.eventually("ps -o args | grep ^sleep");
            daemon.post(&format!("{}/reset", fork.session), json!({})).json(200);
        }
        daemon.delete(&fork.url).json(204);
    }
}

#[test]
fn a_sandbox_from_a_snapshot_has_its_variables_and_needs_an_image() {
    let daemon = start(Daemon::builder());
    let sandbox = create(&daemon, json!({ "env": { "A": "b", "EXECD_LINE_ENDINGS": "strip" } }));
    let snapshot = sandbox.manage("POST", "/snapshots", json!({})).json(202);
    assert_eq!(create(&daemon, json!({ "snapshotId": snapshot["id"] })).ok("echo $A"), "b");

    let on_host = daemon.session("").0.post("/snapshots", json!({})).json(201);
    let refused = try_create(&daemon, json!({ "snapshotId": on_host["snapshot_id"] }));
    refused.assert_error(400, "INVALID_REQUEST_BODY", "the host's root");
}

#[test]
fn without_a_token_a_page_from_a_sandbox_does_not_get_the_daemons_origin() {
    for token in ["", "token"] {
        let daemon = start(Daemon::builder().env("EXECD_ACCESS_TOKEN", token));
        let sandbox = create(&daemon, json!({ "entrypoint": ["httpd", "-f", "-h", "/etc"] }));
        let page = || daemon.get(&format!("{}/proxy/80/group", sandbox.url));
        eventually("it serves", || page().status == 200);
        assert_eq!(page().headers.contains_key("content-security-policy"), token.is_empty());
    }
}
