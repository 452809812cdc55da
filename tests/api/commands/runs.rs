//! `/command`: how a command starts, ends and is remembered.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Daemon, HostDaemon, Route, Shell, UNPRIVILEGED, eventually, host};

fn status(daemon: &Daemon, id: &str) -> Value {
    daemon.get(&format!("/command/status/{id}")).json(200)
}

fn finished(daemon: &Daemon, id: &str) -> Value {
    eventually("the command has finished", || status(daemon, id)["running"] == false);
    status(daemon, id)
}

#[test]
fn a_stream_is_init_then_output_then_one_outcome() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Command);
    let run = runner.run("echo out; echo err >&2");
    let id = run.texts("init")[0];
    assert!(id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit()), "{id}");
    assert_eq!((&run.0[0]["type"], &run.0[1]["type"]), (&json!("init"), &json!("ping")));
    assert_eq!((run.texts("stdout"), run.texts("stderr")), (vec!["out\n"], vec!["err\n"]));
    assert!(run.last()["exit_code"] == 0 && run.last()["execution_time"].is_u64(), "{run:?}");
    assert_eq!(status(&daemon, id)["content"], "echo out; echo err >&2");

    for (code, exit_code, cause) in [("exit 3", 3, "exit status 3"), ("kill -9 $$", -1, "signal: killed")] {
        let run = runner.run(code);
        let error = json!({
            "ename": "CommandExecError", "evalue": exit_code.to_string(), "traceback": [cause], "exit_code": exit_code,
        });
        assert_eq!(run.last()["error"], error);
        let status = status(&daemon, run.texts("init")[0]);
        assert_eq!((&status["exit_code"], &status["error"]), (&json!(exit_code), &json!(cause)));
    }
}

#[test]
fn argv_is_literal_and_is_found_on_the_commands_own_path() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Command);
    runner.ok(r#"printf '#!/bin/sh\nprintf "[%%s]" "$@"' >tool; chmod +x tool"#);
    for (name, path) in [("./tool", json!("/none")), ("tool", json!(runner.directory))] {
        let run = runner.start(json!({ "argv": [name, "$HOME *", ""], "envs": { "PATH": path } })).finish();
        assert_eq!(run.stdout(), "[$HOME *][]");
    }
    for (name, background) in [("tool", false), ("./none", true)] {
        let run = runner
            .start(json!({ "argv": [name], "envs": { "PATH": ".:" }, "background": background }))
            .finish();
        let error = &run.last()["error"];
        assert!(error["evalue"].as_str().unwrap().contains(name) && error["exit_code"].is_null(), "{error}");
        assert_eq!(status(&daemon, run.texts("init")[0])["error"], error["evalue"]);
    }
}

#[test]
fn bad_requests_are_refused_before_any_event() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Command);
    let refused = [
        (json!({ "command": null }), "exactly one"),
        (json!({ "argv": ["true"] }), "exactly one"),
        (json!({ "command": "" }), "empty"),
        (json!({ "command": "touch ran\0" }), "NUL"),
        (json!({ "command": null, "argv": [] }), "no program"),
        (json!({ "command": null, "argv": ["touch", "ran\0"] }), "NUL"),
        (json!({ "timeout": -1 }), "timeout"),
        (json!({ "gid": 1 }), "uid is required"),
        (json!({ "uid": u32::MAX }), "uid"),
        (json!({ "cwd": "$NO_SUCH/x" }), "NO_SUCH"),
        (json!({ "cwd": "/etc/passwd" }), "not a directory"),
        (json!({ "cwd": daemon.path("state"), "uid": UNPRIVILEGED }), "Permission denied"),
        (json!({ "envs": { "A=B": "1" } }), "A=B"),
        (json!({ "envs": { "BIG": "x".repeat(200_000) } }), "128 KiB"),
    ];
    for (mut body, cause) in refused {
        body.as_object_mut().unwrap().entry("command").or_insert("touch ran".into());
        runner.post(body).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    assert_eq!(daemon.get("/command").json(200), json!({ "commands": [] }));
    daemon.delete("/command").assert_error(400, "MISSING_QUERY", "id");
    daemon.delete("/command?id=none").assert_error(500, "RUNTIME_ERROR", "none");
    daemon.get("/command/status/none").assert_error(404, "INVALID_REQUEST_BODY", "none");
    daemon.get("/command/none/logs").assert_error(400, "INVALID_REQUEST_BODY", "none");
    let id = runner.start(json!({ "command": "ls", "timeout": u64::MAX })).finish().texts("init").concat();
    daemon.get(&format!("/command/{id}/logs")).assert_error(400, "INVALID_REQUEST_BODY", "background");
    daemon.delete(&format!("/command?id={id}")).assert_error(500, "RUNTIME_ERROR", "not running");
}

