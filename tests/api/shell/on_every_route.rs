//! The same cases on `/command`, `/session` and isolated runs, with bash, dash and BusyBox.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::support::{Daemon, Route, Runner, Shell, eventually};

const ALL: &[Route] = &[Route::Command, Route::Session, Route::Isolated];
const STATEFUL: &[Route] = &[Route::Session, Route::Isolated];

fn each(routes: &[Route], case: impl Fn(&Runner, Shell) + Sync) {
    std::thread::scope(|scope| {
        for shell in [Shell::Bash, Shell::Dash, Shell::BusyBox] {
            for route in routes {
                let case = &case;
                let work = move || case(&Daemon::builder().start_with(shell).runner(*route), shell);
                let thread = std::thread::Builder::new().name(format!("{shell:?} on {route:?}"));
                thread.spawn_scoped(scope, work).unwrap();
            }
        }
    });
}

#[test]
fn the_shell_is_bash_or_else_sh() {
    each(ALL, |runner, shell| {
        let name = match shell {
            Shell::Bash => "bash",
            Shell::Dash => "dash",
            Shell::BusyBox => "busybox",
        };
        runner.ok(&format!("cmp /proc/$$/exe $(which {name}) || exit"));
    });
}

#[test]
fn code_is_parsed_on_its_own() {
    each(ALL, |runner, _| {
        assert_eq!(runner.ok("cat <<END\ntext\nEND"), "text\n");
        assert_eq!(runner.ok("# note"), "");
        assert_eq!(runner.ok("echo a # note"), "a\n");
        for (broken, code, message) in [
            ("echo \"x", 2, "sh: "),
            ("if then", 2, "unexpected"),
            ("false &&", 2, "unexpected"),
            ("no-such-tool", 127, "not found"),
            ("-x", 127, "not found"),
        ] {
            let run = runner.run(broken);
            assert_eq!(run.exit_code(), code, "{broken}");
            assert!((run.stdout() + &run.texts("stderr").concat()).contains(message), "{run:?}");
            assert_eq!(runner.ok("echo ok"), "ok\n");
        }
        assert_eq!(["cat", "read x", "python3"].map(|code| runner.run(code).exit_code()), [0, 1, 0]);
        assert_eq!(
            runner.ok(&format!("{}/bin/echo $n $#", "n=$((n + 1)) # it's\n".repeat(16_000))),
            "16000 0\n"
        );
    });
}

#[test]
fn bash_gives_the_same_messages_and_options_before_and_after_its_first_code_that_is_not_plain() {
    for route in STATEFUL {
        let daemon = Daemon::builder().start_with(Shell::Bash);
        let runner = daemon.runner(*route);
        let message = |code: &str| {
            let run = runner.run(code);
            run.stdout() + &run.texts("stderr").concat()
        };
        let plain = message("true\nno-such-tool");
        assert!(plain.starts_with("bash: line 2: no-such-tool"), "{plain}");
        let probe = "echo $LINENO $-; set -x; : traced; { set +x; } 2>/dev/null\nno-such-tool";
        let first = message(probe);
        assert!(first.starts_with("1 hBc\n") && first.contains("bash: line 2: no-such-tool"), "{first}");
        assert_eq!(message("true\nno-such-tool"), plain);
        // The next shell starts from the saved state.
        runner.run("exit 1");
        assert_eq!(message(probe), first);
    }
}

#[test]
fn state_survives_runs_and_the_shells_death() {
    each(STATEFUL, |runner, _| {
        runner.ok("mkdir d; export A=1; B='x\n\"y'\\'; cd d; umask 027; set -f; unset HOME; echo kept >file");
        let probe = r#"printenv A B; echo "$B" $PWD ${HOME-unset} *; umask; cat file"#;
        let expected = format!("1\nx\n\"y' {}/d unset *\n0027\nkept\n", runner.directory.display());
        assert_eq!(runner.ok(probe), expected);
        for death in ["exit 3", "kill -9 $$", "set -e; false; echo no", "kill -9 0", "exec false"] {
            let (code, output) = runner.result(death);
            assert!(code != 0 && output.is_empty(), "`{death}` gave {code} and {output:?}");
            assert_eq!(runner.ok(probe), expected, "after {death}");
        }
        assert_eq!(runner.run("A=2; exit 3").exit_code(), 3);
        runner.ok("f() { echo f$1; }");
        assert_eq!(runner.ok("f $A"), "f2\n");
        assert_eq!(
            ["set -eu", "false", "false; echo ok"].map(|code| runner.run(code).exit_code()),
            [0, 1, 0]
        );
    });
}

