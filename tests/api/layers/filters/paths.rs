//! `since`, `path` and `exclude`, and what all filters refuse.

use rustix::process::Signal;
use serde_json::json;

use super::{changes, commit, save};
use crate::support::{Daemon, RENAME, each_identity, host, tree};

#[test]
fn path_and_exclude_choose_the_same_in_changes_diff_and_commit() {
    each_identity(|daemon, uid_mode| {
        let workspace =
            daemon.workspace("mkdir -p p/old p/mixed; echo 1 | tee top p/a p/old/x p/mixed/{x,x.log}");
        let session = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        session.ok(
            "echo 2 >top; cd p; rm -r old mixed; mkdir -p n/out out; echo 2 | tee a {b,keep}.log {n/,}out/x",
        );
        let query = format!("path={}/p/&exclude=*.log&exclude=!keep.log&exclude=/out/", workspace.display());
        let expected = [
            "modified a",
            "added keep.log",
            "deleted mixed/x",
            "added n",
            "added n/out",
            "added n/out/x",
            "deleted old",
            "deleted old/x",
        ];
        assert_eq!(changes(&session, &query), expected);
        let names = host(&workspace, &format!("tar tzf {} | xargs", save(&session, &query).display()));
        assert_eq!(names, "mixed/.wh.x .wh.old a keep.log n/ n/out/ n/out/x\n");
        let patch = save(&session, &format!("{query}&format=patch"));
        let names = host(&workspace, &format!("git apply --numstat {} | cut -f3 | xargs", patch.display()));
        assert_eq!(names, "a keep.log mixed/x n/out/x old/x\n");

        assert_eq!(commit(&session, &query), [4, 1, 3]);
        assert_eq!(tree(&workspace), "p p/a p/keep.log p/mixed p/mixed/x.log p/n p/n/out p/n/out/x top\n");
        let rest = [
            "added p/b.log",
            "deleted p/mixed",
            "deleted p/mixed/x.log",
            "added p/out",
            "added p/out/x",
            "modified top",
        ];
        assert_eq!(session.changes(), rest);
        commit(&session, "");
        assert!(session.changes().is_empty());
    });
}

#[test]
fn since_gives_what_came_after_a_checkpoint_or_the_fork() {
    let mut daemon = Daemon::start();
    let (parent, workspace) = daemon.session("echo 0 | tee a b");
    parent.ok("mkdir venv; touch venv/{x,y}; echo 1 >a");
    let prepared = parent.checkpoint();
    assert_eq!(changes(&parent, "since=fork"), parent.changes());
    let fork = parent.fork(json!({})).remove(0);
    fork.ok("echo 0 >a; rm venv/y");
    let expected = ["modified a", "deleted venv/y"];
    assert_eq!(changes(&fork, "since=fork"), expected);
    assert!(fork.get("/diff?since=fork&format=patch").text().contains("\n-1\n+0\n"));

    parent.ok("rm b");
    assert_eq!(changes(&parent, &format!("since={prepared}")), ["deleted b"]);
    parent.post("/reset", json!({})).json(200);
    let undone = ["modified a", "deleted venv", "deleted venv/x", "deleted venv/y"];
    assert_eq!(changes(&parent, &format!("since={prepared}")), undone);
    parent.delete("").json(200);

    // So many layers are merged with the one that the fork began on.
    for round in 0..17 {
        fork.ok(&format!("echo {round} >b"));
        fork.delete(&format!("/checkpoints/{}", fork.checkpoint())).json(200);
    }
    let created = fork.created.clone();
    daemon.signal(Signal::KILL);
    let daemon = daemon.builder.clone().start();
    assert_eq!(changes(&daemon.attach(created), "since=fork&exclude=b"), expected);
    assert_eq!(tree(&workspace), "a b\n");
}

#[test]
fn since_sees_the_checkpoints_files_deep_in_the_workspaces_directories() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("mkdir -p a/b/c; echo 0 >a/b/c/old");
    session.ok("echo 1 | tee a/b/c/{old,new}");
    let query = format!("since={}", session.checkpoint());
    session.ok("echo 0 >a/b/c/old; echo 2 >a/b/c/new");
    assert_eq!(changes(&session, &query), ["modified a/b/c/new", "modified a/b/c/old"]);
}

