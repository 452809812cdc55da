//! git in a workspace whose repository lies partly outside it.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::STRANGER;
use crate::support::{Daemon, host};

const GIT: &str = "git -c user.name=t -c user.email=t@example.org -c protocol.file.allow=always";

/// Holds `main`, with the subdirectory `pkg` and the submodule `sub`, and its linked worktree `linked`.
fn repositories(daemon: &Daemon) -> PathBuf {
    daemon.workspace(&format!(
        "git init -q library; {GIT} -C library commit -q --allow-empty -m first
        git init -q main; cd main; mkdir pkg; echo 1 | tee top >pkg/old; git add .
        {GIT} submodule -q add ../library sub; {GIT} commit -qm first; git worktree add -q ../linked"
    ))
}

fn files_of(directory: &Path) -> String {
    host(directory, "find . -type f | sort | xargs sha1sum")
}

#[test]
fn a_repository_can_be_cloned_with_hard_links() {
    let daemon = Daemon::start();
    let main = repositories(&daemon).join("main");
    for persist in [true, false] {
        let session = daemon.create(json!({ "workspace": { "path": main, "persist": persist } }));
        assert_eq!(session.ok("git clone -q . copy && cat copy/top"), "1\n");
        session.ok("git clone -q --no-hardlinks . apart");
        session.checkpoint();
        session.ok("git clone -q apart second");
    }
}

#[test]
fn git_works_in_a_subdirectory_a_linked_worktree_and_a_submodule() {
    for unprivileged in [false, true] {
        let daemon = Daemon::builder().unprivileged(unprivileged).start();
        let all = repositories(&daemon);
        let before = files_of(&all);
        for workspace in ["main/pkg", "linked", "linked/pkg", "main/sub"] {
            let session = daemon.session_on(&all.join(workspace));
            assert_eq!(session.ok("echo 2 >a; git add a; git status --short"), "A  a\n", "{workspace}");
            assert_eq!(session.ok(&format!("{GIT} commit -qm second; git rev-list --count HEAD")), "2\n");
            assert_eq!(session.changes(), ["added a"]);
            session.checkpoint();
            session.ok("git status");
            assert_eq!(daemon.session_on(&all.join(workspace)).ok("git rev-list --count HEAD"), "1\n");
        }
        assert_eq!(files_of(&all), before);
    }
}

#[test]
fn a_git_directory_in_overlays_is_committed() {
    let daemon = Daemon::start();
    let main = repositories(&daemon).join("main");
    let session =
        daemon.create(json!({ "overlays": [{ "path": main.join("pkg") }, { "path": main.join(".git") }] }));
    session.ok(&format!("echo 2 >a; git add a; {GIT} commit -qam second"));
    session.commit();
    assert_eq!(host(&main, "git status --short; git show --format=%s --name-status"), "second\n\nA\tpkg/a\n");
}

#[test]
fn a_linked_worktree_of_another_owner_works_with_map_owner() {
    let daemon = Daemon::start();
    let workspace = json!({ "path": repositories(&daemon).join("linked"), "map_owner": true });
    let session = daemon.create(json!({ "workspace": workspace, "uid": STRANGER }));
    assert_eq!(session.ok("echo 2 >a; git add a; git status --short"), "A  a\n");
}

#[test]
fn a_repository_that_is_hidden_or_not_the_workspaces_stays_out_of_sight() {
    let daemon = Daemon::builder().args(["--allowed-workspaces", "{dir}/allowed"]).start();
    let outside = repositories(&daemon);
    let allowed = daemon.path("allowed");
    std::fs::rename(repositories(&daemon), &allowed).unwrap();
    let is_out_of_sight = |body, repository: &Path| {
        daemon.create(body).fails(&format!("test -e {}/main/.git/HEAD", repository.display()));
    };

    host(&outside, &format!("git -C main worktree add -q {}/theirs", allowed.display()));
    is_out_of_sight(json!({ "workspace": { "path": allowed.join("theirs") } }), &outside);
    let hide = [allowed.join("main")];
    is_out_of_sight(json!({ "workspace": { "path": allowed.join("main/pkg") }, "hide": hide }), &allowed);
    // Nothing in that repository points back.
    for target in [".git", ".git/worktrees/linked"] {
        host(&allowed, &format!("mkdir -p claimant; echo 'gitdir: ../main/{target}' >claimant/.git"));
        is_out_of_sight(json!({ "workspace": { "path": allowed.join("claimant") } }), &allowed);
    }
    host(&allowed, "mkdir fifo; mkfifo fifo/.git");
    daemon.session_on(&allowed.join("fifo")).ok("true");
}
