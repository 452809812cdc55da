//! The subcommands that call a running daemon.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::Stdio;

use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::User;
use crate::support::{Daemon, eventually};

/// A user whose `$S` is the start of a session's id.
fn with_session(daemon: &Daemon, setup: &str) -> User {
    let mut user = User::of(daemon, setup);
    user.env.push(("S", user.ok("execctl create")[..8].into()));
    user
}

#[test]
fn sessions_are_created_listed_and_removed() {
    let daemon = Daemon::builder().env("EXECD_ACCESS_TOKEN", "secret").start();
    let user = with_session(&daemon, r"mkdir $'odd\e[2J'");
    let created = user.json("execctl create --json --no-net --idle-timeout 2h --retain 60 odd*");
    assert_eq!((&created["share_net"], &created["idle_timeout_seconds"]), (&json!(false), &json!(7200)));
    let table = user.ok("execctl ls");
    let lines: Vec<_> = table.lines().collect();
    assert!(lines.len() == 3 && lines[2].ends_with(r"project/odd\u{1b}[2J"), "{table}");
    assert_eq!(lines[0].find("WORKSPACE"), lines[2].find('/'), "{table}");

    user.fails("execctl rm ''", 1, "id is empty");
    user.fails("execctl rm nothing $(execctl ls -q)", 1, "there is no session nothing");
    assert_eq!(user.json("execctl ls --json")["sessions"], json!([]));
    assert_eq!(user.json("execctl ls -a --json")["sessions"][0]["status"], "destroyed");
    assert_eq!(user.ok("execctl rm --purge $(execctl ls -aq); execctl ls -aq"), "");
    user.fails("execctl ls --token wrong", 1, "refuses this token");
    assert!(!user.ok("execctl ls --help").contains("secret"));
}

#[test]
fn an_ambiguous_id_is_refused() {
    let daemon = Daemon::start();
    let user = User::of(&daemon, "");
    let mut initials = std::collections::HashSet::new();
    let shared = std::iter::repeat_with(|| user.ok("execctl create")[..1].to_owned())
        .find(|initial| !initials.insert(initial.clone()))
        .unwrap();
    user.fails(&format!("execctl rm {shared}"), 1, "2 sessions start with");
}

#[test]
fn run_is_exact_and_keeps_the_shell() {
    let daemon = Daemon::start();
    let user = with_session(&daemon, "mkdir sub; head -c 300000 /dev/urandom >random");
    user.ok("execctl run $S -- cat random | cmp - random");
    assert_eq!(user.fails("execctl run $S -c 'echo out; echo err >&2; exit 3'", 3, "err").stdout, "out\n");
    assert_eq!(user.ok("execctl run $S -c 'echo 1; echo 2 >&2; echo 3' 2>&1"), "1\n2\n3\n");
    assert_eq!(user.ok("execctl run $S -- echo '$HOME;  *'"), "$HOME;  *\n");
    assert_eq!(
        user.ok("echo in | execctl run $S -i -e A=b --cwd sub -c 'cat; echo $A ${PWD##*/}'"),
        "in\nb sub\n"
    );
    assert_eq!(user.ok("execctl run $S -- export 'B=c d'; execctl run $S -- printenv B"), "c d\n");
    assert_eq!(user.json("execctl run $S --json -- true | tail -1")["type"], "execution_complete");
    user.fails("execctl run $S --timeout 1 -- sleep 600", 124, "timed out");
    user.fails("execctl run $S -i -- cat <random", 125, "as text");
}

#[test]
fn interrupting_run_stops_the_command() {
    let daemon = Daemon::start();
    let user = with_session(&daemon, "");
    let mut command = user.command("", "exec execctl run $S -c 'sh -c \"echo \\$\\$; exec sleep 600\"'");
    let (mut child, mut pid) = (command.stdout(Stdio::piped()).spawn().unwrap(), String::new());
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut pid).unwrap();
    let is_running = || user.run(&format!("execctl run $S -- test -d /proc/{pid}")).code == 0;
    assert!(is_running());
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    child.wait().unwrap();
    eventually("the command is gone", || !is_running());
}