#[test]
fn a_filtered_commit_keeps_what_it_leaves_out() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("mkdir src d type; echo 1 | tee src/x d/{a,keep} type/keep");
    session.ok(&format!("mkdir out; {RENAME} src out/src; rm -r d; mkdir -m 700 d"));
    assert_eq!(commit(&session, "exclude=out&exclude=keep"), [0, 1, 3]);
    assert_eq!(tree(&workspace), "d d/keep type type/keep\n");
    assert_eq!(session.ok("cat out/src/x"), "1\n");

    session.ok("rm -r type; touch type");
    session.post("/commit?exclude=keep", json!({})).assert_error(409, "LAYER_REFUSED", "\"type\"");
    let path = format!("/commit?path={}/out", workspace.display());
    assert_eq!(session.post(&path, json!({ "paths": ["other"] })).json(200)["added"], 0);
    assert_eq!(tree(&workspace), "d d/keep type type/keep\n");
    session.post(&path, json!({ "paths": ["src"] })).json(200);
    assert_eq!(tree(&workspace), "d d/keep out out/src out/src/x type type/keep\n");

    host(&workspace, "echo host >out/src/x");
    session.ok("echo session >out/src/x");
    let refusal = session.post(&path, json!({ "strategy": "fail-on-conflict" })).json(409);
    assert_eq!(refusal["conflicts"], json!(["src/x"]));
    session.commit();
    assert_eq!(tree(&workspace), "d out out/src out/src/x type\n");
}

#[test]
fn a_directory_that_is_left_out_is_not_walked() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("git init -q; echo node_modules >.git/info/exclude; mkdir src");
    // Any walk that goes in refuses a tree this deep.
    session.ok("mkdir node_modules; python3 -c 'import os\nos.chdir(\"node_modules\")\nfor _ in range(6010): os.mkdir(\"d\"); os.chdir(\"d\")'");
    assert_ne!(session.get("/changes").status, 200);
    let path = format!("path={}/src", workspace.display());
    for (round, query) in ["exclude=node_modules", "git=true", &path].into_iter().enumerate() {
        session.ok(&format!("echo new >src/{round}"));
        assert_eq!(changes(&session, query).len(), 1);
        save(&session, query);
        save(&session, &format!("{query}&format=patch"));
        assert_eq!(commit(&session, query), [1, 0, 0]);
    }
    session.delete("").json(200);
}

#[test]
fn touched_files_count_in_neither_changes_nor_commit() {
    let daemon = Daemon::start();
    for query in ["", "exclude=other"] {
        let (session, _) = daemon.session("echo 1 | tee a b");
        session.ok("touch a b");
        assert!(changes(&session, query).is_empty());
        assert_eq!(commit(&session, query), [0, 0, 0]);
    }
}

#[test]
fn a_bad_filter_is_named_and_changes_nothing() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("touch file; ln -s . link");
    session.ok("touch new");
    let path = |rest: &str| format!("path={}/{rest}", workspace.display());
    let faults = [
        ("exclude=a%5Bb".into(), "\"a[b\""),
        ("exclude=a%0Ab".into(), "line break"),
        (vec!["exclude=a"; 1001].join("&"), "1000"),
        ("git=yes".into(), "true or false"),
        ("git=true".into(), "no git repository"),
        ("path=/elsewhere".into(), "/elsewhere"),
        (path("missing"), "missing"),
        (path("file"), "not a directory"),
        (path("link"), "symlink"),
        (path("../other"), "`..`"),
        (path("a%00"), "NUL"),
    ];
    for (query, cause) in faults {
        for route in ["changes?", "diff?", "diff?format=patch&"] {
            session.get(&format!("/{route}{query}")).assert_error(400, "INVALID_REQUEST_BODY", cause);
        }
        session.post(&format!("/commit?{query}"), json!({})).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    session.get("/changes?since=nothing").assert_error(404, "CHECKPOINT_NOT_FOUND", "nothing");
    session.get("/diff?since=nothing").assert_error(404, "CHECKPOINT_NOT_FOUND", "nothing");
    session.post("/commit?since=fork", json!({})).assert_error(400, "INVALID_REQUEST_BODY", "since");
    let reset = json!({ "reset_upper_after": true });
    session.post("/commit?exclude=a", reset).assert_error(400, "INVALID_REQUEST_BODY", "reset_upper_after");
    assert_eq!(tree(&workspace), "file link\n");

    std::fs::remove_dir_all(&workspace).unwrap();
    session.get("/changes?exclude=a").assert_error(409, "LAYER_REFUSED", "without filters");
}

#[test]
fn a_later_commit_leaves_alone_a_file_that_the_session_only_touched() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("echo 1 | tee a b");
    session.ok("touch a; echo 2 >b");
    assert_eq!(commit(&session, "exclude=z"), [0, 1, 0]);
    host(&workspace, "echo user >a");
    assert_eq!(commit(&session, "exclude=z"), [0, 0, 0]);
    session.commit();
    assert_eq!(host(&workspace, "cat a b"), "user\n2\n");
}
