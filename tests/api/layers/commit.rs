//! Commit makes the workspace what the session saw, and harms nothing else.

use serde_json::json;

use crate::support::{Daemon, RENAME, Session, each_identity, eventually, host, tree};

fn reset(session: &Session) -> crate::support::Reply {
    session.post("/commit", json!({ "reset_upper_after": true }))
}

/// The size of the layers on disk, as of their last scan.
pub fn layer_bytes(daemon: &Daemon) -> u64 {
    let metrics = daemon.get("/metrics/prometheus").text();
    let bytes = metrics.lines().find_map(|line| line.strip_prefix(r#"execd_layer_bytes{medium="disk"} "#));
    bytes.unwrap().parse().unwrap()
}

#[test]
fn the_main_job_on_a_git_repository() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace(
            "git init -q; echo 'def add(a, b): return a - b' >calc.py
            printf 'import unittest, calc\nclass T(unittest.TestCase):\n def test(s): s.assertEqual(calc.add(1, 2), 3)\n' >test_calc.py
            echo __pycache__ >.gitignore; git add .; git -c user.name=t -c user.email=t@example.com commit -qm first",
        );
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session.fails("python3 -Bm unittest");
        session.ok("sed -i 's/-/+/' calc.py && python3 -Bm unittest && git -c user.name=t -c user.email=t@example.com commit -qam fix");
        assert!(host(&workspace, "cat calc.py").contains("a - b"));
        assert!(session.diff_names().contains(&"calc.py".into()));
        session.commit();
        session.delete("").json(200);
        let git = "git -c safe.directory='*'";
        assert_eq!(
            host(&workspace, &format!("{git} fsck; {git} status --porcelain; {git} log --format=%s")),
            "fix\nfirst\n"
        );
    });
}

#[test]
fn a_replaced_directory_loses_its_old_content() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("mkdir d; touch d/old");
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session.ok("rm -r d; mkdir d; touch d/new");
        assert_eq!(session.diff_names(), ["d/", "d/.wh..wh..opq", "d/new"]);
        assert_eq!(
            session.commit(),
            json!({ "added": 1, "modified": 0, "deleted": 1, "skipped": 0, "dropped": [] })
        );
        assert_eq!(tree(&workspace), "d d/new\n");
    });
}

#[test]
fn a_renamed_directory_stays_readable_even_with_a_process_in_it() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("mkdir -p d/sub; echo 1 >d/x; echo 2 >d/sub/y; touch d/gone");
    session.ok(&format!("(cd d/sub; sleep 300) & rm d/gone; {RENAME} d e; cd e"));
    let before = std::fs::read(session.save_diff()).unwrap();
    session.commit();
    assert_eq!(tree(&workspace), "e e/sub e/sub/y e/x\n");
    assert_eq!(session.ok("ls . sub | xargs; cat x sub/y"), ".: sub x sub: y\n1\n2\n");
    assert!(std::fs::read(session.save_diff()).unwrap() == before, "commit changed the diff");
}

#[test]
fn a_second_commit_replays_nothing() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("echo old >a; touch b; mkdir d; echo x >d/x");
    session.ok(&format!("echo session >a; rm b; {RENAME} d e"));
    session.commit();
    host(&workspace, "echo host >a; echo host >b; mkdir d; touch d/z e/y");
    assert_eq!(
        session.commit(),
        json!({ "added": 0, "modified": 0, "deleted": 0, "skipped": 0, "dropped": [] })
    );
    assert_eq!(host(&workspace, "cat a b e/x"), "host\nhost\nx\n");
    assert_eq!(session.ok("ls e; cat e/x"), "x\nx\n");

    session.ok("rm -r e");
    session.commit();
    assert_eq!(tree(&workspace), "a b d d/z e e/y\n", "the session never saw e/y");
}

#[test]
fn two_sessions_that_make_one_directory_both_keep_their_files() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("");
        let [first, second] = [(); 2]
            .map(|()| daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode })));
        // File times advance in ticks, and a tie counts as seen.
        second.ok("mkdir out; touch out/second; sleep .02");
        first.ok("mkdir out; touch out/first");
        first.commit();
        second.commit();
        assert_eq!(tree(&workspace), "out out/first out/second\n");
    });
}