#[test]
fn changes_are_listed_exported_and_committed() {
    let daemon = Daemon::start();
    let user = with_session(&daemon, "echo old >a; echo old >b; cp -a . ../copy");
    user.ok(r"execctl run $S -c 'printf \\033new\\r\\n >a; echo new >b'");
    assert_eq!(user.ok("execctl changes $S"), "  modified  a  6 B\n  modified  b  4 B\n2 modified.\n");
    assert_eq!(user.json("execctl changes --json $S")["changes"][1]["path"], "b");
    assert_eq!(user.ok("execctl diff $S | git -C ../copy apply 2>/dev/null; cat ../copy/a"), "\x1bnew\r\n");
    assert!(user.ok("execctl diff $S --tar -o ../layer; tar tzf ../layer").ends_with("a\nb\n"));

    user.fails("echo theirs >b; execctl commit $S", 1, "conflict  b");
    assert_eq!(user.json("execctl commit $S --json || true"), json!({ "conflicts": ["b"] }));
    assert_eq!(user.ok("execctl commit $S a; cat b"), "Committed: 1 modified.\ntheirs\n");
    assert_eq!(user.ok("execctl commit $S --strategy overwrite --reset >&2; cat b"), "new\n");
    assert_eq!(user.ok("execctl changes $S"), "No changes.\n");
}

#[test]
fn sessions_branch() {
    let daemon = Daemon::start();
    let mut user = with_session(&daemon, "");
    user.fails("execctl rollback $S", 1, "has no checkpoint");
    user.env.push(("FIRST", user.ok("execctl run $S -- touch 1; execctl checkpoint $S")[..8].into()));
    user.ok("execctl run $S -- touch 2; execctl checkpoint $S; execctl run $S -- touch 3");
    let listed = |fork: &str| user.ok(&format!("for F in $({fork}); do execctl run $F -c 'echo *'; done"));
    assert_eq!(listed("execctl fork $S -n 2"), "1 2 3\n1 2 3\n");
    assert_eq!(listed("execctl fork $S $FIRST"), "1\n");
    assert_eq!(listed("execctl rollback $S >&2; echo $S"), "1 2\n");
    assert_eq!(listed("execctl rollback $S $FIRST >&2; echo $S"), "1\n");
    assert_eq!(user.ok("execctl checkpoint $S -d $FIRST >&2; execctl checkpoint $S -l").lines().count(), 2);
    user.fails("execctl rollback $S $FIRST", 1, "there is no checkpoint");
    assert_eq!(listed("execctl reset $S >&2; echo $S"), "*\n");
}

#[test]
fn a_tree_is_copied_in_and_out() {
    let daemon = Daemon::start();
    let setup = "mkdir -p ../tree/{empty,'a b&c'}; cd ../tree; head -c 3000000 /dev/urandom >'a b&c/é+%'
        echo true >tool; chmod 755 tool; touch nothing; ln -s tool link";
    let user = with_session(&daemon, setup);
    let report = user.json("execctl cp --json ../tree $S:");
    assert_eq!(report, json!({ "files": 3, "bytes": 3_000_005, "skipped": ["../tree/link"] }));
    user.ok("execctl run $S -- tree/tool; execctl cp $S:tree ../back; diff -r -x link ../tree ../back; ../back/tool");
    user.ok(
        "execctl cp ../tree/tool $S:new/name; execctl cp $S:new/name ../back; cmp ../tree/tool ../back/name",
    );
    user.ok("mkdir ../flat; execctl cp $S:tree/. ../flat; diff -r -x link ../tree ../flat");
    user.fails("execctl cp $S:missing ../back/tool", 1, "missing");
    user.fails("execctl cp a b", 1, "SESSION:PATH");
    assert_eq!(user.ok("cat ../back/tool; ls -A"), "true\n");
}

#[test]
fn doctor_asks_the_daemon_if_there_is_one() {
    let daemon = Daemon::builder().args(["--allow-commit=false"]).start();
    let user = User::of(&daemon, "");
    assert!(user.ok("execctl doctor").contains("lacks  Commit\n         Turn allow_commit on"));

    // Ours for the length of the test, and not listening.
    let closed = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&closed, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = SocketAddrV4::try_from(getsockname(&closed).unwrap()).unwrap().port();
    user.fails(&format!("execctl doctor --url 127.0.0.1:{port}"), 1, "no daemon listens");
    assert!(user.ok(&format!("EXECD_URL= EXECD_PORT={port} execctl doctor")).starts_with("This host"));
}

#[test]
fn completions_complete() {
    let user = User::new(false, "");
    let complete = "COMP_WORDS=(execctl ch); COMP_CWORD=1; _execctl execctl ch execctl; echo ${COMPREPLY[*]}";
    assert_eq!(user.ok(&format!(". <(execctl completions bash); {complete}")), "changes checkpoint\n");
    assert!(user.ok("execctl completions zsh").starts_with("#compdef execctl"));
}
