//! Nothing that a run contains can hang or end its session.

use serde_json::json;

use crate::support::{Daemon, eventually};

#[test]
fn code_is_parsed_on_its_own() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    assert_eq!(session.ok("cat <<END\ntext\nEND"), "text\n");
    assert_eq!(session.ok("# note"), "");
    assert_eq!(session.ok("echo a # note"), "a\n");
    for broken in ["echo \"x", "if then", "false &&", "echo $(", "echo `", "}"] {
        assert!(session.fails(broken).contains("bash: "), "{broken}");
        assert_eq!(session.ok("echo ok $$"), "ok 2\n");
    }
    let missing = session.run("true\nno-such-tool");
    assert_eq!(
        (missing.exit_code(), &*missing.stdout()),
        (127, "bash: line 2: no-such-tool: command not found\n")
    );
}

#[test]
fn state_survives_runs_and_the_shells_death() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("mkdir d");
    session.ok(
        r#"export A=1; B=$'x\n"y'; declare -A m=([k]=v); f() { echo "f$1"; }; alias l=ls; cd d; umask 027
        shopt -s nullglob; set -o pipefail; unset LANG; echo kept >file"#,
    );
    let probe = r#"printenv A; echo "$B" ${m[k]} $PWD ${LANG-unset} none*; f 1; alias; umask; cat file; false | true; echo $?"#;
    let expected = format!("1\nx\n\"y v {}/d unset\nf1\nalias l='ls'\n0027\nkept\n1\n", workspace.display());
    assert_eq!(session.ok(probe), expected);
    for (death, code) in [
        ("exit 3", 3),
        ("kill -9 $$", 137),
        ("exec true", 0),
        ("set -e; false; echo no", 1),
        ("kill -9 0", 137),
    ] {
        let run = session.run(death);
        assert_eq!((run.exit_code(), &*run.stdout()), (code, ""), "{death}");
        assert_eq!(session.ok(probe), expected, "after {death}");
    }
    session.run("A=2; exit 1");
    assert_eq!(session.ok("echo $A"), "2\n");
}

#[test]
fn errexit_lasts_for_one_run() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    assert_eq!(
        ["set -euo pipefail", "false", "false; echo ok"].map(|code| session.run(code).exit_code()),
        [0, 1, 0]
    );
}

#[test]
fn standard_input_is_empty_unless_given() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    assert_eq!(["cat", "read x", "python3"].map(|code| session.run(code).exit_code()), [0, 1, 0]);
    let text = "é\n".repeat(100_000);
    assert_eq!(session.start(json!({ "code": "wc -c", "stdin": text })).finish().stdout(), "300000\n");
    assert_eq!(session.ok("wc -c"), "0\n");
}

#[test]
fn meddling_with_the_shell_ends_only_that_run() {
    let daemon = Daemon::start();
    let meddling = [
        "exec >/dev/null",
        "exec >&- 2>&- <&-",
        "for fd in $(seq 3 70); do eval \"exec $fd>&-\"; done",
        "break",
        "continue 2",
        "break 9",
        "return",
        "set -n",
        "set -t",
        "set -C -f -a -u; IFS=x",
        "set -o posix",
        "read() { :; }; printf() { :; }; eval() { :; }; declare() { :; }; exec() { :; }; unset() { :; }",
        "shopt -s expand_aliases; alias builtin=false command=false case=false",
        "unset $(compgen -v) 2>/dev/null; unset -f $(compgen -A function)",
        "PATH=; TMOUT=1; readonly TMOUT",
        "ulimit -n 12",
        "ulimit -f 0",
        "umask 777",
        "trap 'exit 9' ERR; trap '' EXIT",
        "rm -rf /run/* 2>/dev/null; chmod -R 0 /run 2>/dev/null; chmod 755 /run /run/execd",
        "mkdir gone; cd gone; rmdir ../gone; exit",
        "big=$(head -c 17000000 /dev/zero | tr '\\0' x)",
    ];
    for code in meddling {
        let (session, _) = daemon.session("");
        session.run(code);
        for _ in 0..2 {
            assert_eq!(session.ok("echo ok"), "ok\n", "after `{code}`");
            assert_eq!(session.run("exit 5").exit_code(), 5, "after `{code}`");
        }
    }
}

#[test]
fn tracing_shows_none_of_the_protocol() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    assert_eq!(session.ok("set -x"), "");
    assert_eq!(
        session.start(json!({ "code": "echo ok", "envs": { "A": "1" }, "cwd": "/" })).finish().stdout(),
        "++ echo ok\nok\n"
    );
    assert_eq!(session.run("exit 2").stdout(), "++ exit 2\n");
    assert_eq!(
        session.ok("set +x; ls /proc/self/fd; env | grep -c execd_ || true"),
        "++ set +x\n0\n1\n2\n3\n0\n"
    );
}

#[test]
fn an_exit_trap_is_heard() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let run = session.run("trap 'echo bye' EXIT; exit 4");
    assert_eq!((run.exit_code(), &*run.stdout()), (4, "bye\n"));
}

#[test]
fn background_jobs_outlive_their_run_and_stay_out_of_the_next() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    assert_eq!(session.ok("sleep 300 & echo ok"), "ok\n");
    session.ok("mkfifo /tmp/go /tmp/done; (read </tmp/go; seq 100000; echo LATE; echo >/tmp/done) &");
    assert_eq!(session.ok("echo >/tmp/go; read </tmp/done; pgrep -c sleep"), "1\n");
}

