//! `map_owner`: a session edits a workspace that another uid owns.

use std::path::Path;

use serde_json::{Value, json};

use super::STRANGER;
use crate::files::client::Files;
use crate::support::{Daemon, UNPRIVILEGED, host};

const OWNERS: &str = "find . -printf '%p %U:%G\n' | LC_ALL=C sort";

fn mapped(path: &Path, uid: u32) -> Value {
    json!({ "workspace": { "path": path, "map_owner": true }, "uid": uid })
}

#[test]
fn owners_are_mapped_in_the_session_and_back_in_a_diff_and_a_commit() {
    let daemon = Daemon::start();
    for owner in ["0:0", "2000:3000"] {
        let fill = "mkdir d gone; echo old | tee a d/b gone/c same >other; chmod 700 . d";
        let path = daemon.workspace(&format!("{fill}; chown -R {owner} .; chown 77:78 other"));
        let session = daemon.create(mapped(&path, STRANGER));
        assert_eq!(session.created["workspace"]["map_owner"], true);
        assert_eq!(session.ok("stat -c %u:%g . d/b other | uniq"), format!("{STRANGER}:{STRANGER}\n77:78\n"));
        session.fails("echo new >other");
        assert_eq!(session.changes(), [""; 0]);

        session.ok("echo new >a; mv d e; rm -r gone; ln -s a link; : >>same; cp /bin/true program; chmod u+s program");
        let files = Files::of(&session);
        files.write("e/uploaded", "text");
        assert_eq!(files.read("e/b"), "old\n");
        assert_eq!(files.info("a")["owner"], STRANGER.to_string());
        assert_eq!(session.ok("stat -c %u e/uploaded"), format!("{STRANGER}\n"));
        assert!(!session.changes().contains(&"modified same".into()));
        let in_tar = format!(
            "tar --numeric-owner -tvzf {} | grep -v '[.]wh[.]' | awk '{{ print $2 }}' | sort -u",
            session.save_diff().display()
        );
        assert_eq!(host(&path, &in_tar), format!("{}\n", owner.replace(':', "/")));
        assert!(!std::fs::read_to_string(session.save_patch()).unwrap().contains("owner"));

        session
            .post("/commit", json!({ "strategy": "fail-on-conflict", "reset_upper_after": true }))
            .json(200);
        let names = [".", "./a", "./e", "./e/b", "./e/uploaded", "./link", "./other", "./program", "./same"];
        let line = |name| format!("{name} {}\n", if name == "./other" { "77:78" } else { owner });
        assert_eq!(host(&path, OWNERS), names.map(line).concat());
        assert_eq!(host(&path, "cat a; find . -perm /6000"), "new\n");
        session.ok("echo again >a");
    }
}

#[test]
fn checkpoints_and_forks_keep_the_mapping_under_any_uid() {
    let daemon = Daemon::start();
    for persist in [true, false] {
        let path = daemon.workspace("mkdir d; echo 0 >d/a");
        let mut body = mapped(&path, STRANGER);
        body["workspace"]["persist"] = persist.into();
        let session = daemon.create(body);
        session.ok("echo 1 >>d/a; touch made");
        let checkpoint = session.checkpoint();
        session.ok("echo lost >>d/a");
        session.roll_back(&checkpoint);
        session.ok("echo 2 >>d/a");
        for uid in [STRANGER, STRANGER + 1, 0] {
            let fork = session.fork(json!({ "uid": uid })).remove(0);
            assert_eq!(
                fork.ok("echo 3 >>d/a; xargs <d/a; stat -c %u . d made | uniq"),
                format!("0 1 2 3\n{uid}\n")
            );
            assert_eq!(fork.changes(), ["modified d/a", "added made"]);
            if persist && uid == STRANGER + 1 {
                assert_eq!(
                    host(
                        &path,
                        &format!(
                            "tar --numeric-owner -tvzf {} | grep -vc ' 0/0 ' || true",
                            fork.save_diff().display()
                        )
                    ),
                    "0\n"
                );
            }
        }
        session.post("/reset", json!({})).json(200);
        assert_eq!(session.ok("echo 1 >>d/a; xargs <d/a"), "0 1\n");
    }
}

#[test]
fn a_read_only_workspace_and_a_mapped_identity_can_be_mapped() {
    let daemon = Daemon::start();
    let path = daemon.workspace("echo text >a; chmod 700 .; chown -R 2000:2000 .");
    let mut body = mapped(&path, STRANGER);
    body["workspace"]["mode"] = "ro".into();
    let reader = daemon.create(body);
    assert_eq!(reader.ok("cat a"), "text\n");
    assert!(reader.fails("touch a").contains("Read-only"));

    let mut body = mapped(&path, STRANGER);
    body["uid_mode"] = "userns".into();
    let session = daemon.create(body);
    assert_eq!(session.ok("echo new | tee a >b; stat -c %u a b | uniq"), format!("{STRANGER}\n"));
    session.commit();
    assert_eq!(host(&path, OWNERS), ". 2000:2000\n./a 2000:2000\n./b 2000:2000\n");
}

#[test]
fn a_host_that_cannot_map_says_why() {
    let daemon = Daemon::builder().prelude("mkdir plain; mount -t ramfs r plain").start();
    let mut body = mapped(&daemon.path("plain"), STRANGER);
    for mode in ["overlay", "ro"] {
        body["workspace"]["mode"] = mode.into();
        daemon.try_create(body.clone()).assert_error(503, "NOT_SUPPORTED", "idmapped mount");
    }

    let daemon = Daemon::builder().unprivileged(true).start();
    let own = daemon.workspace("");
    daemon.create(mapped(&own, UNPRIVILEGED)).ok("touch a");
    host(&own, "chown 0:0 .");
    daemon.try_create(mapped(&own, UNPRIVILEGED)).assert_error(503, "NOT_SUPPORTED", "not root");
}