#[test]
fn variables_come_from_envs_then_the_file_then_the_daemon() {
    let builder = Daemon::builder().env("EXECD_ACCESS_TOKEN", "s3cret").env("EXECD_ENVS", "{dir}/vars");
    let daemon = builder.env("A", "daemon").env("B", "daemon").env("C", "daemon").start_with(Shell::Bash);
    let (runner, file) = (daemon.runner(Route::Command), daemon.path("vars"));
    fs::write(&file, "\u{feff}A=file\r\n\r\nB=file:$C\r\nLEAK=$EXECD_ACCESS_TOKEN\r\n").unwrap();
    for runner in [&runner, &daemon.runner(Route::Session)] {
        let run =
            runner.start(json!({ "command": "echo $A $B $C $EXECD_ENVS", "envs": { "A": "envs" } })).finish();
        assert_eq!(run.stdout(), format!("envs file:daemon daemon {}\n", file.display()));
        assert!(!runner.ok("env; cat /proc/$$/environ").contains("s3cret"));
        for (cwd, expected) in [("~", daemon.path("home")), ("/${PLACE}/$SUB", "/usr/lib".into())] {
            let body = json!({ "command": "pwd", "cwd": cwd, "envs": { "PLACE": "usr", "SUB": "lib" } });
            assert_eq!(runner.start(body).finish().stdout(), format!("{}\n", expected.display()));
        }
    }
    // No state of the file may stop the command that would repair it.
    for damage in ["printf 'A=%0200000d' 0 >vars", "truncate -s 1G vars", "mkfifo vars", "mkdir vars"] {
        host(&daemon.path(""), &format!("rm vars; {damage}"));
        assert_eq!(runner.ok("echo $A"), "daemon\n", "{damage}");
    }
}

#[test]
fn a_child_inherits_none_of_the_daemons_process_state() {
    let prelude = "mount -t tmpfs shm /dev/shm; trap '' INT HUP; ulimit -Sn 777; exec 33</dev/null";
    let daemon = HostDaemon(Daemon::builder().prelude(prelude).start());
    let commands = daemon.runner(Route::Command);
    let signals = commands.start(json!({ "argv": ["grep", "^Sig[BI]", "/proc/self/status"] })).finish();
    assert_eq!(signals.stdout(), "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    for runner in [commands, daemon.runner(Route::Session)] {
        assert_eq!(runner.ok("ulimit -Sn; trap -p INT HUP PIPE; ls /proc/self/fd | xargs"), "777\n0 1 2 3\n");
    }
}

