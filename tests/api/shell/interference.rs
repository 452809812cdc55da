//! Runs that break their shell or outlive their end, and what a killed daemon leaves on the host.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Daemon, HostDaemon, Route, Runner, Shell, eventually, host};

const STATEFUL: [Route; 2] = [Route::Session, Route::Isolated];
const DRIVERS_BUILTINS: &str = ". alias builtin cd command declare echo enable eval exec exit export false printf \
    read return set shopt test trap true ulimit umask unset";
const DRIVERS_VARIABLES: &str = "all begin code exec flags go status undo";

/// Runs `case` with each of `shells` on both routes, all at once.
fn each(shells: &[Shell], case: impl Fn(&HostDaemon, Route) + Sync) {
    std::thread::scope(|scope| {
        for (shell, route) in shells.iter().flat_map(|shell| STATEFUL.map(|route| (*shell, route))) {
            let case = &case;
            let thread = std::thread::Builder::new().name(format!("{shell:?} on {route:?}"));
            thread.spawn_scoped(scope, move || case(&Daemon::builder().start_with(shell), route)).unwrap();
        }
    });
}

/// The exit code and output of `code`. A hang fails the test.
#[track_caller]
fn answer(runner: &Runner, code: &str) -> (i64, String) {
    let run = runner.start(json!({ "command": code, "timeout": 30_000 })).finish();
    assert!(run.last()["reason"].is_null(), "`{code}` gave {:?}", run.last());
    (run.exit_code(), run.stdout())
}

/// After each of `meddling`, plain code, other code and code with `envs` all run, in the earlier state.
fn assert_code_still_runs(daemon: &HostDaemon, route: Route, meddling: &[String]) {
    for code in meddling {
        let runner = daemon.runner(route);
        runner.ok("export A=kept");
        answer(&runner, code);
        for probe in ["/usr/bin/printenv A", "/bin/echo \"$A\"", "/usr/bin/printenv A"] {
            assert_eq!(answer(&runner, probe), (0, "kept\n".into()), "`{probe}` after `{code}`");
        }
        let body = json!({ "command": "/usr/bin/printenv B; /bin/false", "envs": { "B": "b" }, "cwd": "/" });
        let run = runner.start(body).finish();
        assert_eq!((run.exit_code(), &*run.stdout()), (1, "b\n"), "after `{code}`");
    }
}

fn for_each_builtin(template: &str) -> Vec<String> {
    DRIVERS_BUILTINS.split(' ').map(|name| template.replace("NAME", name)).collect()
}

#[test]
fn a_function_cannot_hide_a_builtin_from_the_driver() {
    let mut meddling = for_each_builtin("function NAME { :; }");
    meddling.push(meddling.join("; "));
    meddling.extend(
        [
            r#"command() { builtin command "$@"; }"#,
            r#"builtin() { command builtin "$@"; }"#,
            "builtin() { return 1; }",
            "command() { :; }; readonly -f command",
            "command() { :; }; exec() { :; }",
            "command() { :; }; exec() { :; }; exit",
            r#"builtin() { command builtin "$@"; }; exit"#,
        ]
        .map(String::from),
    );
    each(&[Shell::Bash], |daemon, route| assert_code_still_runs(daemon, route, &meddling));
}

#[test]
fn a_disabled_or_aliased_builtin_still_serves_the_driver() {
    let mut meddling = for_each_builtin("enable -n NAME");
    meddling.push(format!("enable -n {DRIVERS_BUILTINS}"));
    meddling.push(format!("shopt -s expand_aliases; alias {}", for_each_builtin("NAME=:").join(" ")));
    meddling.extend(
        ["{", "}", "!", "case", "esac"].map(|word| format!("shopt -s expand_aliases; alias '{word}=:'")),
    );
    each(&[Shell::Bash], |daemon, route| assert_code_still_runs(daemon, route, &meddling));
}

#[test]
fn options_limits_and_read_only_variables_do_not_stop_the_next_run() {
    let mut meddling: Vec<_> =
        DRIVERS_VARIABLES.split(' ').map(|name| format!("readonly __execd_{name}")).collect();
    meddling.extend(
        [
            "command() { :; }",
            "echo() { :; }; read() { :; }; cd() { :; }; true() { false; }; false() { :; }",
            "set -r",
            "set -n",
            "set -k",
            "set -o posix",
            "ulimit -n 10",
            "ulimit -n 16",
            "ulimit -x 5 || ulimit -w 5",
        ]
        .map(String::from),
    );
    each(&[Shell::Bash, Shell::Dash, Shell::BusyBox], |daemon, route| {
        assert_code_still_runs(daemon, route, &meddling)
    });
}

/// BusyBox is left out: it spins when it cannot restore a descriptor, until the run's timeout.
#[test]
fn a_limit_below_every_descriptor_of_the_driver_does_not_stop_the_next_run() {
    each(&[Shell::Bash, Shell::Dash], |daemon, route| {
        assert_code_still_runs(daemon, route, &["ulimit -n 4".into()])
    });
}