#[test]
fn other_sessions_see_a_commit() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("echo old >a; touch b");
        let [writer, reader] = [(); 2]
            .map(|()| daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode })));
        assert_eq!(reader.ok("cat a b; test ! -e c"), "old\n");
        writer.ok("cat a; echo new >a; rm b; echo c >c");
        writer.commit();
        assert_eq!(reader.ok("cat a c; test ! -e b"), "new\nc\n");
    });
}

#[test]
fn a_session_goes_on_after_a_reset() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("mkdir d");
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session.ok("A=1; cd d; echo 1 >a; echo kept >/tmp/scratch; (cd /; sleep 300) & sleep .1");
        reset(&session).json(200);
        assert!(session.diff_names().is_empty());
        assert_eq!(
            session.ok("echo 2 >b; cat a /tmp/scratch; echo $A $$; pgrep -c sleep"),
            "1\nkept\n1 2\n1\n"
        );
        assert_eq!(session.diff_names(), ["d/", "d/b"]);
        reset(&session).json(200);
        assert_eq!(tree(&workspace), "d d/a d/b\n");
    });
}

#[test]
fn a_reset_that_could_lose_writes_is_refused() {
    each_identity(|daemon, uid_mode| {
        for holder in ["sleep 300 &", "(cd /; sleep 300) >log &", "exec 5>log"] {
            let workspace = daemon.workspace("");
            let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
            session.ok(&format!("touch a; {holder}\nsleep .1"));
            reset(&session).assert_error(409, "SESSION_BUSY", "would lose later writes");
            assert_eq!(tree(&workspace), "\n");
            session.commit();
            assert!(workspace.join("a").exists());
        }
    });
}

#[test]
fn background_writers_pause_for_a_commit_and_then_go_on() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    session.ok("sleep 300 & kill -STOP $!; stopped=$!");
    session.background("while :; do n=$((n + 1)); echo $n >>a; echo $n >>z; done");
    let mut last = 0;
    for _ in 0..5 {
        eventually("the writer goes on", || {
            session.run(&format!("test $(wc -l <z) -gt {last}")).exit_code() == 0
        });
        session.commit();
        let [a, z] =
            ["a", "z"].map(|name| host(&workspace, &format!("wc -l <{name}")).trim().parse::<u64>().unwrap());
        assert!(a - z <= 1, "a has {a} lines and z has {z}");
        last = a;
    }
    assert_eq!(session.ok("ps -o state= $stopped"), "T\n");
}

#[test]
fn commit_waits_for_a_run_but_not_for_ever() {
    let daemon = Daemon::builder().args(["--commit-wait", "300ms"]).start();
    let (session, _) = daemon.session("");
    let mut endless = session.start(json!({ "code": "touch a; echo started; sleep 300" }));
    endless.next_line();
    assert_eq!(session.diff_names(), ["a"], "a diff shares the session with a run");
    session.post("/commit", json!({})).assert_error(409, "SESSION_BUSY", "still in progress");
    session.ok("true");
    session.delete("").json(200);
    assert_eq!(endless.finish().exit_code(), -1);

    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    let mut brief = session.start(json!({ "code": "echo started; sleep .3; touch late" }));
    brief.next_line();
    session.commit();
    assert_eq!(tree(&workspace), "late\n");
}

#[test]
fn commit_grants_no_privilege_unless_allowed() {
    let code = "cp /bin/sh s; chmod 4755 s; mkdir d; chmod 2775 d; mv cap cap2; mv null null2
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"sock\")'";
    let fill = "touch cap; setfattr -n trusted.x -v 1 cap; setfattr -n user.x -v 1 cap; mknod null c 1 3";
    let check = "stat -c '%n %a' s d; getfattr -m - cap2 | grep '\\.x' | xargs; ls | xargs";
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session(fill);
    session.ok(code);
    let dropped = session.commit()["dropped"].to_string();
    assert!(
        ["setuid", "trusted.x", "device node", "socket"].iter().all(|what| dropped.contains(what)),
        "{dropped}"
    );
    assert_eq!(host(&workspace, check), "s 755\nd 2775\nuser.x\ncap2 d s\n");

    let daemon = Daemon::builder().args(["--allow-privileged-commit", "true"]).start();
    let (session, workspace) = daemon.session(fill);
    session.ok(code);
    session.commit();
    assert_eq!(host(&workspace, check), "s 4755\nd 2775\ntrusted.x user.x\ncap2 d null2 s\n");
}

