//! A session's files: one view with its shell, within its mounts and under its cap.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::client::{Files, GUEST, requests_in_progress, succeeds};
use crate::support::{Daemon, Reply, eventually, host};

/// Every request that writes at `name`.
fn writes(files: &Files, name: &str) -> [Reply; 4] {
    [
        files.upload(name, "x"),
        files.post("/files/replace", name, json!({ "old": "s", "new": "x" })),
        files.post("/files/permissions", name, json!({ "mode": 777 })),
        files.post("/directories", name, json!({})),
    ]
}

#[test]
fn the_api_and_the_shell_see_each_others_changes() {
    for unprivileged in [false, true] {
        let daemon = Daemon::builder().unprivileged(unprivileged).start();
        for mut mount in [json!({ "mode": "overlay" }), json!({ "persist": false }), json!({ "mode": "rw" })]
        {
            let workspace = daemon.workspace(
                "echo old | tee a b >m; chmod 750 m; mkdir -p d/e gone/x; echo f >d/e/f; chmod 700 d/e",
            );
            let (describe, is_overlay) = ("find . -printf '%p %m %s\\n' | sort", mount["mode"] != "rw");
            let before = host(&workspace, describe);
            mount["path"] = json!(workspace);
            let session = daemon.create(json!({ "overlays": [mount] }));
            let files = Files::of(&session);

            session.ok("cat a");
            files.write("a", "new\n");
            assert_eq!(session.ok("cat a; echo x >>a; rm b"), "new\n");
            assert_eq!(files.read("a"), "new\nx\n");
            files.download("b").assert_error(404, "FILE_NOT_FOUND", "b");
            succeeds(files.rename("m", "n"));
            succeeds(files.rename("d", "moved"));
            succeeds(files.post("/files/permissions", "moved/e/f", json!({ "mode": 600 })));
            succeeds(files.delete("/directories", "gone"));
            let seen = session.ok("find * -printf '%p %m\\n' | sort");
            assert_eq!(seen, "a 644\nmoved 755\nmoved/e 700\nmoved/e/f 600\nn 750\n");
            assert_eq!(files.names("/files/search", &[]), ["a", "moved/e/f", "n"]);
            assert_eq!(host(&workspace, describe) == before, is_overlay);
        }
    }
}

#[test]
fn changes_reach_the_diff_the_commit_and_a_retained_layer() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("echo 1 | tee a b >same");
    let persist = json!({ "enabled": true, "retain_seconds": 600 });
    let session = daemon.create(
        json!({ "isolation": { "workspace": { "path": workspace, "mode": "overlay", "persist": persist } } }),
    );
    let files = Files::of(&session);
    files.write("c", "3");
    succeeds(files.delete("/files", "a"));
    files.post("/files/replace", "same", json!({ "old": "absent", "new": "" })).json(200);
    assert_eq!(session.diff_names(), [".wh.a", "c"]);
    session.post("/commit", json!({ "reset_upper_after": true })).json(200);
    assert_eq!(host(&workspace, "ls"), "b\nc\nsame\n");

    files.write("d", "4");
    assert_eq!(session.ok("cat d"), "4");
    session.delete("").json(200);
    for reply in [files.upload("e", ""), files.delete("/files", "d")] {
        reply.assert_error(409, "SESSION_ENDED", "deleted");
    }
    assert_eq!(session.diff_names(), ["d"]);
    session.delete("?purge=true").json(200);
    files.download("d").assert_error(404, "SESSION_NOT_FOUND", "no session");
}

