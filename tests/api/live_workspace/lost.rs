//! A workspace that is removed, replaced or renamed under a session.

use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::files::client::Files;
use crate::support::{Daemon, Session, apply_layer, host, tree};

const FILL: &str = "mkdir d again; echo old | tee edited untouched deleted d/edited >again/old";
/// What the host does in the workspace, and the cause that the session then gives.
const LOSSES: [(&str, &str); 4] = [
    ("rm -r $PWD", "has been removed or renamed"),
    ("mv $PWD $PWD.old", "has been removed or renamed"),
    ("rm -r $PWD; mkdir $PWD; echo other >$PWD/untouched", "has been replaced"),
    ("rm -r $PWD; touch $PWD", "has been replaced"),
];

/// Leaves changes in a frozen layer and in the upper one. Returns the checkpoint between them.
fn edit(session: &Session) -> String {
    session.ok("cat untouched; echo new >>d/edited; mkdir new; echo frozen >new/a; touch brief");
    let checkpoint = session.checkpoint();
    session.ok("echo new >>edited; rm -r deleted again brief; mkdir again; echo upper >again/b");
    checkpoint
}

/// What get says of the loss. The list must say the same.
#[track_caller]
fn loss(session: &Session) -> Value {
    let listed = session.daemon.get("/v1/isolated/sessions?all=true").json(200);
    let is_it = |brief: &&Value| brief["session_id"] == session.created["session_id"];
    let brief = listed["sessions"].as_array().unwrap().iter().find(is_it).unwrap();
    assert_eq!(session.get("").json(200)["workspace_lost"], brief["workspace_lost"]);
    brief["workspace_lost"].clone()
}

#[track_caller]
fn assert_lost(session: &Session, workspace: &Path, cause: &str) {
    assert_eq!(loss(session), format!("the workspace {workspace:?} {cause} since the session began"));
}

fn assert_changes_can_be_had(session: &Session) {
    let expected = [
        "added again",
        "added again/b",
        "deleted brief",
        "modified d/edited",
        "deleted deleted",
        "modified edited",
        "added new",
        "added new/a",
    ];
    assert_eq!(session.changes(), expected);

    let restored = session.daemon.workspace(FILL);
    apply_layer(&session.save_diff(), &restored);
    assert_eq!(tree(&restored), "again again/b d d/edited edited new new/a untouched\n");
    let read = "cat edited d/edited new/a again/b | xargs";
    assert_eq!(host(&restored, read), "old new old new frozen upper\n");

    let patch = session.save_patch();
    assert!(std::fs::read_to_string(&patch).unwrap().starts_with("# the workspace "));
    let patched = session.daemon.workspace(&format!("git apply {patch:?}"));
    assert_eq!(host(&patched, read), "old new old new frozen upper\n");
}

#[test]
fn a_live_session_names_the_cause_and_still_gives_its_changes() {
    for unprivileged in [false, true] {
        let daemon = Daemon::builder().unprivileged(unprivileged).start();
        // With the host's /tmp, the sandbox's mount point is the workspace itself, and goes with it.
        let profiles = if unprivileged { ["strict", "balanced"] } else { ["balanced", "strict"] };
        for ((code, cause), profile) in LOSSES.into_iter().zip(profiles.into_iter().cycle()) {
            eprintln!("unprivileged: {unprivileged}, {profile}: {code}");
            let workspace = daemon.workspace(FILL);
            let session = daemon.create(json!({ "workspace": { "path": workspace }, "profile": profile }));
            let checkpoint = edit(&session);
            assert_eq!(loss(&session), Value::Null);
            host(&workspace, code);
            let existed = workspace.exists();

            assert_lost(&session, &workspace, cause);
            assert_eq!(session.get("").json(200)["status"], "active");
            let files = Files::of(&session);
            for refused in [
                session.post("/commit", json!({})),
                session.post("/checkpoints", json!({})),
                session.post("/rollback", json!({ "checkpoint_id": checkpoint })),
                session.post("/fork", json!({})),
                session.post("/fork", json!({ "checkpoint_id": checkpoint })),
                files.download("untouched"),
                files.download("brief"),
                files.download("again/old"),
                files.get("/directories/list", ".", &[]),
                files.upload("edited", "x"),
                files.delete("/files", "edited"),
            ] {
                refused.assert_error(409, "LAYER_REFUSED", cause);
            }
            assert_eq!(workspace.exists(), existed);

            assert_eq!(files.read("d/edited"), "old\nnew\n");
            assert_eq!(files.read(workspace.join("again/b").to_str().unwrap()), "upper\n");
            assert_eq!(files.info("new/a")["size"], 7);
            assert_changes_can_be_had(&session);
        }
    }
}

#[test]
fn a_retained_session_does_so_too_and_commits_when_the_workspace_is_back() {
    let mut daemon = Daemon::start();
    let lose = |(code, _): (&str, &str)| {
        let (session, workspace) = daemon.session(FILL);
        edit(&session);
        host(&workspace, code);
        (session.created, workspace)
    };
    let sessions = LOSSES.map(lose);
    daemon.signal(Signal::TERM);
    let daemon = daemon.builder.clone().start();
    for ((created, workspace), (_, cause)) in sessions.iter().zip(LOSSES) {
        let session = daemon.attach(created.clone());
        assert_lost(&session, workspace, cause);
        session.post("/commit", json!({})).assert_error(409, "LAYER_REFUSED", cause);
        assert_changes_can_be_had(&session);
    }

    let (created, workspace) = &sessions[1];
    std::fs::rename(workspace.with_extension("old"), workspace).unwrap();
    let session = daemon.attach(created.clone());
    assert_eq!(loss(&session), Value::Null);
    session.commit();
    assert_eq!(tree(workspace), "again again/b d d/edited edited new new/a untouched\n");
}

#[test]
fn every_kind_of_workspace_is_missed_and_the_others_go_on() {
    let daemon = Daemon::start();
    for (mode, persist) in [("rw", None), ("ro", None), ("overlay", Some(false))] {
        let kept = daemon.workspace("");
        let lost = daemon.workspace("touch old");
        let link = lost.with_extension("link");
        std::os::unix::fs::symlink(&lost, &link).unwrap();
        let overlays = json!([{ "path": kept }, { "path": link, "mode": mode, "persist": persist }]);
        let session = daemon.create(json!({ "overlays": overlays }));
        let by_link = Files { base: link, ..Files::of(&session) };
        if mode == "overlay" {
            by_link.write("own", "in memory");
        }
        host(&lost, "rm -r $PWD; mkdir $PWD");

        assert_lost(&session, &lost, "has been replaced");
        by_link.download("old").assert_error(409, "LAYER_REFUSED", "has been replaced");
        if mode == "overlay" {
            assert_eq!(by_link.read("own"), "in memory");
        }
        Files::of(&session).write("a", "x");
        session.commit();
        assert_eq!(tree(&kept), "a\n");
    }
}

#[test]
fn a_reset_starts_again_on_the_new_directory() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("touch old");
    host(&workspace, "rm -r $PWD; mkdir $PWD; touch $PWD/new");
    assert_lost(&session, &workspace, "has been replaced");
    session.post("/reset", json!({})).json(200);
    assert_eq!(loss(&session), Value::Null);
    assert_eq!(session.ok("ls"), "new\n");
}
