//! Checkpoints, rollback and reset.

use std::path::Path;

use serde_json::json;

use crate::support::{Daemon, RENAME, Session, each_identity, eventually, host, tree};

/// A session with its layer on disk, and one with it in memory.
fn both_kinds<'a>(daemon: &'a Daemon, workspace: &Path, uid_mode: &str) -> [Session<'a>; 2] {
    let body =
        |persist| json!({ "workspace": { "path": workspace, "persist": persist }, "uid_mode": uid_mode });
    [true, false].map(|persist| daemon.create(body(persist)))
}

pub fn lower_layers(daemon: &Daemon) -> usize {
    daemon.path("state/frozen").read_dir().unwrap().count()
}

#[test]
fn a_rollback_restores_files_and_shell_and_ends_processes() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("mkdir d; echo 0 >a; touch b");
        for session in both_kinds(daemon, &workspace, uid_mode) {
            let start = session.checkpoint();
            session.ok("echo 1 >a; rm b; cd d; touch c; A=1; export B=1; f() { echo f1; }; unset LANG");
            let first = session.checkpoint();
            assert_eq!(
                session.ok("echo 2 >../a; touch e; pwd; echo $A"),
                format!("{}/d\n1\n", workspace.display())
            );
            session.ok("A=2; unset -f f; cd /; echo kept >/tmp/t; setsid sleep 300 >/dev/null &");
            let (second, background) = (session.checkpoint(), session.background("sleep 300"));

            session.roll_back(&first);
            let look =
                "cat ../a /tmp/t; ls . ..  | xargs; echo $A $(printenv B) ${LANG-unset}; f; ! pgrep sleep";
            assert_eq!(session.ok(look), "1\nkept\n.: c ..: a d\n1 1 unset\nf1\n");
            eventually("the run ends", || session.get(&background).json(200)["reason"] == "interrupted");
            session.roll_back(&second);
            assert_eq!(
                session.ok(&format!("pwd; echo $A; cd {}; cat a d/e", workspace.display())),
                "/\n2\n2\n"
            );
            session.roll_back(&start);
            assert_eq!(session.ok("ls . d | xargs; cat a; echo ${A-unset}"), ".: a b d d:\n0\nunset\n");
            let listed = session.get("/checkpoints").json(200)["checkpoints"].clone();
            assert_eq!(
                [0, 1, 2].map(|index| listed[index]["checkpoint_id"].as_str().unwrap()),
                [start, first, second]
            );
            session.delete("").json(200);
        }
        assert_eq!(tree(&workspace), "a b d\n");
        eventually("the frozen layers are freed", || lower_layers(daemon) == 0);
    });
}

#[test]
fn a_checkpoint_never_changes_and_no_later_write_is_lost() {
    let in_transit = "import os, socket; a, b = socket.socketpair(); f = os.open('log', os.O_WRONLY | os.O_APPEND); \
        socket.send_fds(a, [b'.'], [f]); os.close(f); os.chdir('/'); open('/tmp/ready', 'w'); open('/tmp/go').read(); \
        os.write(socket.recv_fds(b, 1, 1)[1][0], b'late\\n')";
    let mapped = "import mmap, os; f = open('log', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close(); os.chdir('/'); \
        open('/tmp/ready', 'w'); open('/tmp/go').read(); m[:5] = b'late\\n'";
    let writers = [
        "(touch /tmp/ready; read </tmp/go; echo late >>log) &".into(),
        "(cd /; touch /tmp/ready; read </tmp/go; echo late) >>log &".into(),
        "exec 5>>log; touch /tmp/ready; (cd /; exec 5>&-; read </tmp/go) &".into(),
        format!("python3 -c \"{in_transit}\" &"),
        format!("python3 -c \"{mapped}\" &"),
    ];
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("");
        for writer in &writers {
            for session in both_kinds(daemon, &workspace, uid_mode) {
                session.ok(&format!(
                    "echo soon >log; mkfifo /tmp/go; {writer}\nuntil test -e /tmp/ready; do sleep .01; done"
                ));
                let checkpoint = session.checkpoint();
                session.ok("echo >/tmp/go; wait; echo late >&5; grep late log");
                session.roll_back(&checkpoint);
                assert_eq!(session.ok("cat log"), "soon\n", "{writer}");
                session.delete("").json(200);
            }
        }
    });
}

#[test]
fn a_busy_writer_is_caught_at_one_moment() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.background("while :; do echo >>a; echo >>z; done");
    session.ok("until test -s z; do sleep .01; done");
    let checkpoint = session.checkpoint();
    let sizes = |fork: &Session| fork.ok("a=$(wc -c <a) z=$(wc -c <z); test $((a - z)) -le 1 && echo $z");
    let frozen = sizes(&session.fork(json!({ "checkpoint_id": checkpoint }))[0]);
    session.ok(&format!("until test $(wc -c <z) -gt {}; do sleep .01; done", frozen.trim()));
    session.roll_back(&checkpoint);
    assert_eq!(sizes(&session), frozen);
}