#[test]
fn a_uid_brings_its_accounts_groups_and_home() {
    let prelude = "echo 'tester:x:4321:4322::/none:/bin/sh' | cat /etc/passwd - >passwd; mount --bind passwd /etc/passwd
        echo 'extra:x:4323:tester' | cat /etc/group - >group; mount --bind group /etc/group";
    let daemon =
        HostDaemon(Daemon::builder().prelude(prelude).env("USER", "root").env("LOGNAME", "root").start());
    let cases = [
        (json!(4321), json!(null), "4321 4322 4323 /none tester tester"),
        (json!(4321), json!(7), "4321 7 4322 4323 /none tester tester"),
        (json!(UNPRIVILEGED), json!(null), "54321 54321 /"),
    ];
    for (uid, gid, ids) in cases {
        let code = "echo $(id -u; id -G) $HOME $USER $LOGNAME >/dev/stdout; grep CapEff /proc/self/status";
        let run = daemon.stream("/command", json!({ "command": code, "uid": uid, "gid": gid })).finish();
        assert_eq!(run.stdout(), format!("{ids}\nCapEff:\t0000000000000000\n"));
    }
    let home = |uid: u32, envs: Value| {
        daemon
            .stream("/command", json!({ "command": "echo $HOME", "uid": uid, "envs": envs }))
            .finish()
            .stdout()
    };
    assert_eq!(home(4321, json!({ "HOME": "/given" })), "/given\n");
    assert_eq!(home(0, json!({})), format!("{}\n", daemon.path("home").display()));
    assert_eq!(daemon.session("").0.ok("echo still isolating"), "still isolating\n");
}

#[test]
fn nothing_needs_root_or_bubblewrap() {
    let daemon = Daemon::builder()
        .unprivileged(true)
        .args(["--isolator", "bwrap", "--bwrap-path", "/none"])
        .start_with(Shell::Dash);
    for route in [Route::Command, Route::Session] {
        let runner = daemon.runner(route);
        assert_eq!(runner.ok("id -u"), format!("{UNPRIVILEGED}\n"));
        let run = runner.start(json!({ "command": "sleep 301 & sleep 302", "timeout": 100 })).finish();
        assert_eq!((&run.last()["reason"], &*runner.sleepers()), (&json!("timeout"), ""));
    }
    let as_user = |uid| daemon.stream("/command", json!({ "command": "true", "uid": uid })).finish();
    assert_eq!(as_user(UNPRIVILEGED).exit_code(), 0);
    assert!(as_user(0).last()["error"]["evalue"].as_str().unwrap().contains("cannot switch to uid 0"));
}

#[test]
fn an_interrupt_asks_first_and_then_kills() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Command);
    let interrupt = |code: &str, waits_for_a_line: bool| {
        let mut events = runner.start(json!({ "command": code }));
        let id = events.id();
        if waits_for_a_line {
            events.next_line();
        }
        daemon.delete(&format!("/command?id={id}")).json(200);
        assert_eq!((&status(&daemon, &id)["reason"], &*runner.sleepers()), (&json!("interrupted"), ""));
        let run = events.finish();
        assert_eq!(run.last()["error"]["traceback"], json!(["signal: terminated"]));
        run.stdout()
    };
    for _ in 0..10 {
        interrupt("sleep 301 & sleep 302 | cat", false);
    }
    assert_eq!(
        interrupt("trap 'sleep .1 && echo tidied; exit' TERM; echo up; read -t 300 <> <(:)", true),
        "tidied\n"
    );
    interrupt("trap '' TERM; echo up; sleep 303", true);
}

#[test]
fn a_background_command_is_followed_by_status_and_byte_cursor() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Command);
    runner.ok("mkfifo go");
    let code = "sleep 301 & echo é; read <go; printf two >&2; exit 7";
    let run = runner.start(json!({ "command": code, "background": true })).finish();
    assert_eq!(run.0.len(), 2);
    assert!(run.last()["type"] == "execution_complete" && run.last()["exit_code"].is_null());
    let id = run.texts("init")[0];
    let running = status(&daemon, id);
    assert!(running["running"] == true && running.get("exit_code").or(running.get("finished_at")).is_none());
    let logs = |cursor: u64| {
        let reply = daemon.get(&format!("/command/{id}/logs?cursor={cursor}"));
        (reply.text(), reply.headers["EXECD-COMMANDS-TAIL-CURSOR"].to_str().unwrap().parse::<u64>().unwrap())
    };
    eventually("the first line is logged", || logs(0) == ("é\n".into(), 3));
    runner.ok("echo >go");
    assert_eq!(finished(&daemon, id)["exit_code"], 7);
    assert_eq!([logs(3), logs(99)], [("two".into(), 6), (String::new(), 99)]);
    eventually("its group is gone", || runner.sleepers().is_empty());

    let id = runner.start(json!({ "command": "sleep 302", "background": true, "timeout": 50 })).id();
    assert_eq!(finished(&daemon, &id)["error"], "signal: killed");
}

