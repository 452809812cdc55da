//! A fork that differs from its parent in its user, profile, network or limits.

use serde_json::json;

use super::checkpoints::lower_layers;
use crate::support::{Daemon, UNPRIVILEGED, eventually, host};

const NETWORK: &str = "readlink /proc/self/ns/net";
const ACCOUNT: &str = r#"mkdir "{dir}/it's home"; chown 4321 "{dir}/it's home"
    echo "tester:x:4321:4322::{dir}/it's home:/bin/sh" | cat /etc/passwd - >passwd; mount --bind passwd /etc/passwd"#;

#[test]
fn root_prepares_online_and_a_user_rolls_out_offline() {
    for shell in ["/bin/bash", "/bin/dash"] {
        let daemon =
            Daemon::builder().prelude(ACCOUNT).env("LOGNAME", "root").args(["--shell", shell]).start();
        let workspace = daemon.workspace("");
        let parent = daemon.create(json!({ "workspace": { "path": workspace }, "gid": 0 }));
        parent.ok("mkdir open; echo 'echo tool' >tool; chmod 755 tool; echo hidden >secret; chmod 600 secret
            echo old >open/file; chown -R 4321 open; cd open; export USER=root KEPT=1");
        let checkpoint = parent.checkpoint();
        let request = json!({ "checkpoint_id": checkpoint, "count": 2, "uid": 4321, "share_net": false });
        let identity =
            r#"echo $(id -u) $(id -g) "$HOME" ${USER:-tester} ${LOGNAME:-tester} $KEPT; touch ~/x"#;
        let expected = format!("4321 4322 {} tester tester 1\n", daemon.path("it's home").display());
        for fork in parent.fork(request) {
            assert_eq!((&fork.created["uid"], &fork.created["share_net"]), (&json!(4321), &json!(false)));
            assert_eq!(fork.ok(identity), expected);
            assert_eq!(fork.ok("../tool; echo new >>file; cat file; touch made"), "tool\nold\nnew\n");
            assert!(fork.fails("cat ../secret").contains("Permission denied"));
            assert_ne!(fork.ok(NETWORK), parent.ok(NETWORK));
            // A new shell, a fork of the fork and a reset all stay that user's.
            fork.run("exit");
            assert_eq!(fork.ok(identity), expected);
            assert_eq!(fork.fork(json!({})).remove(0).ok(identity), expected);
            fork.post("/reset", json!({})).json(200);
            assert_eq!(fork.ok(&format!("KEPT=1; {identity}")), expected);
        }
        assert_eq!(
            parent.ok("echo $(id -u) $HOME $USER"),
            format!("0 {} root\n", daemon.path("home").display())
        );

        let stranger = parent.fork(json!({ "uid": UNPRIVILEGED, "gid": 7 })).remove(0);
        assert_eq!(stranger.ok(r#"id -g; touch ~/x; test "$USER" != root"#), "7\n");
        let root_again = stranger.fork(json!({ "uid": 0 })).remove(0);
        let home = daemon.path("home");
        assert_eq!(
            root_again.ok("echo $(id -g) $HOME; cat ../secret"),
            format!("0 {}\nhidden\n", home.display())
        );
    }
}

#[test]
fn a_fork_changes_its_profile_limits_and_timeout() {
    let daemon = Daemon::builder().args(["--pool-size", "0"]).env("A_TOKEN", "secret").start();
    let workspace = json!({ "path": daemon.workspace(""), "mode": "overlay" });
    let limits = json!({ "memory_bytes": 64 << 20, "pids": 100 });
    let parent = daemon
        .create(json!({ "isolation": { "workspace": workspace, "profile": "balanced", "limits": limits } }));
    let look = format!("B=1; echo ${{A_TOKEN-none}} $(ls {} 2>/dev/null)", daemon.path("execd").display());
    assert_eq!(parent.ok(&look), format!("secret {}\n", daemon.path("execd").display()));

    let fork = parent.fork(json!({ "profile": "strict", "limits": { "pids": 4 } })).remove(0);
    assert_eq!(fork.created["limits"], json!({ "memory_bytes": 64 << 20, "pids": 4, "cpus": null }));
    assert_eq!((fork.ok(&look), &fork.created["idle_timeout_seconds"]), ("none\n".into(), &json!(1800)));
    assert!(fork.fails("dash -c 'for i in 1 2 3 4 5; do sleep 300 & done'").contains("fork"));

    let brief = json!({ "limits": { "memory_bytes": 0, "pids": 0 }, "idle_timeout_seconds": 1 });
    let brief = parent.fork(brief).remove(0);
    assert_eq!(brief.created.get("limits"), None);
    eventually("it ends for idleness", || brief.get("").status == 404);
    for session in [parent, fork] {
        session.delete("").json(200);
    }
}

#[test]
fn a_refused_override_is_named_and_leaves_nothing() {
    let daemon = Daemon::builder().unprivileged(true).start();
    let (parent, workspace) = daemon.session("");
    parent.ok("touch a");
    let refused = [
        (json!({ "profile": "nope" }), "nope"),
        (json!({ "profile": "container" }), "container"),
        (json!({ "uid": 0 }), "uid"),
        (json!({ "gid": u32::MAX }), "gid"),
        (json!({ "limits": { "pids": 1 } }), "pids"),
        (json!({ "workspace": { "path": "/" } }), "workspace"),
        (json!({ "uid_mode": "userns" }), "uid_mode"),
    ];
    for (request, cause) in refused {
        let error = parent.post("/fork", request).json(400);
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    assert_eq!(daemon.get("/v1/isolated/sessions").json(200)["sessions"].as_array().unwrap().len(), 1);
    assert_eq!(lower_layers(&daemon), 0);

    // Without root, ids that stand for the daemon's own can still change.
    let mapped = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": "userns", "uid": 0 }));
    mapped.ok("echo root >file");
    let fork = mapped.fork(json!({ "uid": 1000 })).remove(0);
    assert_eq!(fork.ok("id -u; echo user >>file"), "1000\n");
    fork.commit();
    assert_eq!(host(&workspace, "cat file"), "root\nuser\n");
}

#[test]
fn a_fork_with_another_uid_keeps_map_owner() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("echo old >file; chown -R 1234:1234 .");
    let parent = daemon.create(json!({ "workspace": { "path": workspace, "map_owner": true } }));
    parent.ok("echo prepared >tool");
    let fork = parent.fork(json!({ "uid": UNPRIVILEGED })).remove(0);
    assert_eq!(fork.ok("cat tool; echo new >>file; touch made"), "prepared\n");
    fork.commit();
    assert_eq!(host(&workspace, "stat -c %u . file made tool | xargs"), "1234 1234 1234 1234\n");
}