#[test]
fn a_thousand_checkpoints_in_a_row_work() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("mkdir d; touch d/old gone; echo 0 >count");
    session.ok(&format!("rm gone; {RENAME} d e; mkdir n; echo 1 >n/a; ln n/a n/b"));
    let checkpoints: Vec<_> = (1..=1000)
        .map(|n| {
            session.ok(&format!("echo {n} >count; : >n/{n}; (({n} % 10)) || rm n/{}", n - 1));
            session.checkpoint()
        })
        .collect();
    let look = "cat count; ls n | wc -l; ls . e | xargs; stat -c %h n/a n/b n/1 | xargs";
    for (n, files) in [(1000, 902), (1, 3), (500, 452)] {
        session.roll_back(&checkpoints[n - 1]);
        assert_eq!(session.ok(look), format!("{n}\n{files}\n.: count e n e: old\n2 2 1\n"));
    }
    assert!(!session.diff_names().contains(&"n/.wh.9".into()));
    session.commit();
    assert_eq!(host(&workspace, look), "500\n452\n.: count e n e: old\n2 2 1\n");
    checkpoints.iter().for_each(|id| drop(session.delete(&format!("/checkpoints/{id}")).json(200)));
    eventually("only the mounted layers remain", || lower_layers(&daemon) <= 16);
}

#[test]
fn a_commit_does_not_change_what_a_checkpoint_holds() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("mkdir d; echo x >d/x; echo 0 >a; touch b");
    session.ok(&format!("{RENAME} d e; echo 1 >a; mkdir n; touch n/early"));
    let checkpoint = session.checkpoint();
    session.ok("mv e f; echo 2 >a; rm b; touch n/late later");
    session.commit();
    session.roll_back(&checkpoint);
    assert_eq!(session.ok("cat a e/x; ls . n | xargs"), "1\nx\n.: a e f later n n: early\n");

    host(&workspace, "touch b");
    session.roll_back(&checkpoint);
    session.ok("rm b");
    session.post("/commit", json!({})).json(200);
    assert_eq!(tree(&workspace), "a e e/x f f/x later n n/early\n");
    assert_eq!(host(&workspace, "cat a"), "1\n");
}

#[test]
fn checkpoints_replay_nothing_and_delete_nothing_unseen() {
    let daemon = Daemon::start();
    for holder in ["", "sleep 300 &"] {
        let (session, workspace) = daemon.session("");
        session.ok(&format!("echo session >a; touch passing; {holder}"));
        session.post("/commit", json!({ "paths": ["a"] })).json(200);
        let checkpoint = session.checkpoint();
        session.roll_back(&checkpoint);
        session.ok("rm passing; sleep .02");
        host(&workspace, "echo host >a; echo host >passing");
        session.commit();
        assert_eq!(host(&workspace, "cat a passing"), "host\nhost\n");
    }
}

#[test]
fn a_rollback_or_reset_stops_whatever_is_in_its_way() {
    let daemon = Daemon::builder().args(["--commit-wait", "200ms"]).start();
    let (session, workspace) = daemon.session("head -c 64M /dev/zero >big");
    let checkpoint = session.checkpoint();
    for (route, body) in [("/rollback", json!({ "checkpoint_id": checkpoint })), ("/reset", json!({}))] {
        let mut endless = session.start(json!({ "code": "trap '' TERM; touch a; echo started; sleep 300" }));
        endless.next_line();
        let download = format!("{}/files/download?path={}/big", session.url, workspace.display());
        let _stalled = daemon.open("GET", &download, &[], b"");
        session.post("/checkpoints", json!({})).assert_error(409, "SESSION_BUSY", "still in progress");
        session.post(route, body).json(200);
        assert_eq!(endless.finish().last()["reason"], "interrupted");
        assert_eq!(session.ok("ls; ! pgrep sleep"), "big\n");
    }
}

#[test]
fn a_reset_gives_a_fresh_session_under_the_same_id() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("echo 0 >a");
        for session in both_kinds(daemon, &workspace, uid_mode) {
            session.ok("echo 1 >a; touch b {/tmp,/var/tmp,/dev/shm,~}/scrap; A=1; cd /; sleep 300 &");
            let checkpoint = session.checkpoint();
            for _ in 0..2 {
                session.post("/reset", json!({})).json(200);
                let look = "ls; cat a; echo ${A-unset}; ! pgrep sleep && ! ls {/tmp,/var/tmp,/dev/shm,~}/scrap 2>&1 | grep -v 'No such'";
                assert_eq!(session.ok(look), "a\n0\nunset\n");
                assert!(session.changes().is_empty());
                session.ok("touch c");
                assert_eq!(session.changes(), ["added c"]);
            }
            session.roll_back(&checkpoint);
            assert_eq!(session.changes(), ["modified a", "added b"]);
            assert_eq!(session.get("").json(200)["status"], "active");
            session.delete("").json(200);
        }
    });
}