#[test]
fn only_a_job_that_ignores_sighup_outlives_a_background_command() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Command);
    runner.ok("mkfifo go");
    // The shell exits before `nohup` has been loaded.
    let code = "sleep 301 & cd . && nohup sh -c 'echo early; read x <go; echo late && touch survived' &";
    for _ in 0..5 {
        let id = runner.start(json!({ "command": code, "background": true })).id();
        assert_eq!(finished(&daemon, &id)["exit_code"], 0);
        runner.ok("timeout 50 sh -c 'echo >go'");
        eventually("the job goes on", || fs::remove_file(runner.directory.join("survived")).is_ok());
    }
    eventually("the other jobs are gone", || runner.sleepers().is_empty());

    runner.start(json!({ "command": "while :; do :; done & echo $! >pid", "background": true })).finish();
    eventually("a busy job is gone too", || {
        runner.result("test -s pid && ! grep -s ') R' /proc/$(cat pid)/stat").0 == 0
    });
}

#[test]
fn commands_are_listed_and_bounded_and_expire() {
    let daemon = Daemon::builder().args(["--max-commands", "1"]).start_with(Shell::Bash);
    let runner = daemon.runner(Route::Command);
    runner.ok("true");
    let id = runner.start(json!({ "argv": ["sleep", "300"], "background": true })).id();
    runner.post(json!({ "command": "true" })).assert_error(429, "LIMIT_EXCEEDED", "max_commands");
    let listed = |daemon: &Daemon, query: &str| {
        let reply = daemon.get(&format!("/command{query}")).json(200);
        Value::from_iter(reply["commands"].as_array().unwrap().iter().map(|status| status["content"].clone()))
    };
    let expected =
        [json!(["sleep 300", "true"]), json!(["sleep 300"]), json!(["true"]), json!(["sleep 300"])];
    assert_eq!(
        ["", "?running=true", "?running=false", "?limit=1"].map(|query| listed(&daemon, query)),
        expected
    );
    daemon.delete(&format!("/command?id={id}")).json(200);
    runner.ok("true");

    let daemon = Daemon::builder().args(["--command-retention", "100ms"]).start_with(Shell::Bash);
    for (code, background) in [("sleep 300", true), ("seq 100000", true), ("echo", false)] {
        daemon.stream("/command", json!({ "command": code, "background": background })).finish();
    }
    eventually("only the running one is left", || listed(&daemon, "") == json!(["sleep 300"]));
}

#[test]
fn shutdown_ends_commands_and_sessions() {
    let mut daemon = Daemon::builder().args(["--graceful-shutdown-timeout", "0"]).start_with(Shell::Bash);
    let mut streams = [Route::Command, Route::Session]
        .map(|route| daemon.runner(route).start(json!({ "command": "echo $$; exec sleep 300" })));
    let pids = streams.each_mut().map(|events| events.next_line());
    assert!(daemon.0.signal(Signal::TERM).success());
    for (events, pid) in streams.into_iter().zip(pids) {
        assert_eq!(events.finish().exit_code(), -1);
        assert!(fs::read(format!("/proc/{}/cmdline", pid.trim())).unwrap_or_default().is_empty());
    }
}
