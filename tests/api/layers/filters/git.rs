//! `git=true`, with git itself as the judge.

use std::path::Path;

use serde_json::json;

use super::{GIT_COMMIT, changes, commit, save};
use crate::support::{Daemon, Session, eventually, host};

/// Stages everything in a copy of the session's index, and prints the tree's id.
pub const STAGED_TREE: &str =
    "(cp \"$(git rev-parse --git-path index)\" /tmp/index; export GIT_INDEX_FILE=/tmp/index
    git add -A . 2>/dev/null && git write-tree)";

/// The id of the tree that the patch makes of a fresh clone, when it is applied in `directory` there.
#[track_caller]
pub fn tree_from_patch(session: &Session, query: &str, repository: &Path, directory: &str) -> String {
    let patch = save(session, &format!("format=patch&{query}"));
    let apply = format!(
        "rm -rf clone; git clone -q {} clone; cd clone/{directory}
        git apply --index --allow-empty --whitespace=nowarn {}; git write-tree",
        repository.display(),
        patch.display()
    );
    host(&session.daemon.path(""), &apply)
}

#[test]
fn the_patch_has_what_git_would_stage_and_needs_no_git() {
    let daemon = Daemon::builder().prelude("mount --bind /bin/false \"$(command -v git)\"").start();
    let (session, workspace) = daemon.session(&format!(
        r"git init -q; printf '\xef\xbb\xbf__pycache__/\r\n\r\n*.log\r\n' >.gitignore; mkdir __pycache__ logs
        echo 1 | tee m.py touched private __pycache__/m.pyc logs/{{kept,gone}}.log; git add -A; git add -f logs; {GIT_COMMIT}
        echo 1 | tee untracked untracked.gone"
    ));
    session.fails("git --version");
    session.ok(
        "echo 2 | tee m.py __pycache__/m.pyc logs/{kept,new}.log untracked; rm logs/gone.log untracked.gone; touch touched
        chmod 600 private; mkdir -p empty .venv/lib; echo '*' >.venv/.gitignore; touch .venv/lib/x .git/new; mkfifo pipe",
    );
    let expected = ["deleted logs/gone.log", "modified logs/kept.log", "modified m.py", "added untracked"];
    assert_eq!(changes(&session, "git=true"), expected);
    assert_eq!(changes(&session, "git=true&exclude=logs"), expected[2..]);
    let names = host(&workspace, &format!("tar tzf {} | xargs", save(&session, "git=true").display()));
    assert_eq!(names, "logs/.wh.gone.log logs/ logs/kept.log m.py untracked\n");
    let from_patch = tree_from_patch(&session, "git=true", &workspace, "");

    assert_eq!(commit(&session, "git=true"), [1, 2, 1]);
    assert!(changes(&session, "git=true").is_empty());
    assert!(session.changes().contains(&"modified __pycache__/m.pyc".into()));
    assert_eq!(host(&workspace, "rm untracked.gone; git add -A; git write-tree"), from_patch);
}

#[test]
fn a_forks_patch_leaves_out_the_preparation_and_the_tests_droppings() {
    let daemon = Daemon::start();
    let (parent, _) = daemon.session(&format!(
        "git init -q; echo '*.pyc' >.gitignore; echo 1 | tee a b; git add -A; {GIT_COMMIT}"
    ));
    parent.ok("mkdir venv; echo 1 | tee venv/{x,y} notes; git clone -q . vendored");
    let fork = parent.fork(json!({})).remove(0);
    fork.ok(&format!(
        "echo 2 | tee a notes a.pyc wanted.pyc vendored/a; git add -f wanted.pyc; git rm -q b; {GIT_COMMIT}"
    ));
    let query = "since=fork&git=true";
    assert_eq!(changes(&fork, query), ["modified a", "deleted b", "modified notes", "added wanted.pyc"]);
    let patch = fork.get(&format!("/diff?format=patch&{query}")).text();
    assert!(patch.starts_with("# skipped vendored: another repository\ndiff --git a/a b/a\n"), "{patch}");
}

#[test]
fn a_repository_may_begin_above_the_workspace_or_below_it() {
    let daemon = Daemon::start();
    let outer = daemon.workspace(&format!(
        "git init -q repo; cd repo; mkdir pkg; echo /pkg/out >.gitignore; echo secret >.git/info/exclude
        echo 1 | tee top pkg/{{a,b}}; git add -A; {GIT_COMMIT}; git worktree add -q ../linked"
    ));
    let repository = outer.join("repo");
    let edit = "echo 2 | tee a out secret new; rm b";
    let expected = host(
        &daemon.workspace(""),
        &format!(
            "cp -a {}/. .; cd pkg; ({edit}) >/dev/null; git add -A; git write-tree",
            repository.display()
        ),
    );
    for (workspace, directory) in
        [("repo/pkg", "repo/pkg"), ("linked", "linked/pkg"), ("linked/pkg", "linked/pkg"), ("", "linked/pkg")]
    {
        let session = daemon.session_on(&outer.join(workspace));
        let directory = outer.join(directory);
        session.ok(&format!("cd {}; {edit}", directory.display()));
        let query = format!("git=true&path={}", directory.display());
        assert_eq!(changes(&session, &query), ["modified a", "deleted b", "added new"], "{workspace}");
        assert_eq!(tree_from_patch(&session, &query, &repository, "pkg"), expected, "{workspace}");
    }
}

