//! Filters, labels, overrides and warnings, and what `try` shows of a repository.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;

use super::User;
use super::screen::Screen;
use crate::support::Daemon;

const REPOSITORY: &str = "git init -q; git config user.name A; git config user.email a@example.org
    mkdir pkg; echo old >pkg/a; echo old >top; echo built >.gitignore; git add -A; git commit -qm first";

#[test]
fn filters_choose_what_is_listed_exported_and_committed() {
    let daemon = Daemon::start();
    let mut user = User::of(&daemon, REPOSITORY);
    user.env.push(("S", user.ok("execctl create")[..8].into()));
    let checkpoint = user.ok("execctl run $S -c 'echo new >top'; execctl checkpoint $S");
    user.ok("execctl run $S -c 'mkdir built; touch built/x \"pkg/a&b.log\"; echo new >pkg/a'");
    let listed = |options: &str| {
        let list = user.json(&format!("execctl changes $S --json {options}"));
        let paths = list["changes"].as_array().unwrap().iter().map(|change| change["path"].as_str().unwrap());
        paths.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(listed("--git"), "pkg/a pkg/a&b.log top");
    assert_eq!(listed("--exclude 'a&*' --exclude built/"), "pkg/a top");
    assert_eq!(listed("--path ./pkg"), "a a&b.log");
    assert_eq!(listed(&format!("--since {} --git", &checkpoint[..8])), "pkg/a pkg/a&b.log");
    assert_eq!(user.ok("execctl changes $(execctl fork $S) --since fork"), "No changes.\n");
    user.fails("execctl diff $S --since nothing", 1, "there is no checkpoint nothing");
    assert_eq!(
        user.ok("execctl diff $S --git --exclude '*.log' | git apply --numstat"),
        "1\t1\tpkg/a\n1\t1\ttop\n"
    );
    user.ok("execctl commit $S --git --path pkg --exclude '*.log'");
    assert_eq!(user.ok("git status --short --ignored"), " M pkg/a\n");
}

#[test]
fn labels_and_overrides_reach_the_daemon() {
    let daemon = Daemon::start();
    let mut user = User::of(&daemon, "");
    let parent = user.ok(r"execctl create -l job=a=b --label $'note=\e[2J'");
    user.env.push(("S", parent.trim().into()));
    let forks = user.json("execctl fork $S --json -l rollout --uid 1000 --no-net --idle-timeout 1h");
    let fork = &forks["sessions"][0];
    assert_eq!(fork["labels"], json!({ "job": "a=b", "note": "\x1b[2J", "rollout": "" }));
    assert_eq!(
        json!([fork["uid"], fork["share_net"], fork["idle_timeout_seconds"]]),
        json!([1000, false, 3600])
    );
    let id = fork["session_id"].as_str().unwrap();
    assert_eq!(user.ok("execctl ls -q -l job=a=b -l rollout").trim(), id);
    assert_eq!(user.ok("execctl ls -q -l job=a"), "");
    assert!(user.ok("execctl ls").contains(r"job=a=b,note=\u{1b}[2J,rollout="));
    user.fails("execctl ls -l ''", 1, "label's key");
    assert_eq!(user.json(&format!("execctl fork {id} --json"))["sessions"][0]["share_net"], false);
    assert_eq!(user.json(&format!("execctl fork {id} --json --share-net"))["sessions"][0]["share_net"], true);
}

#[test]
fn a_mistyped_workspace_is_not_made() {
    let daemon = Daemon::start();
    let user = User::of(&daemon, "");
    user.fails("execctl create $PWD/typo", 1, "has no directory");
    user.fails("execctl create typo", 1, "cannot find");
    assert_eq!(user.ok("ls; execctl ls -q"), "");
    assert_eq!(user.ok("execctl create --mkdir new >&2; ls"), "new\n");
}

/// Answers each of `count` requests with an empty list of sessions, and returns their first lines.
fn serve(listener: &TcpListener, count: usize, header: &str) -> Vec<String> {
    let answer = |_| {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let mut head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        write!(stream, "HTTP/1.1 200 OK\r\n{header}Connection: close\r\n\r\n{{\"sessions\":[]}}").unwrap();
        head.remove(0)
    };
    (0..count).map(answer).collect()
}

#[test]
fn what_another_version_of_the_daemon_ignores_is_not_passed_over() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut user = User::new(false, "");
    user.env.push(("EXECD_URL", listener.local_addr().unwrap().to_string()));
    let server = std::thread::spawn(move || {
        serve(&listener, 1, "Execd-Ignored-Fields: ?all (did you mean any?)\r\n");
        serve(&listener, 1, "")
    });
    user.fails("execctl ls", 0, "warning: the daemon ignored ?all (did you mean any?)");
    user.fails("execctl commit --git 00000000-0000-0000-0000-000000000000", 1, "too old");
    assert!(server.join().unwrap()[0].starts_with("GET /ping"));
}

