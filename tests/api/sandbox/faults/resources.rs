//! What one session can use up.

use serde_json::json;

use crate::support::{Daemon, UNPRIVILEGED};

#[test]
fn files_in_memory_leave_room_for_a_shell() {
    let daemon = Daemon::builder().args(["--pool-size", "0"]).start();
    let overlays = [json!({ "path": daemon.workspace("chmod 777 ."), "persist": false })];
    // Root's home is an overlay, and the other's an empty directory.
    for uid in [0, UNPRIVILEGED] {
        let session = daemon
            .create(json!({ "overlays": overlays, "uid": uid, "limits": { "memory_bytes": 64 << 20 } }));
        let mut places = vec!["$HOME", "/var/tmp", "/tmp", "/dev/shm"];
        places.extend((uid == 0).then_some("/run"));
        for place in &places {
            let output = session.fails(&format!("head -c 50M /dev/zero >{place}/big"));
            assert!(output.contains("No space left"), "{place}: {output}");
        }
        session.run("exit");
        session.ok(&format!("for place in {}; do rm $place/big || exit; done", places.join(" ")));
        session.ok("head -c 30M /dev/zero >/var/tmp/big; ! test -e /tmp/big && rm /var/tmp/big");

        // A layer in memory takes most of the limit, but not all.
        session.ok("head -c 44M /dev/zero >big");
        assert!(session.fails("head -c 30M /dev/zero >more").contains("No space left"));
        session.run("exit");
        session.ok("rm big more");

        let output = session.fails("(cd /tmp; for ((n = 0; n < 200000; n++)); do : >$n || exit; done)");
        assert!(output.contains("No space left"), "{output}");
        assert_eq!(
            session.ok("find /tmp -type f -delete; stat -c %a /tmp /var/tmp /dev/shm /run | xargs"),
            "1777 1777 1777 755\n"
        );
        session.delete("").json(200);
    }
}

#[test]
fn scratch_directories_that_fit_the_memory_each_have_their_full_size() {
    let daemon = Daemon::builder().args(["--pool-size", "0", "--scratch-max-bytes", "4MiB"]).start();
    for limits in [json!({}), json!({ "memory_bytes": 64 << 20 })] {
        let session =
            daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "limits": limits }));
        session.ok(
            "for place in ~ /tmp /var/tmp /dev/shm /run; do head -c 3M /dev/zero >$place/f || exit; done",
        );
        assert!(session.fails("head -c 3M /dev/zero >/tmp/g").contains("No space left"));
        session.delete("").json(200);
    }
}

#[test]
fn shared_scratch_memory_survives_an_overlay_on_the_root() {
    let daemon = Daemon::builder().args(["--pool-size", "0"]).start();
    let session =
        daemon.create(json!({ "overlays": [{ "path": "/" }], "limits": { "memory_bytes": 64 << 20 } }));
    let checkpoint = session.checkpoint();
    session.ok("echo kept >/tmp/f; touch /usr/execd-test");
    session.roll_back(&checkpoint);
    assert_eq!(session.ok("cat /tmp/f; ls /dev/pts; ! test -e /usr/execd-test"), "kept\nptmx\n");
    session.delete("").json(200);
}

#[test]
fn a_session_has_its_own_limit_on_ptys() {
    let daemon = Daemon::start();
    let (greedy, neighbour) = (daemon.session("").0, daemon.session("").0);
    // Bounded, so that it cannot use up the machine's if the limit fails.
    let open = "count=0; while ((count < 300)) && { exec {fd}<>/dev/ptmx; } 2>/dev/null; do ((++count)); done; echo $count";
    assert_eq!(greedy.ok(open), "256\n");
    neighbour.ok(": <>/dev/ptmx");
}

#[test]
fn daemons_with_the_same_pid_keep_their_cgroups_apart() {
    let start = || {
        let prelude = r#"exec unshare --pid --fork --kill-child --mount-proc "$@""#;
        // Without a token, it would refuse a client that it cannot see.
        Daemon::builder()
            .env("EXECD_ACCESS_TOKEN", "token")
            .prelude(prelude)
            .args(["--pool-size", "0"])
            .start()
    };
    let daemons = [start(), start()];
    let sessions = daemons.each_ref().map(|daemon| {
        daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "limits": { "pids": 10 } }))
    });
    let groups = daemons.each_ref().map(Daemon::session_cgroups);
    assert!(groups[0].contains("execd-session-1-") && groups[0] != groups[1], "{groups:?}");
    for session in sessions {
        session.delete("").json(200);
    }
}
