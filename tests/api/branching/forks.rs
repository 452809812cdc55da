//! Forks start as their parent was, and then go their own ways.

use rustix::process::Signal;
use serde_json::json;

use super::checkpoints::lower_layers;
use crate::support::{Daemon, each_identity, eventually, host, tree};

#[test]
fn forks_share_a_start_and_outlive_their_parent() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("mkdir d");
        for persist in [true, false] {
            let parent = daemon.create(
                json!({ "workspace": { "path": workspace, "persist": persist }, "uid_mode": uid_mode }),
            );
            parent.ok(
                "cd d; echo parent >a; A=1; f() { echo $A; }; unset LANG; umask 027; set -u; sleep 300 &",
            );
            // The first comes from the warm pool, and the rest start cold.
            let forks = parent.fork(json!({ "count": 3 }));
            parent.ok("echo later >a; A=2");
            parent.delete("").json(200);
            for (index, fork) in forks.iter().enumerate() {
                assert_eq!(fork.created["overlays"], parent.created["overlays"]);
                let look = format!(
                    "cat a; f; echo ${{LANG-unset}} $(umask) ${{-//[^u]}}; echo {index} >a; ! pgrep sleep"
                );
                assert_eq!(fork.ok(&look), "parent\n1\nunset 0027 u\n");
            }
            for (index, fork) in forks.iter().enumerate() {
                let grandchild = fork.fork(json!({})).remove(0);
                fork.delete("").json(200);
                assert_eq!(grandchild.ok("cat a"), format!("{index}\n"));
                grandchild.delete("").json(200);
            }
        }
        eventually("the last user frees the layers", || lower_layers(daemon) == 0);
    });
}

#[test]
fn forks_share_their_layers_on_disk() {
    let daemon = Daemon::start();
    let (parent, _) = daemon.session("");
    parent.ok("head -c 16M /dev/urandom >big");
    let sum = parent.ok("md5sum big");
    parent.fork(json!({ "count": 8 })).iter().for_each(|fork| assert_eq!(fork.ok("md5sum big"), sum));
    let megabytes: u32 = host(&daemon.path("state"), "du -sm . | cut -f1").trim().parse().unwrap();
    assert!(megabytes < 20, "{megabytes} MB");
}

#[test]
fn a_fork_past_the_session_limit_creates_nothing() {
    let daemon = Daemon::builder().args(["--max-sessions", "3"]).start();
    let (parent, _) = daemon.session("");
    parent.ok("touch a");
    for count in [3, u64::MAX] {
        parent.post("/fork", json!({ "count": count })).assert_error(429, "LIMIT_EXCEEDED", "max_sessions");
    }
    assert_eq!(daemon.get("/v1/isolated/sessions").json(200)["sessions"].as_array().unwrap().len(), 1);
    assert_eq!(lower_layers(&daemon), 0);
    assert_eq!(parent.fork(json!({ "count": 2 })).len(), 2);
}

#[test]
fn a_fork_commits_the_whole_stack_but_not_what_its_parent_had_committed() {
    let daemon = Daemon::start();
    let (parent, workspace) = daemon.session("touch gone");
    parent.ok("echo parent >a");
    parent.commit();
    parent.ok("rm gone; touch shared");
    let [first, second] = <[_; 2]>::try_from(parent.fork(json!({ "count": 2 }))).ok().unwrap();
    host(&workspace, "echo host >a");
    first.ok("touch first");
    second.ok("touch second; ! test -e first");
    assert_eq!(first.diff_names(), ["a", "first", ".wh.gone", "shared"]);
    for fork in [&first, &second] {
        fork.post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
    }
    assert_eq!(tree(&workspace), "a first second shared\n");
    assert_eq!(host(&workspace, "cat a"), "host\n");
    parent.ok("test -e first");
}

#[test]
fn a_stack_is_retained_across_a_crash_and_a_shutdown() {
    let mut daemon = Daemon::start();
    let (parent, workspace) = daemon.session("");
    parent.ok("touch a");
    let checkpoint = parent.checkpoint();
    parent.ok("touch abandoned");
    parent.checkpoint();
    parent.roll_back(&checkpoint);
    let fork = parent.fork(json!({})).remove(0);
    fork.ok("touch b");
    parent.ok("true");
    let created = [parent.created.clone(), fork.created.clone()];
    for signal in [Signal::KILL, Signal::TERM] {
        daemon.signal(signal);
        daemon = daemon.builder.clone().start();
        assert_eq!(lower_layers(&daemon), 1);
    }
    let [parent, fork] = created.map(|created| daemon.attach(created));
    parent.post("/fork", json!({})).assert_error(409, "SESSION_ENDED", "restarted");
    parent.delete("?purge=true").json(200);
    assert_eq!(fork.changes(), ["added a", "added b"]);
    fork.commit();
    assert_eq!(tree(&workspace), "a b\n");
    fork.delete("?purge=true").json(200);
    eventually("the layer is freed", || lower_layers(&daemon) == 0);
}
