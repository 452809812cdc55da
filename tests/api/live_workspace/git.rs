//! A repository's index and refs, when several sides use git at once.

use serde_json::json;

use super::conflicts::play;
use crate::support::{Daemon, each_identity, host};

/// `options` go to `git init`, and `then` runs after the first commit.
fn repository(options: &str, then: &str) -> String {
    format!(
        "git init -q -b main {options}; git config user.name t; git config user.email t@example.com
        mkdir dir; echo old | tee a b dir/a dir/ab dir/{}; git add .; git commit -qm first; {then}",
        "long".repeat(50)
    )
}

/// With a new mtime, git must cache the file's times again.
const REFRESH: &str = "touch -d @$RANDOM dir/a; git status";
/// For the host, whose user may not own the repository.
const GIT: &str = "git -c safe.directory='*'";

#[test]
fn an_index_that_was_only_refreshed_is_no_change() {
    let daemon = Daemon::start();
    let submodule =
        "git clone -q . $PWD.sub; git -c protocol.file.allow=always submodule -q add $PWD.sub sub";
    for (options, then, directory, index) in [
        ("", "", ".", ".git/index"),
        ("", "git update-index --skip-worktree b", ".", ".git/index"),
        ("", "git update-index --index-version 4", ".", ".git/index"),
        ("", "git config feature.manyFiles true; rm .git/index; git reset -q", ".", ".git/index"),
        ("--object-format=sha256", "", ".", ".git/index"),
        ("--object-format=sha256", "git update-index --index-version 4", ".", ".git/index"),
        ("", "git worktree add -q tree", "tree", ".git/worktrees/tree/index"),
        ("", submodule, "sub", ".git/modules/sub/index"),
    ] {
        let (session, workspace) = daemon.session(&repository(options, then));
        let sum = format!("md5sum {index}");
        let before = host(&workspace, &sum);
        session.ok(&format!("(cd {directory}; {REFRESH})"));
        assert_ne!(session.ok(&sum), before, "{options} {then}");
        assert_eq!(session.changes(), [""; 0], "{options} {then}");
        assert_eq!(session.get("/diff?format=patch").text(), "", "{options} {then}");
        assert!(!session.diff_names().contains(&index.into()), "{options} {then}");
        session.commit();
        assert_eq!(host(&workspace, &sum), before, "{options} {then}");

        session.ok(&format!("(cd {directory}; git update-index --chmod=+x a)"));
        assert_eq!(session.changes(), [format!("modified {index}")], "{options} {then}");
        session.post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
        assert!(session.diff_names().contains(&index.into()), "{options} {then}");
        assert_eq!(host(&workspace, &sum), session.ok(&sum), "{options} {then}");
        session.delete("").json(200);
    }
}

#[test]
fn a_malformed_index_is_just_a_file() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session(&repository("", "cp .git/index index"));
    let whole = "cp index .git/index";
    // The first changes a cached time, but not the checksum.
    let overwrite =
        |offset: u32| format!("printf '\\377' | dd of=.git/index bs=1 seek={offset} conv=notrunc");
    let damages = [
        overwrite(12),
        overwrite(7),
        overwrite(8),
        "truncate -s 70 .git/index".into(),
        ": >.git/index".into(),
    ];
    for damage in damages.into_iter().chain(["chmod 600 .git/index".into()]) {
        session.ok(&format!("{whole}; {damage}"));
        assert_eq!(session.changes(), ["modified .git/index"], "{damage}");
    }
    session.ok(&format!("{whole}; {REFRESH}; cp .git/index index; echo junk >.git/index"));
    assert_eq!(session.changes(), ["modified .git/index", "modified index"]);
    session.commit();
    assert_eq!(host(&workspace, "cat .git/index"), "junk\n");
}

#[test]
fn two_forks_that_run_git_status_both_commit() {
    each_identity(|daemon, uid_mode| {
        let workspace = daemon.workspace(&repository("", ""));
        let parent = daemon.create(json!({ "workspace": { "path": workspace }, "uid_mode": uid_mode }));
        let forks = parent.fork(json!({ "count": 2 }));
        for (fork, file) in forks.iter().zip(["a", "b"]) {
            fork.ok(&format!("echo new >{file}; touch -d @5 {file}; git status; git update-index -q --refresh --force-write-index"));
        }
        for fork in &forks {
            fork.post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
        }
        assert_eq!(host(&workspace, &format!("{GIT} status --porcelain")), " M a\n M b\n");
    });
}