#[test]
fn a_run_that_breaks_the_shell_keeps_its_own_status_and_output() {
    each(&[Shell::Bash], |daemon, route| {
        let runner = daemon.runner(route);
        for code in ["set -r", "builtin() { :; }", "builtin() { return 1; }", "enable -n enable true"] {
            assert_eq!(answer(&runner, &format!("{code}; echo a")), (0, "a\n".into()), "{code}");
            assert_eq!(answer(&runner, &format!("{code}; (exit 3)")), (3, String::new()), "{code}");
        }
        runner.ok("command() { echo mine; }");
        assert_eq!(runner.ok("command -v ls"), "mine\n");
        assert_eq!(answer(&runner, "trap 'echo bye' EXIT; exit 4"), (4, "bye\n".into()));
    });
}

#[test]
fn code_that_the_shell_never_reached_does_not_succeed() {
    // Each trap waits for a file, so that it strikes between two runs.
    let traps = [
        "trap 'test -e armed && { rm armed; exit 0; }; :' RETURN",
        "trap 'test -e armed && { rm armed; set -n; }; :' RETURN",
        "trap 'test -e armed && { rm armed; exit 0; }; :' DEBUG",
    ];
    let daemon = HostDaemon::start();
    for (trap, code) in traps.iter().flat_map(|trap| ["touch ran", "touch ran$NONE"].map(|code| (trap, code)))
    {
        let attempt = || {
            let runner = daemon.runner(Route::Session);
            runner.ok(&format!("echo $$ >pid; {trap}"));
            runner.ok("true");
            eventually("the shell waits for its next order", || {
                host(&runner.directory, "cut -d' ' -f2 /proc/$(cat pid)/syscall") == "0x1d\n"
            });
            fs::write(runner.directory.join("armed"), "").unwrap();
            let (status, output) = answer(&runner, code);
            // If that order was to save its state, the trap struck then, and a new shell has run the code.
            (status != 0 || !runner.directory.join("ran").exists()).then_some((runner, status, output))
        };
        let (runner, status, output) = (0..10).find_map(|_| attempt()).expect("the code ran each time");
        assert!(status == 126 && output.contains("not run"), "`{code}` after `{trap}`: {status}, {output:?}");
        assert!(!runner.directory.join("ran").exists());
        assert_eq!(runner.ok("echo ok"), "ok\n");
    }
}

#[test]
fn posix_mode_and_a_low_descriptor_limit_lose_no_state() {
    each(&[Shell::Bash], |daemon, route| {
        for mode in ["set -o posix", "export POSIXLY_CORRECT=1"] {
            let runner = daemon.runner(route);
            runner.ok(&format!("export A=1; my-fn() {{ echo called; }}; {mode}"));
            let probe = "echo $A; my-fn; shopt -qo posix; echo $?; declare -p POSIXLY_CORRECT";
            let before = runner.ok(probe);
            assert!(before.starts_with("1\ncalled\n0\n"), "{before}");
            runner.ok("exit");
            assert_eq!(runner.ok(probe), before);
        }
    });
    each(&[Shell::Bash, Shell::Dash, Shell::BusyBox], |daemon, route| {
        let runner = daemon.runner(route);
        assert_eq!(runner.ok("export A=1; ulimit -n 32"), "");
        assert_eq!(runner.ok("echo $A; ulimit -n"), "1\n32\n");
        runner.ok("A=2; ulimit -n 20");
        assert_eq!(runner.ok("echo $A"), "2\n");
    });
}

#[test]
fn a_trap_fires_only_for_the_users_code() {
    each(&[Shell::Bash], |daemon, route| {
        let runner = daemon.runner(route);
        runner.ok("trap 'echo E' ERR; trap 'echo R' RETURN");
        assert_eq!(answer(&runner, "false"), (1, "E\n".into()));
        assert_eq!(answer(&runner, "false; false && true"), (1, "E\n".into()));
        assert_eq!(answer(&runner, "set -e; false; echo no"), (1, "E\n".into()));
    });
}

#[test]
fn leaving_the_directory_for_a_checkpoint_changes_nothing_that_the_user_sees() {
    let states = [
        "cd b; cd ../a",
        "cd link",
        "cd a; unset OLDPWD",
        "cd a; OLDPWD=",
        "cd a; unset PWD",
        "cd a; PWD=/tmp",
        "cd a; PWD=.",
        "cd a; mv ../a ../c",
        "cd a; readonly OLDPWD",
        "cd a; readonly PWD",
        "cd link; set -aPu",
        "cd a; cd() { :; }; test() { :; }",
        "cd a; mv ../a ../c; trap 'N=fired' ERR",
    ];
    let probe = r#"echo "$? ${PWD-unset} ${OLDPWD-unset} $- ${N-}"; trap; /bin/pwd -P; ls"#;
    let daemon = Daemon::start();
    for state in states {
        let (session, _) = daemon.session("mkdir a b; touch a/f; ln -s a link");
        session.ok(state);
        let before = session.ok(probe);
        session.ok("touch g; rm g");
        session.checkpoint();
        assert_eq!(session.ok(probe), before, "after `{state}`");
    }
}