#[test]
fn checkpoints_count_against_the_cap_until_they_are_deleted() {
    let daemon = Daemon::builder()
        .with_own_disk()
        .args(["--upper-max-bytes", "10MiB", "--max-checkpoints", "2"])
        .start();
    let (session, _) = daemon.session("");
    let (empty, fill) = (session.checkpoint(), "head -c 6M /dev/zero >big");
    session.ok(fill);
    let full = session.checkpoint();
    session.post("/checkpoints", json!({})).assert_error(429, "LIMIT_EXCEEDED", "max_checkpoints");
    let fork = session.fork(json!({})).remove(0);
    assert_eq!(fork.run(&format!("{fill}2")).last()["reason"], "quota");

    session.roll_back(&empty);
    session.delete(&format!("/checkpoints/{full}")).json(200);
    session.ok(&format!("{fill}; sleep 300 &"));
    session.post("/checkpoints", json!({})).assert_error(413, "LIMIT_EXCEEDED", "past their cap");
    session.ok("kill %1; wait; test -s big");
    session.checkpoint();
    session.roll_back(&empty);
    assert_eq!(session.run(fill).last()["reason"], "quota");
}

#[test]
fn nested_overlays_masks_and_the_root_survive_a_rollback() {
    let daemon = Daemon::start();
    let outer = daemon.workspace("mkdir inner secret; touch secret/key");
    let (inner, secret) = (outer.join("inner"), outer.join("secret"));
    let overlays = json!([{ "path": inner }, { "path": outer }, { "path": "/" }]);
    let session = daemon.create(json!({ "overlays": overlays, "hide": [secret] }));
    session.ok("touch i ../o /execd-test-root");
    let checkpoint = session.checkpoint();
    let look = "ls . .. ../secret /execd-test-root | xargs";
    let expected = "/execd-test-root .: i ..: inner o secret ../secret:\n";
    assert_eq!(session.ok(look), expected);
    session.ok("rm i ../o /execd-test-root");
    session.roll_back(&checkpoint);
    assert_eq!(session.ok(look), expected);
    assert_eq!(session.fork(json!({}))[0].ok(look), expected);
}

#[test]
fn bad_requests_change_nothing() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    session.ok("touch a; sleep 300 &");
    let unknown = json!({ "checkpoint_id": "nope" });
    for reply in [
        session.post("/rollback", unknown.clone()),
        session.post("/fork", unknown.clone()),
        session.delete("/checkpoints/nope"),
    ] {
        reply.assert_error(404, "CHECKPOINT_NOT_FOUND", "nope");
    }
    session.post("/rollback", json!({})).assert_error(400, "INVALID_REQUEST_BODY", "checkpoint_id");
    session.post("/fork", json!({ "count": 0 })).assert_error(400, "INVALID_REQUEST_BODY", "count");
    session.post("/fork", json!({ "checkpoint": "x" })).assert_error(
        400,
        "INVALID_REQUEST_BODY",
        "unknown field",
    );
    let checkpoint = session.checkpoint();
    session.ok("touch b");
    host(&workspace, "mv $PWD $PWD.old; mkdir $PWD");
    session.post("/rollback", json!({ "checkpoint_id": checkpoint })).assert_error(
        409,
        "LAYER_REFUSED",
        "replaced",
    );
    assert_eq!(session.ok("ls | xargs; pgrep -c sleep"), "a b\n1\n");

    for mode in ["rw", "ro"] {
        let session = daemon.create(json!({ "workspace": { "path": workspace, "mode": mode } }));
        let posts = [
            ("/reset", json!({})),
            ("/checkpoints", json!({})),
            ("/fork", json!({})),
            ("/rollback", unknown.clone()),
        ];
        let gets = ["/changes", "/checkpoints", "/watch"].map(|route| session.get(route));
        for reply in posts.map(|(route, body)| session.post(route, body)).into_iter().chain(gets) {
            reply.assert_error(400, "INVALID_REQUEST_BODY", "mode `overlay`");
        }
    }
}

#[test]
fn without_a_state_directory_capabilities_says_what_remains() {
    let daemon = Daemon::builder().env("EXECD_UPPER_ROOT", "/proc/none").start();
    let capabilities = daemon.get("/v1/isolated/capabilities").json(200);
    let supported = ["changes", "reset", "watch", "one_shot", "checkpoint", "fork", "patch"]
        .map(|feature| capabilities[format!("{feature}_supported")].as_bool().unwrap());
    assert_eq!(supported, [true, true, true, true, false, false, false]);
    let (session, _) = daemon.session("");
    session.ok("touch a");
    session.post("/checkpoints", json!({})).assert_error(503, "NOT_SUPPORTED", "upper_root");
    assert_eq!(session.changes(), ["added a"]);
    session.post("/reset", json!({})).json(200);
    assert!(session.changes().is_empty());
}