#[test]
fn binds_nested_mounts_and_the_private_tmp_are_served() {
    let prelude = "mkdir -p w/nested; mount -t tmpfs none w/nested; echo n >w/nested/n";
    let daemon = Daemon::builder().prelude(prelude).args(["--allowed-writable", "{dir}"]).start();
    let (shared, extra) =
        (daemon.workspace("mkdir rw ro; echo r >ro/r; echo old >single"), daemon.workspace(""));
    let binds = json!([
        { "source": shared.join("rw"), "dest": "/tmp/rw" },
        { "source": shared.join("ro"), "dest": "/tmp/ro", "readonly": true },
        { "source": shared.join("single"), "dest": "/tmp/single" },
    ]);
    let session = daemon.create(
        json!({ "workspace": { "path": daemon.path("w") }, "binds": binds, "extra_writable": [extra] }),
    );
    let files = Files::of(&session);
    session.ok("echo t >/tmp/t; ln -s /tmp/t to-tmp; ln -s /tmp/rw to-bind; mkdir -p p/q; ln -s p/q deep; echo p >p/x");
    assert_eq!(
        ["to-tmp", "/tmp/ro/r", "nested/n", "deep/../x"].map(|name| files.read(name)),
        ["t\n", "r\n", "n\n", "p\n"]
    );
    assert_eq!(files.info("deep/../x")["path"], json!(daemon.path("w/p/x")));
    files.write("to-bind/up", "1");
    files.write("/tmp/single", "2");
    files.write("/tmp/new/private", "3");
    succeeds(files.rename("p", "/tmp/rw/p"));
    assert_eq!(host(&shared, "cat rw/up single rw/p/x"), "12p\n");
    assert_eq!(session.ok("cat /tmp/new/private"), "3");
    for name in ["/tmp/ro/r", "nested/n"] {
        files.upload(name, "").assert_error(403, "FORBIDDEN", "read-only");
    }
    for name in ["/tmp/single", "/tmp/rw", "/tmp", "."] {
        files.delete("/directories", name).assert_error(400, "INVALID_REQUEST_BODY", "mount point");
    }
    files.upload(extra.join("f").to_str().unwrap(), "").assert_error(400, "INVALID_REQUEST_BODY", "outside");
    Files::of(&daemon.session("").0).download("/tmp/t").assert_error(404, "FILE_NOT_FOUND", "/tmp/t");
}

#[test]
fn a_read_only_workspace_refuses_every_write() {
    let daemon = Daemon::start();
    let session =
        daemon.create(json!({ "workspace": { "path": daemon.workspace("echo s >f"), "mode": "ro" } }));
    let files = Files::of(&session);
    let others = [
        files.delete("/files", "f"),
        files.delete("/directories", "none"),
        files.rename("f", "/tmp/f"),
        files.upload("a/b", ""),
    ];
    for reply in writes(&files, "f").into_iter().chain(others) {
        reply.assert_error(403, "FORBIDDEN", "read-only");
    }
    assert_eq!(files.read("f"), "s\n");
}

#[test]
fn paths_that_leave_the_session_are_refused() {
    let daemon = Daemon::start();
    let outside = daemon.workspace("echo secret >f");
    let name = outside.file_name().unwrap().to_str().unwrap();
    // Under `balanced` the session can see the directory, and under `strict` it cannot.
    for profile in ["strict", "balanced"] {
        let workspace = daemon.workspace(&format!(
            "ln -s {outside:?}/f file; ln -s ../{name} dir; ln -s /var/tmp/x scratch; touch own"
        ));
        let session = daemon.create(json!({ "profile": profile, "workspace": { "path": workspace } }));
        let files = Files::of(&session);
        for path in
            ["file", "dir/f", "dir/new/f", &format!("../{name}/f"), "none/../../x", "scratch", "/var/tmp/x"]
        {
            for reply in writes(&files, path).into_iter().chain([files.download(path)]) {
                reply.assert_error(400, "INVALID_REQUEST_BODY", "outside");
            }
        }
        for reply in [
            files.delete("/directories", ".."),
            files.rename("own", "dir/own"),
            files.get("/files/search", "/", &[]),
        ] {
            reply.assert_error(400, "INVALID_REQUEST_BODY", "outside");
        }
        assert_eq!(files.info("file")["type"], "symlink");
    }
    assert_eq!(host(&outside, "ls; cat f"), "f\nsecret\n");
}

#[test]
fn a_link_that_keeps_changing_never_leads_outside() {
    let daemon = Daemon::start();
    let (outside, workspace) =
        (daemon.workspace("echo secret >f"), daemon.workspace("mkdir real; echo own >real/f"));
    let session =
        daemon.create(json!({ "profile": "balanced", "workspace": { "path": workspace, "mode": "rw" } }));
    let (files, done) = (Files::of(&session), AtomicBool::new(false));
    let statuses = std::thread::scope(|scope| {
        scope.spawn(|| {
            for target in
                [&outside, &workspace.join("real")].into_iter().cycle().take_while(|_| !done.load(Relaxed))
            {
                std::os::unix::fs::symlink(target, workspace.join("next")).unwrap();
                std::fs::rename(workspace.join("next"), workspace.join("link")).unwrap();
            }
        });
        let replies = (0..200).flat_map(|_| [files.download("link/f"), files.upload("link/g", "x")]);
        let statuses: Vec<_> = replies.map(|reply| (reply.status, reply.body == b"secret\n")).collect();
        done.store(true, Relaxed);
        statuses
    });
    assert!(
        statuses.contains(&(200, false))
            && statuses.contains(&(400, false))
            && !statuses.contains(&(200, true))
    );
    assert_eq!(host(&outside, "ls"), "f\n");
}