#[test]
fn a_shell_whose_directory_is_missing_touches_no_other_and_enters_it_when_it_returns() {
    for shell in [Shell::Bash, Shell::Dash] {
        let daemon = Daemon::builder().start_with(shell);
        let (session, workspace) = daemon.session("mkdir out; touch kept");
        let out = workspace.join("out").display().to_string();
        session.ok("cd out; rmdir ../out");
        session.commit();
        session.start(json!({ "code": "true", "cwd": "/" })).finish();
        assert_eq!(session.ok("rm -rf ./*; ls; echo $PWD"), format!("{out}\n"));
        session.fails("touch stray");
        session.ok(&format!("mkdir {out}; touch {out}/new"));
        session.commit();
        assert_eq!(session.ok("ls . ..; echo $PWD"), format!(".:\nnew\n\n..:\nkept\nout\n{out}\n"));
    }
}

#[test]
fn a_timeout_on_the_host_ends_a_job_that_has_replaced_its_tag() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Session);
    let events = runner.start(json!({ "command": "(ulimit -Sx 5; exec sleep 301) & wait", "timeout": 1000 }));
    assert_eq!(events.finish().last()["reason"], "timeout");
    assert_eq!(runner.sleepers(), "");
}

fn bytes_read(pid: u32) -> u64 {
    let io = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    io.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap()
}

#[test]
fn output_that_nobody_reads_costs_the_daemon_nothing_and_blocks_no_job() {
    const WRITTEN: u64 = 4_000_000;
    for route in [Route::Command, Route::Session, Route::Isolated] {
        let daemon = HostDaemon::start();
        let runner = daemon.runner(route);
        let pipes =
            || host("/".as_ref(), &format!("find -L /proc/{}/fd -maxdepth 1 -type p | wc -l", daemon.pid()));
        let pipes = || pipes().trim().parse::<usize>().unwrap();
        runner.ok("mkfifo go done; /bin/sleep 300 & echo $! >>pids");
        let pipes_before = pipes();
        for _ in 0..8 {
            runner.ok("/bin/sleep 300 & echo $! >>pids");
        }
        runner.ok(&format!("(read x <go; head -c {WRITTEN} /dev/zero; echo $? >done) &"));
        eventually("the daemon holds none of their pipes", || pipes() <= pipes_before);
        let read_before = bytes_read(daemon.pid());
        assert_eq!(runner.ok("echo >go; cat done"), "0\n", "{route:?}");
        let read = bytes_read(daemon.pid()) - read_before;
        assert!(read < WRITTEN / 2, "the daemon read {read} bytes on {route:?}");
        runner.ok("kill $(cat pids)");
    }
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn no_host_process_outlives_a_killed_daemon() {
    // A job, one that has left its session and parent, and a shell that has lost the daemon's mark.
    let code = "trap '' HUP TERM; sleep 300 & echo $! >>pids; (setsid env -i sleep 300 & echo $! >>pids)
        ulimit -x 5; setsid sleep 300 & echo $! >>pids; echo $$ >>pids; wait";
    let bystander = HostDaemon::start();
    let other = bystander.runner(Route::Command).ok("sleep 300 & echo $!");
    for unprivileged in [false, true] {
        let mut daemon = Daemon::builder().unprivileged(unprivileged).start_with(Shell::Bash);
        let directory = daemon.workspace("touch pids");
        let _foreground = daemon.stream("/command", json!({ "command": code, "cwd": directory }));
        daemon.stream("/command", json!({ "command": code, "cwd": directory, "background": true })).finish();
        let created = daemon.post("/session", json!({ "cwd": directory })).json(200);
        let url = format!("/session/{}/run", created["session_id"].as_str().unwrap());
        let _run = daemon.stream(&url, json!({ "command": code }));
        let _client = daemon.terminal(json!({ "command": code, "cwd": directory })).open("");
        let pids = || fs::read_to_string(directory.join("pids")).unwrap();
        eventually("all have started", || pids().lines().count() == 16);
        assert!(pids().lines().all(is_alive));
        daemon.0.signal(Signal::KILL);
        eventually("all have ended", || !pids().lines().any(is_alive));
    }
    assert!(is_alive(other.trim()));
    bystander.runner(Route::Command).ok(&format!("kill {other}"));
}

#[test]
fn a_job_of_a_finished_command_outlives_an_orderly_exit() {
    let mut daemon = HostDaemon::start();
    let job = daemon.runner(Route::Command).ok("sleep 300 >/dev/null 2>&1 & echo $!");
    let namespace = fs::read_link(format!("/proc/{}/ns/mnt", daemon.pid())).unwrap();
    let watchdogs = || {
        let all = host("/".as_ref(), "pgrep -x execd-watchdog || true");
        all.lines()
            .filter(|pid| fs::read_link(format!("/proc/{pid}/ns/mnt")).is_ok_and(|own| own == namespace))
            .count()
    };
    eventually("it has one watchdog", || watchdogs() == 1);
    daemon.0.signal(Signal::TERM);
    eventually("the watchdog has gone", || watchdogs() == 0);
    assert!(is_alive(job.trim()));
    host("/".as_ref(), &format!("kill {job}"));
}