#[test]
fn meddling_with_the_shell_ends_only_that_run() {
    let meddling = [
        "exec >/dev/null",
        "exec >&- 2>&- <&-",
        "exec 3>&- 7>&- 8>/dev/null 9>/dev/null",
        "break",
        "continue 2",
        "break 9",
        "return",
        "set -n",
        "set -o pipefail",
        "alias command=false",
        "read() { :; }; printf() { :; }",
        "echo ${NONE?}",
        "readonly R=1; R=2",
        "trap '' EXIT",
        "mkdir gone; cd gone; rmdir ../gone; exit",
        "umask 777",
        "set -C -f -a -u; IFS=x",
        "PATH=; TMOUT=1; readonly TMOUT",
        "ulimit -n 12",
        "ulimit -f 0",
    ];
    each(STATEFUL, |runner, _| {
        for code in meddling {
            runner.run(code);
            for _ in 0..2 {
                assert_eq!(runner.result("echo ok"), (0, "ok\n".into()), "after `{code}`");
                assert_eq!(runner.run("exit 5").exit_code(), 5, "after `{code}`");
            }
        }
    });
}

#[test]
fn an_error_in_a_subshell_ends_only_that_subshell() {
    each(ALL, |runner, _| {
        for subshell in ["(: ${NONE?})", "x=$(: ${NONE?})", "true | : $((1 / 0))"] {
            let code = format!("{subshell} || echo failed; echo once");
            let output = runner.start(json!({ "command": code, "timeout": 20_000 })).finish().stdout();
            assert!(output.ends_with("failed\nonce\n") && output.matches("once").count() == 1, "{output}");
            assert_eq!(runner.ok("echo ok"), "ok\n");
        }
    });
}

#[test]
fn tracing_shows_none_of_the_protocol() {
    each(STATEFUL, |runner, _| {
        assert_eq!(runner.ok("set -x"), "");
        let traced = runner.start(json!({ "command": "echo ok", "envs": { "A": "1" }, "cwd": "/" })).finish();
        assert_eq!(traced.stdout().trim_start_matches('+'), " echo ok\nok\n");
        assert_eq!(runner.run("exit 2").stdout().trim_start_matches('+'), " exit 2\n");
        let after = runner.ok("set +x; ls /proc/self/fd | cat; env | grep -c __execd || true");
        assert_eq!(after.trim_start_matches('+'), " set +x\n0\n1\n2\n3\n0\n");
    });
}

#[test]
fn background_jobs_outlive_their_run_and_stay_out_of_the_next() {
    each(ALL, |runner, _| {
        let job = "mkfifo go done; (read x <go; seq 100000; echo LATE; echo >done) & echo ok";
        assert_eq!(runner.ok(job), "ok\n");
        assert_eq!(runner.ok("echo >go; read x <done; echo second"), "second\n");
    });
}

#[test]
fn a_timeout_ends_all_of_its_run_and_nothing_else() {
    each(ALL, |runner, _| {
        let earlier = runner.ok("/bin/sleep 300 & echo $!");
        let stubborn =
            "/bin/sleep 301 & /usr/bin/timeout 400 /bin/sleep 302 | cat & trap '' INT TERM; /bin/sleep 303";
        for code in [stubborn, "trap '' INT TERM; while :; do :; done"] {
            let run = runner.start(json!({ "command": code, "timeout": 300 })).finish();
            assert_eq!((run.exit_code(), &run.last()["reason"]), (-1, &json!("timeout")));
            assert_eq!(runner.sleepers(), "300");
        }
        runner.ok(&format!("kill {earlier}"));
    });
}

#[test]
fn envs_and_cwd_are_text_and_envs_last_for_one_run() {
    each(ALL, |runner, _| {
        let awkward = "it's \"$(touch pwned)\"\n`x` \\ *";
        runner.start(json!({ "command": "mkdir \"$A\"", "envs": { "A": awkward } })).finish();
        runner.ok("export OLD=exported; PLAIN=plain");
        let (envs, cwd) =
            (json!({ "A": awkward, "OLD": "new", "PLAIN": "new" }), runner.directory.join(awkward));
        for ending in ["", "exit"] {
            let code = format!("printenv A OLD PLAIN; pwd; {ending}");
            let run = runner.start(json!({ "command": code, "envs": envs, "cwd": cwd })).finish();
            assert_eq!(run.stdout(), format!("{awkward}\nnew\nnew\n{}\n", cwd.display()));
            let expected = if runner.route == Route::Command { "unset\n" } else { "unset plain\nexported\n" };
            assert_eq!(
                runner.ok("echo ${A-unset} $PLAIN; printenv OLD PLAIN || find . -name pwned"),
                expected
            );
        }
        let missing = json!({ "command": "true", "cwd": "/no/such", "envs": { "A": "1" } });
        runner.post(missing).assert_error(400, "INVALID_REQUEST_BODY", "/no/such");
        assert_eq!(runner.ok("echo ${A-unset}"), "unset\n");
    });
}

#[test]
fn overlapping_runs_start_from_the_last_state_and_leave_none() {
    each(STATEFUL, |runner, _| {
        runner.ok("A=before; mkfifo go");
        let mut first = runner.start(json!({ "command": "A=first; echo waiting; read x <go" }));
        first.next_line();
        assert_eq!(runner.ok("echo $A; A=second; B=1; echo >go"), "before\n");
        assert_eq!(first.finish().exit_code(), 0);
        assert_eq!(runner.ok("echo $A ${B-unset}"), "first unset\n");
    });
}