#[test]
fn the_daemons_own_files_stay_hidden_inside_a_workspace() {
    let builder = Daemon::builder()
        .env("EXECD_UPPER_ROOT", "{dir}/w/own/state")
        .args(["--config", "{dir}/w/own/config.yaml"]);
    host(&builder.path(""), "mkdir -p w/own; echo 'max_sessions: 77' >w/own/config.yaml; touch w/f");
    let daemon = builder.start();
    let _other = daemon.session("");
    let session = daemon.create(json!({ "workspace": { "path": daemon.path("w"), "mode": "rw" } }));
    let files = Files::of(&session);
    assert_eq!(
        files.names("/directories/list", &[("depth", "9")]),
        ["f", "own", "own/config.yaml", "own/state"]
    );
    for name in ["own/config.yaml", "own/state"] {
        let others = [
            files.download(name),
            files.delete("/directories", name),
            files.rename(name, "x"),
            files.rename("f", name),
        ];
        assert!(writes(&files, name).iter().chain(&others).all(|reply| reply.status >= 400));
    }
    files.delete("/directories", "own").assert_error(500, "RUNTIME_ERROR", "mount point");
    files.rename("own", "/tmp/own").assert_error(500, "RUNTIME_ERROR", "mount point");
    assert_eq!(host(&daemon.path("w/own"), "test -n \"$(ls state)\"; cat config.yaml"), "max_sessions: 77\n");
}

#[test]
fn an_overlay_of_the_root_serves_all_but_proc() {
    let daemon = Daemon::start();
    let session = daemon.create(json!({ "overlays": [{ "path": "/", "persist": false }] }));
    let files = Files::of(&session);
    files.write("/var/tmp/f", "1");
    assert_eq!(session.ok("cat /var/tmp/f; echo 2 >/made-inside"), "1");
    assert_eq!(files.read("made-inside"), "2\n");
    files.download("/proc/version").assert_error(400, "INVALID_REQUEST_BODY", "outside");
}

#[test]
fn requests_have_the_sessions_identity() {
    for (unprivileged, uid_mode) in [(false, "setpriv"), (false, "userns"), (true, "userns")] {
        let daemon = Daemon::builder().unprivileged(unprivileged).start();
        let workspace = daemon.workspace(if uid_mode == "setpriv" { "chown 4242:4242 ." } else { "" });
        host(&workspace, "echo s >foreign; chown 9:9 foreign; chmod 600 foreign");
        let session = daemon.create(
            json!({ "workspace": { "path": workspace }, "uid": GUEST, "gid": GUEST, "uid_mode": uid_mode }),
        );
        let files = Files::of(&session);
        succeeds(files.upload_with("d/f", json!({ "owner": "root" }), "x"));
        assert_eq!(session.ok("echo y >>d/f; stat -c '%u:%g %a' d d/f"), "4242:4242 755\n4242:4242 644\n");
        assert_eq!(files.info("d/f")["owner"], "4242");
        files.download("foreign").assert_error(500, "RUNTIME_ERROR", "Permission denied");
        assert_eq!(files.post("/files/permissions", "d/f", json!({ "owner": "root" })).status, 500);
    }
}

#[test]
fn writes_stop_at_the_cap_and_the_session_lives() {
    let daemon = Daemon::builder().args(["--upper-max-bytes", "8MiB"]).start();
    let mebibytes = |count: usize| vec![b'x'; count << 20];
    for persist in [true, false] {
        let session = daemon
            .create(json!({ "overlays": [{ "path": daemon.workspace("echo old >f"), "persist": persist }] }));
        let files = Files::of(&session);
        files.write("/tmp/free", mebibytes(9));
        files.write("first", mebibytes(3));
        let grow =
            files.post("/files/replace", "first", json!({ "old": "x".repeat(64), "new": "y".repeat(192) }));
        for reply in [files.upload("f", mebibytes(6)), files.rename("/tmp/free", "g"), grow] {
            reply.assert_error(413, "LIMIT_EXCEEDED", "8388608");
        }

        // Each of these would fit alone.
        let uploads = ["p", "q"].map(|name| files.begin_upload(name, &mebibytes(3)));
        let mut statuses = std::thread::scope(|scope| {
            uploads.map(|upload| scope.spawn(|| upload.finish_upload())).map(|thread| thread.join().unwrap())
        });
        statuses.sort();
        assert_eq!(statuses[1], "413");
        eventually("both have ended", || requests_in_progress(&daemon) == 0);
        assert_eq!(session.ok("rm -f first p q; ls -A; cat f"), "f\nold\n");
        files.write("again", mebibytes(7));
        assert_eq!(session.get("").json(200)["status"], "active");
    }
}
