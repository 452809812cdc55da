//! Init mode, as PID 1 of a new pid namespace and as a subreaper.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::{Builder, Daemon, eventually, host};

fn as_pid_1() -> Builder {
    Daemon::builder().prelude("set -- unshare --pid --kill-child --mount-proc \"$@\"")
}

fn command(daemon: &Daemon, code: &str) -> String {
    daemon.stream("/command", json!({ "command": code })).finish().stdout()
}

#[test]
fn pid_1_reaps_orphans_and_steals_no_status() {
    // The daemon cannot see this process, so only a token sets its requests apart from a session's.
    let daemon = as_pid_1().args(["--init"]).env("EXECD_ACCESS_TOKEN", "sesame").start();
    let report = daemon.get("/v1/isolated/capabilities").json(200)["hardening"].clone();
    assert_eq!([&report["init_mode"], &report["signal_shield"]], [&json!("pid1"), &json!(true)]);
    assert_eq!(command(&daemon, "echo $PPID; cat /proc/1/comm; kill -9 1"), "1\nexecd\n");
    std::thread::scope(|scope| {
        for code in 1..=4 {
            let daemon = &daemon;
            scope.spawn(move || {
                for _ in 0..25 {
                    let orphans = json!({ "command": format!("(true &); (sleep .01 &); exit {code}") });
                    assert_eq!(daemon.stream("/command", orphans).finish().exit_code(), code);
                }
                assert_eq!(daemon.session("").0.run(&format!("exit {code}")).exit_code(), code);
            });
        }
    });
    eventually("no zombie is left", || command(&daemon, "ps -eo state= | grep -c Z") == "0\n");
}

#[test]
fn the_entrypoints_end_is_the_daemons() {
    for (entrypoint, code) in [
        (&["sh", "-c", "echo out; exit 7"][..], 7),
        (&["sh", "-c", "echo out; kill -9 $$"], 137),
        (&["no-such-program"], 1),
    ] {
        let output =
            as_pid_1().args(["--init", "--"]).args(entrypoint.iter().copied()).command().output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(code == 1 || String::from_utf8_lossy(&output.stdout).lines().any(|line| line == "out"));
    }
}

#[test]
fn signals_reach_the_entrypoint_and_what_it_leaves_is_stopped() {
    let entrypoint = "for s in HUP USR1 USR2 WINCH; do trap \"echo $s >>heard\" $s; done; trap 'exit 9' TERM
        (setsid sh -c 'trap \"echo left >>heard\" TERM; echo $$ >orphan; while :; do sleep .05; done' &)
        test $(ps -o pgid= $$) = $$ && while :; do touch ready; sleep .05; done 2>/dev/null";
    let mut daemon = Daemon::builder()
        .env("EXECD_INIT", "yes")
        .args(["--init-grace", "500ms", "--", "sh", "-c", entrypoint])
        .start();
    assert_eq!(daemon.get("/v1/isolated/capabilities").json(200)["hardening"]["init_mode"], "subreaper");
    let read = |name| std::fs::read_to_string(daemon.path(name)).unwrap_or_default();
    eventually("it is ready", || daemon.path("ready").exists() && read("orphan").ends_with('\n'));
    for (count, signal) in [Signal::HUP, Signal::USR1, Signal::USR2, Signal::WINCH].into_iter().enumerate() {
        kill_process(Pid::from_raw(daemon.pid().cast_signed()).unwrap(), signal).unwrap();
        eventually("the signal is heard", || read("heard").lines().count() > count);
    }
    assert_eq!(daemon.signal(Signal::TERM).code(), Some(9));
    assert_eq!(host(&daemon.path(""), "xargs <heard"), "HUP USR1 USR2 WINCH left\n");
    host(&daemon.path(""), "! ps -o state= $(cat orphan) | grep -v Z");
}

#[test]
fn an_entrypoint_that_ignores_sigterm_is_killed() {
    let mut daemon = Daemon::builder()
        .args(["--init", "--init-grace", "200ms", "--", "sh", "-c", "trap '' TERM; touch ready; sleep 300"])
        .start();
    eventually("it is ready", || daemon.path("ready").exists());
    assert_eq!(daemon.signal(Signal::TERM).code(), Some(137));
}
