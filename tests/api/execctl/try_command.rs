//! `try` and `doctor` in scripts, with no daemon running.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::User;
use crate::support::{eventually, host};

const EDIT: &str = "-c 'echo new >added; echo more >>kept; rm gone; echo out; echo err >&2'";

/// Starts `try`, and waits for the command's first line.
fn start(user: &User, arguments: &str) -> Child {
    let mut command = user.command("", &format!("exec execctl try {arguments}"));
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert_ne!(BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 0);
    child
}

#[test]
fn only_commit_writes() {
    for unprivileged in [false, true] {
        let user = User::new(unprivileged, "echo old >kept; touch gone");
        let listing = "err\n  added     added  4 B\n  deleted   gone\n  modified  kept  9 B\n";
        let outcome = user.fails(&format!("execctl try {EDIT}"), 0, listing);
        assert_eq!((outcome.stdout, user.ok("ls; cat kept")), ("out\n".into(), "gone\nkept\nold\n".into()));
        user.fails(&format!("execctl try --commit {EDIT}"), 0, "Committed: 1 added, 1 modified, 1 deleted.");
        assert_eq!(user.ok("ls; cat kept; ls -A ~"), "added\nkept\nold\nmore\n");
        assert!(user.is_tidy());
    }
}

#[test]
fn exit_codes_pass_and_a_failure_is_committed_only_on_request() {
    let user = User::new(false, "");
    user.fails("execctl try --commit -c 'touch new; exit 3'", 3, "because the command failed");
    assert!(user.read("new").is_none());
    user.fails("execctl try --commit=always -c 'touch new; exit 3'", 3, "Committed");
    assert!(user.read("new").is_some());
    user.fails("execctl try -- no-such-program", 127, "no-such-program");
    user.fails("execctl try -c 'kill -USR1 $$'", 138, "exited with 138");
    user.fails("execctl try", 125, "give a command");
    assert_eq!(user.run("execctl try -- yes | head -1; exit ${PIPESTATUS[0]}").code, 141);
    assert!(user.is_tidy());
}

#[test]
fn bytes_arguments_and_names_stay_as_they_are() {
    let user = User::new(true, "head -c 5000000 /dev/urandom >random");
    user.ok("cat random | execctl try -- cat | cmp - random");
    assert_eq!(user.ok("echo hi | execctl try -c 'cat; cat /dev/stdin'"), "hi\n");
    user.ok("mkfifo ~/open; execctl try -- true <>~/open");
    let words = r#"printf '[%s]' 'a  b' '$(touch x)' "it's" '' '*' -e"#;
    assert_eq!(user.ok(&format!("execctl try -- {words}")), user.ok(words));
    user.fails(r"execctl try -- touch $'a\e[2J\nb'", 0, r"added     a\u{1b}[2J\nb");
}

#[test]
fn secrets_and_daemon_settings_stay_out_unless_passed() {
    let user = User::new(false, "");
    let variables = "PLAIN=1 A_TOKEN=2 B_TOKEN=3 EXECD_CONFIG=/missing EXECD_ALLOW_COMMIT=false";
    user.ok(&format!(
        "{variables} execctl try --commit -e B_TOKEN -e C=4 -c 'echo $PLAIN,$A_TOKEN,$B_TOKEN,$C,$EXECD_ACCESS_TOKEN >seen'"
    ));
    assert_eq!(user.read("seen").unwrap(), "1,,3,4,\n");
}

#[test]
fn json_has_standard_output_to_itself() {
    let user = User::new(false, "");
    let report = user.json("execctl try --json --commit -c 'echo noise; echo 1 >one; sleep 600 &'");
    assert_eq!(report["changes"], json!([{ "path": "one", "change": "added", "type": "file", "size": 2 }]));
    assert_eq!((&report["exit_code"], &report["committed"]["added"]), (&json!(0), &json!(1)));
    assert!(user.is_tidy());
}