#[test]
fn a_disconnect_interrupts_a_sessions_run() {
    each(STATEFUL, |runner, _| {
        let events = runner.start(json!({ "command": "/bin/sleep 301 & /bin/sleep 302 | cat" }));
        eventually("both sleep", || runner.sleepers() == "301 302");
        drop(events);
        eventually("the sleepers are gone", || runner.sleepers().is_empty());
        assert_eq!(runner.ok("echo ok"), "ok\n");
    });
}

#[test]
fn events_restore_the_output() {
    each(ALL, |runner, _| {
        assert_eq!(runner.run(r"printf 'a\n\nb'; sleep .1; printf c").texts("stdout"), ["a\n", "\n", "bc"]);
        let torn = r"printf '\342\202'; sleep .1; printf '\254\377'";
        assert_eq!(runner.ok(torn), "€\u{fffd}");
        let exact = runner.start(json!({ "command": torn, "encoding": "base64" })).finish();
        let pieces = exact.texts("stdout").into_iter().flat_map(|text| BASE64_STANDARD.decode(text).unwrap());
        assert_eq!(pieces.collect::<Vec<_>>(), b"\xe2\x82\xac\xff");
        let raw = runner.post(json!({ "command": "echo 'a\u{2028}b\u{2029}c\u{85}d'" })).text();
        assert!(raw.contains(r#""a\u2028b\u2029c\u0085d\n""#), "{raw}");
    });
}

#[test]
fn the_shell_setting_overrides_bash() {
    let daemon = Daemon::builder().args(["--shell", "/bin/dash"]).start_with(Shell::Bash);
    for route in ALL {
        daemon.runner(*route).ok("cmp /proc/$$/exe /bin/dash || exit");
    }
}

#[test]
fn an_isolated_sh_takes_input_runs_in_the_background_and_commits() {
    for shell in [Shell::Dash, Shell::BusyBox] {
        let daemon = Daemon::builder().start_with(shell);
        let (session, workspace) = daemon.session("mkdir d");
        let body = json!({ "code": "cd d; A=1; cat >a; echo e >&2", "stdin": "in", "separate_stderr": true });
        assert_eq!(session.start(body).finish().texts("stderr"), ["e\n"]);
        let run = session.background("echo $A; cat a; exit 7");
        eventually("it has finished", || session.get(&run).json(200)["exit_code"] == 7);
        assert_eq!(session.get(&format!("{run}/logs")).text(), "1\nin");
        session.post("/commit", json!({ "reset_upper_after": true })).json(200);
        session.ok("cp a b");
        session.commit();
        assert_eq!(std::fs::read_to_string(workspace.join("d/b")).unwrap(), "in");
    }
}

/// Code that cannot change bash's state takes a shorter way through the driver. A `$` rules that out.
#[test]
fn plain_code_gives_what_any_other_would() {
    let states = [
        "true",
        "IFS=josap; TMOUT=0.000001",
        "set -Cfu -o pipefail; shopt -s failglob nocasematch",
        "set -a",
        "set -x",
        "set -o posix",
        "exec 3>three 10>ten; umask 077",
        "trap - EXIT; trap 'echo failed' ERR",
    ];
    let codes = [
        "echo a; echo b >&2; no-such-tool",
        "ls /proc/self/fd; cat; echo c >&3",
        "env | grep -c execd_",
        "echo *.none",
        "false | true",
        "echo 'a' > /dev/stderr && false",
    ];
    let daemon = Daemon::builder().start_with(Shell::Bash);
    for (route, state) in STATEFUL.iter().flat_map(|route| states.map(|state| (*route, state))) {
        let runner = daemon.runner(route);
        runner.ok(state);
        let shell = runner.ok("{ echo $$; } 2>/dev/null");
        let seen = |code: &str| {
            let run = runner.run(code);
            let mut lines = [run.texts("stdout"), run.texts("stderr")].map(|texts| texts.join(""));
            // The parts of a pipeline are traced in any order.
            lines
                .iter_mut()
                .for_each(|text| *text = text.lines().filter(|line| !line.starts_with('+')).collect());
            (run.exit_code(), lines)
        };
        for code in codes {
            assert_eq!(seen(code), seen(&format!("{code} # $")), "`{code}` after `{state}` on {route:?}");
        }
        assert_eq!(runner.ok("{ echo $$; } 2>/dev/null"), shell, "after `{state}` on {route:?}");
    }
}

#[test]
fn a_job_left_by_plain_code_stays_out_of_later_runs() {
    each(STATEFUL, |runner, _| {
        runner.ok("mkfifo go done; echo 'read x <go; seq 100000; echo LATE >&2; echo >done' >late");
        assert_eq!(runner.ok("echo first"), "first\n");
        assert_eq!(runner.ok("sh late &"), "");
        for (code, output) in [("echo >go; cat done", "\n"), ("echo last", "last\n")] {
            let run = runner.run(code);
            assert_eq!((&*run.stdout(), run.texts("stderr")), (output, vec![]));
        }
    });
}