#[test]
fn commit_follows_no_link_out_of_the_workspace() {
    let daemon = Daemon::start();
    let outside = daemon.workspace("echo safe >file");
    let (session, workspace) =
        daemon.session(&format!("ln -s {0} link; ln -s {0}/file file; mkdir swapped", outside.display()));
    session.ok("rm link file; mkdir link; echo x | tee file link/file swapped/file");
    host(&workspace, &format!("rmdir swapped; ln -s {} swapped", outside.display()));
    session.commit();
    assert_eq!(host(&outside, "ls; cat file"), "file\nsafe\n");
    assert_eq!(host(&workspace, "cat file link/file swapped/file; find . -type l"), "x\nx\nx\n");
}

#[test]
fn the_workloads_own_overlay_attributes_mean_nothing() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace("mkdir d; touch d/kept");
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session.ok("touch d/new; setfattr -n user.overlay.opaque -v y d; ls d/kept");
        session.commit();
        assert_eq!(tree(&workspace), "d d/kept d/new\n");
    });
}

#[test]
fn a_mount_inside_the_workspace_is_shown_and_spared() {
    let daemon =
        Daemon::builder().prelude("mkdir -p w/d/mnt; mount -t tmpfs t w/d/mnt; echo data >w/d/mnt/f").start();
    let session = daemon.session_on(&daemon.path("w"));
    assert_eq!(session.ok("cat d/mnt/f; touch new"), "data\n");
    session.fails("rm -r d");
    session.commit();
    session.ok(&format!("{RENAME} d e"));
    session.post("/commit", json!({})).assert_error(409, "LAYER_REFUSED", "mount point");
    assert_eq!(
        daemon.in_namespace(&format!("cd {}; cat d/mnt/f; ls", daemon.path("w").display())),
        "data\nd\nnew\n"
    );
}

#[test]
fn a_full_disk_leaves_the_workspace_whole() {
    let daemon =
        Daemon::builder().prelude("mkdir w; mount -t tmpfs -o size=1m t w; echo old >w/a; touch w/b").start();
    let (session, look) =
        (daemon.session_on(&daemon.path("w")), format!("cd {}; ls -A; cat a", daemon.path("w").display()));
    session.ok("echo new >a; rm b; head -c 2M /dev/zero >big");
    session.post("/commit", json!({})).assert_error(500, "RUNTIME_ERROR", "No space left");
    assert_eq!(daemon.in_namespace(&look), "a\nb\nold\n");
    session.ok("rm big; truncate -s 10G sparse; echo end >>sparse");
    session.commit();
    assert_eq!(daemon.in_namespace(&format!("{look}; tail -c 4 sparse")), "a\nsparse\nnew\nend\n");
}

#[test]
fn a_replaced_workspace_is_not_committed_to() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("touch a");
    session.ok("rm a");
    host(&workspace, "mv $PWD $PWD.old; mkdir $PWD; touch $PWD/a");
    session.post("/commit", json!({})).assert_error(409, "LAYER_REFUSED", "has been replaced");
    assert!(workspace.join("a").exists());
}

#[test]
fn several_overlays_commit_together_or_by_path() {
    let daemon = Daemon::start();
    let outer = daemon.workspace("mkdir inner");
    let inner = outer.join("inner");
    let session = daemon.create(json!({ "overlays": [{ "path": inner }, { "path": outer }] }));
    session.ok("touch i ../o");
    assert_eq!(session.diff_names(), ["i"]);
    assert_eq!(session.post(&format!("/commit?path={}", outer.display()), json!({})).json(200)["added"], 1);
    assert_eq!(tree(&outer), "inner o\n");
    for name in ["j", "k"] {
        session.ok(&format!("touch {name} ../{name}"));
        reset(&session).json(200);
    }
    assert_eq!(tree(&outer), "inner inner/i inner/j inner/k j k o\n");
    session.get("/diff?path=/usr").assert_error(400, "INVALID_REQUEST_BODY", "none of the session's mounts");
}