#[test]
fn a_git_directory_in_an_overlay_of_its_own_gives_the_index_and_is_not_committed() {
    let daemon = Daemon::start();
    let repository = daemon.workspace(&format!(
        "git init -q; mkdir pkg; echo '*.log' >.gitignore; touch pkg/a; git add -A; {GIT_COMMIT}"
    ));
    let overlays = ["pkg", ".git"].map(|name| json!({ "path": repository.join(name), "persist": true }));
    let session = daemon.create(json!({ "overlays": overlays }));
    session.ok("touch a; git status");
    assert!(changes(&session, &format!("path={}/.git", repository.display())).is_empty());
    session.ok("touch {a,b}.log; git add -f a.log");
    assert_eq!(commit(&session, "git=true"), [1, 0, 0]);
    assert_eq!(host(&repository, "git status --short --ignored"), "!! pkg/a.log\n");
}

#[test]
fn a_session_cannot_point_the_daemon_at_another_repository() {
    let daemon = Daemon::start();
    let other = daemon.workspace("git init -q");
    let (session, _) = daemon.session("");
    session.ok(&format!("echo gitdir: {}/.git >.git", other.display()));
    session.get("/changes?git=true").assert_error(400, "INVALID_REQUEST_BODY", "no git repository");
    session.ok("rm .git; git init -q; echo damaged >.git/index");
    session.get("/changes?git=true").assert_error(409, "LAYER_REFUSED", "index");
}

#[test]
fn line_endings_and_modes_are_staged_as_git_stages_them() {
    let daemon = Daemon::start();
    let setups = [
        "git init -q",
        "git init -q --object-format=sha256; git config index.version 4",
        "git init -q; git config core.autocrlf input; git config core.fileMode false; git config core.splitIndex true",
    ];
    for setup in setups {
        let (session, workspace) = daemon.session(&format!(
            r"{setup}; mkdir d; printf 'a\r\nb\r\n' >old.auto; git -c core.autocrlf=false add -A
            printf '*.bat eol=crlf\n*.auto text=auto\n*.raw binary\n' >.gitattributes; echo 'b.bat -text' >d/.gitattributes
            printf 'a\r\nb\r\n' | tee {{a,same,gone}}.bat d/b.bat a.auto a.raw plain; printf '\0\r\n' >nul.auto
            touch mode assumed; git add -A 2>/dev/null; {GIT_COMMIT}; git update-index --assume-unchanged assumed"
        ));
        session.ok(r"printf 'c\r\n' | tee -a a.bat new.bat d/b.bat {a,old,nul,new}.auto a.raw plain assumed
            printf 'a\nb\n' >same.bat; rm gone.bat; chmod +x mode");
        assert!(!changes(&session, "git=true").contains(&"modified same.bat".into()));
        assert_eq!(tree_from_patch(&session, "git=true", &workspace, ""), session.ok(STAGED_TREE), "{setup}");
    }
}

#[test]
fn a_conversion_that_needs_a_program_is_named() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("git init -q; echo '*.bin filter=lfs' >.git/info/attributes");
    session.ok("echo 1 >a.bin");
    let patch = session.get("/diff?format=patch&git=true").text();
    assert!(patch.starts_with("# skipped a.bin: the conversion for its `filter` attribute\n"), "{patch}");
}

#[test]
fn what_an_earlier_commit_added_can_be_edited_and_deleted() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("git init -q");
    session.ok("mkdir d; echo 1 | tee moved edited replaced d/f");
    assert_eq!(commit(&session, "git=true"), [4, 0, 0]);
    session.ok("mv moved new; rm -r d replaced; mkdir replaced; echo 2 | tee edited replaced/f");
    assert_eq!(commit(&session, "git=true"), [2, 1, 3]);
    assert_eq!(host(&workspace, "ls -d * */* | xargs"), "edited new replaced replaced/f\n");
}

#[test]
fn a_flag_in_the_index_does_not_hide_a_committed_edit() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session(&format!("git init -q; echo 1 >a; git add a; {GIT_COMMIT}"));
    session.ok(&format!("echo 2 >a; git add a; {GIT_COMMIT}; git update-index --skip-worktree a"));
    assert_eq!(changes(&session, "git=true"), ["modified a"]);
}

#[test]
fn a_sessions_rules_cannot_keep_the_daemon_busy() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("git init -q");
    let nested = "**/".repeat(9) + "b";
    session.get(&format!("/changes?exclude={nested}")).assert_error(400, "INVALID_REQUEST_BODY", "`**/`");
    for file in [".gitignore", ".gitattributes", ".git/info/exclude"] {
        session.ok(&format!("echo '{nested} text' >{file}"));
        session.get("/changes?git=true").assert_error(409, "LAYER_REFUSED", "`**/`");
        session.ok(&format!("rm {file}"));
    }

    // Matching these would take hours.
    session.ok("seq -f '*.x%g' 200000 >.gitignore; seq 20000 | xargs touch");
    let cpu_ticks =
        || host(Path::new("/"), &format!("cut -d' ' -f14 /proc/{}/stat", daemon.pid())).trim().parse();
    let before: u64 = cpu_ticks().unwrap();
    std::thread::scope(|scope| {
        let comparing = scope.spawn(|| session.get("/changes?git=true").status);
        eventually("it is comparing", || cpu_ticks().unwrap() > before + 50);
        session.delete("?purge=true").json(200);
        assert_eq!(comparing.join().unwrap(), 409);
    });
}