#[test]
fn a_timeout_ends_all_of_its_run_and_nothing_else() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.ok("A=1; sleep 300 &");
    let stubborn = [
        "trap '' INT TERM; while :; do :; done",
        "sleep 301 & (setsid env -i sh -c 'trap \"\" TERM; sleep 303' >/dev/null 2>&1 &); sleep 302 | cat",
        "kill -STOP $$",
    ];
    for code in stubborn {
        let run = session.start(json!({ "code": code, "timeout_seconds": 1 })).finish();
        assert_eq!(run.last()["reason"], "timeout");
        assert_eq!(run.last()["error"]["evalue"], "context deadline exceeded");
        assert_eq!(
            session.ok("echo $A; pgrep -a sleep | cut -d' ' -f2-; pgrep -cx bash"),
            "1\nsleep 300\n1\n",
            "{code}"
        );
    }
}

#[test]
fn an_interrupt_works_right_after_init() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    for _ in 0..20 {
        let mut events = session.start(json!({ "code": "sleep 301 & sleep 302 | cat" }));
        let init = events.next().unwrap();
        session.delete(&format!("/runs/{}", init["text"].as_str().unwrap())).json(200);
        assert_eq!(events.finish().last()["reason"], "interrupted");
        session.fails("pgrep sleep");
    }
}

#[test]
fn a_disconnect_interrupts_the_run() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.start(json!({ "code": "sleep 301 & echo started; wait" })).next_line();
    eventually("the sleeper is gone", || session.run("pgrep sleep").exit_code() == 1);
}

#[test]
fn envs_and_cwd_are_text_and_last_for_one_run() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    let awkward = "it's \"$(touch pwned)\"\n`x` \\ *";
    std::fs::create_dir(workspace.join(awkward)).unwrap();
    session.ok("export OLD=exported; PLAIN=plain");
    let envs = json!({ "A": awkward, "OLD": "new", "PLAIN": "new" });
    for ending in ["", "exit"] {
        let code = format!("printenv A OLD PLAIN; pwd; KEPT=yes{ending}; {ending}");
        let run = session.start(json!({ "code": code, "envs": envs, "cwd": awkward })).finish();
        assert_eq!(run.stdout(), format!("{awkward}\nnew\nnew\n{}/{awkward}\n", workspace.display()));
        let after = session.ok("echo ${A-unset} $PLAIN $KEPT $PWD; printenv OLD PLAIN || find . -name pwned");
        assert_eq!(after, format!("unset plain yes{ending} {}\nexported\n", workspace.display()));
    }
}

#[test]
fn bad_run_fields_are_refused_before_any_event() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let refused = [
        (json!({ "code": "touch ran", "cwd": "/no/such", "envs": { "A": "1" } }), "/no/such"),
        (json!({ "code": "touch ran", "envs": { "a b": "1" } }), "a b"),
        (json!({ "code": "touch ran", "envs": { "UID": "1" } }), "UID is read-only"),
        (json!({ "code": "touch ran\0" }), "NUL"),
        (json!({ "code": "touch ran", "timeout_seconds": -1 }), "timeout_seconds"),
        (json!({ "code": "touch ran", "encoding": "hex" }), "encoding"),
        (json!({ "code": "" }), "code"),
        (json!({}), "code"),
    ];
    for (body, cause) in refused {
        session.post("/run", body).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    assert_eq!(session.ok("ls; echo ${A-unset}"), "unset\n");
    let ignored = json!({ "code": "echo ok", "hooks": { "on_stdout": "x" }, "envs": null, "timeout_seconds": u64::MAX });
    assert_eq!(session.start(ignored).finish().stdout(), "ok\n");
}

#[test]
fn a_long_script_runs() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.ok("set -a");
    assert_eq!(session.ok(&format!("{}/bin/echo $n", "n=$((n + 1)) # it's\n".repeat(20_000))), "20000\n");
}

#[test]
fn overlapping_runs_start_from_the_last_state_and_leave_none() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    session.ok("A=before; mkfifo /tmp/go");
    let mut first = session.start(json!({ "code": "A=first; echo waiting; read </tmp/go" }));
    first.next_line();
    assert_eq!(session.ok("echo $A; A=second; B=1; echo >/tmp/go"), "before\n");
    assert_eq!(first.finish().exit_code(), 0);
    assert_eq!(session.ok("echo $A ${B-unset}"), "first unset\n");
}

#[test]
fn a_run_starts_clean_and_ends_whole() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    assert_eq!(session.ok("echo $?"), "0\n");
    session.run("f() { local PATH=/nowhere; exit 1; }; f");
    session.ok("ls; set -v");
    assert_eq!(session.ok("set +v"), " set +v\n");
    // The filter gets a bounded time to pass its lines on, which a loaded machine can miss.
    eventually("a filter's output arrives", || session.ok("exec > >(tee /tmp/log) 2>&1; echo hi") == "hi\n");
}

#[test]
fn the_run_after_an_interrupted_one_keeps_its_state() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let mut stubborn = session.start(json!({ "code": "trap 'echo stopping' TERM; echo started; while :; do sleep 1; done", "timeout_seconds": 1 }));
    // On a busy machine the kill can come before the trap.
    stubborn.find(|event| event["text"] == "stopping\n" || event["type"] == "error").unwrap();
    session.ok("A=1");
    assert_eq!(session.ok("echo $A"), "1\n");
}

#[test]
fn state_that_a_plain_command_changes_through_a_function_alias_or_trap_is_saved() {
    let daemon = Daemon::start();
    for definition in [
        "ls() { A=1; }",
        "shopt -s expand_aliases; alias ls='A=1; :'",
        "trap A=1 ERR",
        "trap - EXIT; trap A=1 ERR",
    ] {
        let (session, _) = daemon.session("");
        session.ok(definition);
        session.run("ls missing");
        session.run("kill -9 $$");
        assert_eq!(session.ok("echo $A"), "1\n", "{definition}");
    }
}