#[test]
fn a_concurrent_edit_is_not_overwritten_and_neither_side_is_lost() {
    for unprivileged in [false, true] {
        let user = User::new(unprivileged, "echo old >file");
        let child = start(&user, "--commit -c 'echo mine >file; touch other; echo ready; cat'");
        fs::write(user.project().join("file"), "theirs").unwrap();
        let output = child.wait_with_output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(125) && said.contains("conflict  file"), "{said}");
        assert_eq!(user.ok("ls; cat file"), "file\ntheirs");

        let resume = said.lines().find_map(|line| line.split_once("discard them: ")).unwrap().1;
        user.fails(&format!("{resume} --diff"), 0, "+mine");
        user.fails(&format!("{resume} --commit"), 125, "conflict  file");
        user.ok(&format!("{resume} --commit --overwrite"));
        assert_eq!(user.ok("ls; cat file"), "file\nother\nmine\n");
        assert!(user.is_tidy());
    }
}

#[test]
fn changes_survive_a_commit_that_finds_the_disk_full() {
    let user = User::new(false, "");
    let script = r#"mount -t tmpfs -o size=64k none "$PWD"; cd "$PWD"
        execctl try --commit -c 'head -c 1000000 /dev/zero >large' 2>../said; echo $? $(ls -A)
        mount -o remount,size=4m "$PWD"; execctl try --commit --resume "$TMPDIR"/*; wc -c <large"#;
    let output = user.command("unshare --mount", script).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "125\n1000000\n", "{output:?}");
    assert!(user.read("../said").unwrap().contains("No space left") && user.is_tidy());
}

#[test]
fn resume_removes_no_directory_but_its_own() {
    let user = User::new(false, "mkdir mine; touch mine/keep");
    user.fails("execctl try --discard --resume mine", 125, "holds no changes");
    assert_eq!(user.ok("ls mine"), "keep\n");
}

#[test]
fn signals_reach_the_command_and_even_sigkill_leaves_nothing() {
    let user = User::new(false, "");
    for signal in [Signal::TERM, Signal::KILL] {
        let mut child =
            start(&user, r#"-c 'trap "exit 9" TERM; touch new; echo ready; while sleep 0.1; do :; done'"#);
        kill_process(Pid::from_child(&child), signal).unwrap();
        let status = child.wait().unwrap();
        assert_eq!(if signal == Signal::TERM { status.code() } else { status.signal() }, Some(9));
        eventually("all is gone", || user.is_tidy());
        assert!(user.read("new").is_none());
    }
}

#[test]
fn execd_is_found_on_path_or_named_as_missing() {
    let user = User::new(false, "");
    host(&user.place.path(""), "mkdir apart; mv execctl apart");
    assert_eq!(user.ok("../apart/execctl try -- echo hi"), "hi\n");
    user.fails("PATH=/nowhere ../apart/execctl try -- true", 125, "neither beside execctl nor on PATH");
}

#[test]
fn doctor_names_what_is_missing_and_the_remedy() {
    let user = User::new(true, "");
    let report = user.json("execctl doctor --local --json");
    let check = |name: &str| -> &Value {
        report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
    };
    assert!(report["ok"] == true && check("Stored changes")["ok"] == true, "{report}");
    let missing = check("Running as other users");
    assert_eq!(missing["detail"], "the daemon is not root with CAP_SYS_ADMIN; use uid_mode userns");
    assert!(missing["fix"].as_str().unwrap().contains("as root"));

    let broken = "EXECD_ISOLATOR=bwrap EXECD_BWRAP_PATH=/missing/bwrap execctl";
    let outcome = user.run(&format!("{broken} doctor --local"));
    assert!(outcome.code == 1 && outcome.stdout.contains("Install bubblewrap"), "{outcome:?}");
    user.fails(&format!("{broken} try -- true"), 125, "execctl doctor");
    assert!(user.is_tidy());
}