#[test]
fn commit_can_be_switched_off_and_takes_no_unknown_option() {
    let daemon = Daemon::builder().args(["--allow-commit", "false"]).start();
    let capabilities = daemon.get("/v1/isolated/capabilities").json(200);
    assert_eq!([&capabilities["commit_supported"], &capabilities["diff_supported"]], [false, true]);
    let (session, _) = daemon.session("");
    session.ok("touch a");
    session.post("/commit", json!({})).assert_error(503, "NOT_SUPPORTED", "allow_commit");
    session.post("/commit", json!({ "strategy": "merge" })).assert_error(
        400,
        "INVALID_REQUEST_BODY",
        "merge",
    );
    session.post("/commit", json!({ "path": ["a"] })).assert_error(
        400,
        "INVALID_REQUEST_BODY",
        "unknown field",
    );
    assert_eq!(session.diff_names(), ["a"]);
}

#[test]
fn what_the_session_never_saw_survives_its_commit() {
    let daemon = Daemon::start();
    // The session's code and the host's take turns, and "commit" commits. The pauses let file times advance.
    let stories: [(&str, &[&str], &str); 6] = [
        (
            "mkdir d",
            &["rm -r d", "", "commit", "mkdir d; touch d/theirs", "mkdir d; touch d/mine"],
            "d d/mine d/theirs",
        ),
        ("", &["! ls d", "mkdir d; touch d/theirs", "mkdir -p d; touch d/mine"], "d d/mine d/theirs"),
        ("mkdir old; touch old/theirs", &["mkdir d", "mv old d"], "d d/theirs"),
        ("", &["mkdir d", "", "commit", "touch d/theirs", "rm -r d; mkdir d"], "d d/theirs"),
        (
            "mkdir -p d/sub; touch d/old d/sub/old x",
            &["rm -r d; mkdir d", "mv x d; touch d/sub/theirs"],
            "d d/sub d/sub/theirs d/x",
        ),
        ("mkdir d", &["touch d/t; rm d/t", "rmdir d; ln -s nowhere d; touch theirs"], "d theirs"),
    ];
    for (fill, turns, expected) in stories {
        let (session, workspace) = daemon.session(fill);
        for (index, code) in turns.iter().enumerate() {
            match (*code, index % 2) {
                ("commit", _) => drop(session.commit()),
                (code, 0) => drop(session.ok(code)),
                (code, _) => drop(host(&workspace, &format!("sleep .02; {code}\nsleep .02"))),
            }
        }
        session.commit();
        assert_eq!(tree(&workspace).trim(), expected, "{turns:?}");
        assert!(!fill.ends_with("mkdir d") || turns.len() > 2 || workspace.join("d").is_symlink());
    }
}

#[test]
fn stale_copies_do_not_undo_the_hosts_work() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("mkdir d m; echo old >d/a; echo old >m/a");
    session.ok(&format!("echo session >d/a; cat m/a; ! cat m/n; {RENAME} m n"));
    host(&workspace, "sleep .02; chmod 700 d; echo host >t; mv t m/a; touch m/n");
    session.commit();
    host(&workspace, "echo host >d/a");
    session.ok("ln d/a l; rm l");
    session.commit();
    assert_eq!(host(&workspace, "stat -c %a d; cat d/a n/a n/n"), "700\nhost\nhost\n");
}

#[test]
fn writes_that_leave_the_times_alone_are_committed() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    session.ok("echo 0 >mapped; echo 1 >restored; touch -d @5 restored; mkfifo /tmp/go");
    let mapper = "import mmap; f = open('mapped', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 65; open('/tmp/go').read(); m[0] = 66";
    session.ok(&format!("python3 -c \"{mapper}\" & until grep -q A mapped; do sleep .01; done"));
    session.commit();
    session.ok("echo >/tmp/go; wait; echo 2 >restored; touch -d @5 restored");
    reset(&session).json(200);
    assert_eq!(host(&workspace, "cat mapped restored"), "B\n2\n");
}

#[test]
fn committing_a_rename_does_not_count_against_the_cap() {
    let daemon = Daemon::builder().args(["--upper-max-bytes", "2MiB"]).start();
    let (session, _) = daemon.session("mkdir d; head -c 8M /dev/zero >d/big");
    session.ok("mv d e");
    session.commit();
    // The scan that counts the copy is the one that would end the session.
    eventually("the copy is counted", || layer_bytes(&daemon) >= 8 << 20);
    session.ok("test -s e/big; head -c 1M /dev/zero >small");
    eventually("a later scan counts a later file", || layer_bytes(&daemon) >= 9 << 20);
    assert_eq!(session.get("").json(200)["status"], "active");
}