#[test]
fn only_what_is_staged_makes_an_index_conflict() {
    let daemon = Daemon::start();
    let staged = |names: &str| format!("host: test \"$(git diff --cached --name-only | xargs)\" = '{names}'");
    let stage = |name: &str| format!("echo $RANDOM$RANDOM >{name}; git add {name}");
    let [a, b] = ["a", "b"].map(stage);
    let force = "git update-index -q --refresh --force-write-index";
    let refresh = format!("touch -d @7 dir/ab; {force}");
    for story in [
        format!("A: {REFRESH}\nB: {b}\nB careful\nA careful\nA commit\n{}", staged("b")),
        format!("A: {REFRESH}\nhost: {b}\nA commit\n{}", staged("b")),
        format!("A: {a}\nhost: {refresh}\nA careful\nhost: {refresh}\nA: {b}\nA careful\n{}", staged("a b")),
        format!("A: {a}\nB: {b}\nB careful\nA careful .git/index"),
        format!("A: {a}\nA careful\nA: git reset -q a\nA careful\n{}", staged("")),
        format!("B: {b}\nB careful\nA: git read-tree HEAD\nA careful .git/index\nA commit\n{}", staged("")),
        format!(
            "A: {a}\nA careful\nA checkpoint\nA: {b}\nA careful\nA rollback 0\nA careful\n{}",
            staged("a")
        ),
    ] {
        play(&daemon, "setpriv", &repository("", ""), &story);
    }
}

#[test]
fn an_index_that_was_made_from_a_later_one_is_not_taken_for_the_first() {
    let daemon = Daemon::start();
    let stage = "host: echo host >>b; git add b";
    let reset = "A: git reset -q --hard\nA commit\nhost: test -z \"$(git diff --cached --name-only)\"";
    let undo = "A: echo A >>a; git add a\nhost: git read-tree HEAD\nA careful .git/index";
    for story in [
        format!("{stage}\nA refresh\n{reset}"),
        format!("{stage}\nA refresh\n{undo}"),
        format!("{stage}\nA fork\n{reset}"),
        format!("A checkpoint\nA: {REFRESH}\n{stage}\nA rollback 0\n{undo}"),
    ] {
        play(&daemon, "setpriv", &repository("", ""), &story);
    }
}

#[test]
fn a_later_index_that_only_the_parent_saw_does_not_concern_its_fork() {
    let daemon = Daemon::start();
    let (parent, workspace) = daemon.session(&repository("", ""));
    let fork = parent.fork(json!({})).remove(0);
    fork.ok(REFRESH);
    host(&workspace, &format!("sleep .01; echo host >>b; {GIT} add b"));
    assert_eq!(parent.post("/refresh", json!({})).status, 200);
    fork.post("/commit", json!({ "strategy": "fail-on-conflict" })).json(200);
    assert_eq!(host(&workspace, &format!("{GIT} diff --cached --name-only")), "b\n");
}

/// It leaves a commit that no ref leads to, and names it in the file `lost`.
const DANGLING: &str = "git commit-tree -m lost HEAD^{tree} >lost";

#[test]
fn a_prune_conflicts_with_a_new_branch() {
    let fsck = format!("host: {GIT} fsck");
    let (prune, branch) = ("git prune", "git branch saved $(cat lost)");
    each_identity(|daemon, uid_mode| {
        for story in [
            format!("A: {prune}\nB: {branch}\nB careful\nA careful .git/objects\n{fsck}"),
            format!("A: {prune}\nB: {branch}\nA careful\nB careful .git/refs\n{fsck}"),
        ] {
            play(daemon, uid_mode, &repository("", DANGLING), &story);
        }
    });
    let daemon = Daemon::start();
    for story in [
        format!("A: {branch}\nhost: {prune}\nA careful .git/refs"),
        format!(
            "A: {branch}\nB: {prune}\nB careful\nB: echo new >a; git add a\nB careful\nA careful .git/refs"
        ),
        format!("A: {prune}\nhost: {branch}; git pack-refs --all\nA careful .git/objects\n{fsck}"),
        format!("A: {prune}\nhost: git checkout -q $(cat lost)\nA careful .git/objects\n{fsck}"),
    ] {
        play(&daemon, "setpriv", &repository("", DANGLING), &story);
    }
}

#[test]
fn refs_conflict_only_when_both_sides_change_them_in_one_repository() {
    let daemon = Daemon::start();
    let fill = repository("", "git branch old; git clone -q --no-hardlinks . other; mkdir refs; touch HEAD");
    for story in [
        "A: git branch a\nB: git tag b\nB careful\nA careful .git/refs",
        "A: git branch a\nB: git branch -D old\nB careful\nA careful .git/refs",
        "A: git pack-refs --all\nhost: git branch b\nA careful .git/packed-refs .git/refs",
        "A: git -C other branch a\nhost: git -C other branch b\nA careful other/.git/refs",
        "A: git branch a\nB: git -C other branch b\nB careful\nA careful",
        "A: git branch a\nB: echo new >b; git add b\nB careful\nA careful",
        "A: echo new >a\nB: git branch b\nB careful\nA careful",
        "A: touch refs/a\nhost: touch refs/b\nA careful",
        "A: git branch a\nhost: git branch b\nA commit\nA: git branch c\nA careful",
        "A: git commit -qm 2 --allow-empty\nA careful\nA: git gc -q --prune=now\nA careful
        A: echo new >a; git add a\nA careful\nA: git commit -qm 3\nA careful\nhost: git fsck",
    ] {
        play(&daemon, "setpriv", &fill, story);
    }
}