#[test]
fn try_shows_a_new_directory_as_one_line() {
    let user = User::new(false, "mkdir -p old/deep cache; touch old/deep/x; echo old >z");
    let install = "mkdir -p modules/a; for n in $(seq 40); do echo >modules/a/$n; done; touch modules.json; echo new >z";
    let outcome = user.run(&format!("execctl try -c '{install}; rm -r old'"));
    let expected = "  added     modules/  40 files, 40 B\n  added     modules.json  0 B\n  deleted   old/  1 file, 0 B\n  \
                    modified  z  4 B\n43 added, 1 modified, 3 deleted.\n";
    assert!(outcome.stderr.starts_with(expected), "{outcome:?}");
    user.fails(&format!("execctl try --all -c '{install}'"), 0, "modules/a/40");

    let mut screen = Screen::open(&user, "execctl try --color never -c 'touch cache/{1..40}; echo new >z'");
    let shown = screen.expect("for later: ");
    assert!(shown.contains("modified  cache/  40 added") && shown.contains("modified  z"), "{shown}");
    screen.press("l\r");
    screen.expect("cache/40");
    screen.expect("for later: ");
    screen.press("n\r");
    assert_eq!(screen.finish(), 0);
}

#[test]
fn try_says_which_writes_it_discarded() {
    for unprivileged in [false, true] {
        let user =
            User::new(unprivileged, "mkdir -p ../home/.cache/pip ../home/work; echo old >../home/.bashrc");
        let said = "No changes.\nWrites outside this directory were discarded: ~/.bashrc\n";
        assert_eq!(user.run("execctl try -c 'echo x >>~/.bashrc'").stderr, said);
        assert_eq!(user.run("execctl try -c 'cat ~/.bashrc; rm $(mktemp)'").stderr, "No changes.\n");
        let code = "touch ~/.cache/pip/{a,b} /tmp/left kept; echo x >>~/.bashrc";
        let report = user.json(&format!("cd ~/work; execctl try --json --commit -c '{code}'"));
        assert_eq!(report["discarded"], json!(["~/.bashrc", "~/.cache/pip", "/tmp/left"]));
        assert_eq!(user.ok("cd; cat .bashrc; find . -type f | sort"), "old\n./.bashrc\n./work/kept\n");
        assert!(user.is_tidy());
    }
}

#[test]
fn try_commits_to_git_from_a_subdirectory_and_a_linked_worktree() {
    for (unprivileged, directory, git) in
        [(false, "pkg", "../.git/"), (true, "../home/linked", "../../project/.git/")]
    {
        let user = User::new(unprivileged, &format!("{REPOSITORY}; git worktree add -q ../home/linked"));
        let run = |options: &str, code: &str| format!("cd {directory}; execctl try {options} -c '{code}'");
        let status = user.fails(&run("", "touch *; git status --short"), 0, "");
        assert_eq!((&*status.stdout, &*status.stderr), ("", "No changes.\n"));

        let commit = "echo new >b; git add b; git commit -qam second";
        user.fails(&run("", commit), 0, git);
        assert_eq!(user.ok("git log --all --format=%s"), "first\n");
        user.ok(&run("--commit --exclude .git", "git commit -q --allow-empty -m excluded"));
        user.ok(&run("--commit", commit));
        let check =
            "git fsck; git status --short; git log --format=%s; git show --format= --name-only --relative";
        assert_eq!(user.ok(&format!("cd {directory}; {check}")), "second\nfirst\nb\n");

        user.ok(&run("--commit --git --exclude c", "mkdir built; touch built/x c d"));
        assert_eq!(user.ok(&format!("cd {directory}; git status --short --ignored")), "?? d\n");
        assert!(user.is_tidy());
    }
    let user = User::new(false, "");
    assert_eq!(user.fails("execctl try --git -- echo ran", 125, "repository").stdout, "");
}

#[test]
fn a_filter_on_a_resumed_try_discards_no_kept_work() {
    let user = User::new(false, REPOSITORY);
    let mut screen = Screen::open(&user, "execctl try -c 'echo work >built'");
    screen.expect("for later: ");
    screen.press("k\r");
    screen.expect("execctl try --resume ");
    let kept = screen.expect("\n");
    assert_eq!(screen.finish(), 0);
    user.fails(&format!("execctl try --resume {} --git --commit", kept.trim()), 0, "The changes are kept");
    assert_eq!(user.ok(&format!("execctl try --resume {} --commit; cat built", kept.trim())), "work\n");
}
