//! Stops and pauses hold against a workload that does not cooperate.

use serde_json::{Value, json};

use crate::support::{Daemon, Fault, Session, each_identity, eventually};

fn stop_when_sleeping(session: &Session, code: &str, sleepers: usize) {
    let mut events = session.start(json!({ "code": code }));
    let run = events.next().unwrap();
    eventually("all of them sleep", || {
        session.run("pgrep -cfx 'sleep 301'").stdout() == format!("{sleepers}\n")
    });
    session.delete(&format!("/runs/{}", run["text"].as_str().unwrap())).json(200);
    assert_eq!(events.finish().last()["reason"], "interrupted");
}

#[test]
fn a_stop_reaches_processes_that_have_replaced_their_tag() {
    let escapes = [
        "(ulimit -Sx 5; sleep 301) &",
        "(ulimit -x 5; trap '' TERM; sleep 301; :) &",
        "(ulimit -Sx unlimited; sleep 301 &);",
        "(ulimit -Sx 5; setsid -f sleep 301);",
        "(ulimit -Sx unlimited; setsid sleep 301; :) &",
        "( (ulimit -Sx 2000000000; sleep 301); :) &",
        "ulimit -Sx 7; sleep 301",
    ];
    each_identity(|daemon, uid_mode| {
        let session =
            daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "uid_mode": uid_mode }));
        stop_when_sleeping(&session, &escapes.join(" "), escapes.len());
        assert_eq!(session.run("pgrep -a sleep").stdout(), "");
    });
}

#[test]
fn a_timeout_reaches_them_too() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let code = "(ulimit -Sx 5; touch started; sleep 301)";
    assert_eq!(
        session.start(json!({ "code": code, "timeout_seconds": 1 })).finish().last()["reason"],
        "timeout"
    );
    assert_eq!(session.run("ls; pgrep -a sleep").stdout(), "started\n");
}

#[test]
fn a_stop_spares_what_other_runs_have_started() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    // Start times have a resolution of 10 ms.
    session.ok("(ulimit -Sx 5; sleep 302) & (ulimit -Sx 5; setsid -f sleep 302); sleep .02");
    // These start their processes only while the run that is stopped is in progress.
    let wait = "until test -e go; do sleep .01; done";
    session.ok(&format!("({wait}; setsid -f sleep 302; (ulimit -Sx 5; sleep 302); :) &"));
    let mut events = session.start(json!({ "code": "touch began; sleep 301" }));
    let run = events.next().unwrap();
    eventually("it has begun", || session.run("test -e began").exit_code() == 0);
    session.background("touch go; (ulimit -Sx 5; sleep 302 &); sleep 302");
    let count = || session.run("pgrep -cfx 'sleep 302'").stdout();
    eventually("all of them sleep", || count() == "6\n");
    session.delete(&format!("/runs/{}", run["text"].as_str().unwrap())).json(200);
    events.finish();
    assert_eq!(count(), "6\n");
}

/// Has a timer send it SIGCONT every 20 ms, with a handler since a timer stops if its signal is ignored.
/// At the end it prints the longest time for which it did not run.
const SELF_WAKER: &str = r#"python3 -c 'import ctypes, os, signal, struct, time
signal.signal(signal.SIGCONT, lambda *_: None)
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
assert libc.timer_create(1, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer)) == 0
assert libc.timer_settime(timer, 0, struct.pack("4l", 0, 20_000_000, 0, 20_000_000), None) == 0
longest, last = 0, time.monotonic()
open("/tmp/ready", "w")
while not os.path.exists("/tmp/done"):
    time.sleep(.005)
    now = time.monotonic()
    longest, last = max(longest, now - last), now
print(longest)' >/tmp/longest &"#;

fn a_commit_pauses_a_process_that_wakes_itself(daemon: &Daemon, limits: Value) {
    let session = daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "limits": limits }));
    session.ok(&format!("touch f; {SELF_WAKER} until test -e /tmp/ready; do sleep .01; done"));
    let delay = Fault::inject(daemon, "renameat2", "delay_enter=700ms", 1);
    session.commit();
    delay.end();
    let longest: f64 =
        session.ok("sleep .02; touch /tmp/done; wait; cat /tmp/longest").trim().parse().unwrap();
    assert!(longest >= 0.7, "it ran during the commit, and never paused for more than {longest} s");
    session.delete("").json(200);
}

#[test]
fn a_pause_holds_against_a_sigcont_timer() {
    for unprivileged in [false, true] {
        let daemon = Daemon::builder().unprivileged(unprivileged).start();
        a_commit_pauses_a_process_that_wakes_itself(&daemon, json!({}));
    }
}

#[test]
fn a_session_with_limits_is_paused_by_its_cgroup() {
    let daemon = Daemon::builder().args(["--pool-size", "0"]).start();
    let limits = json!({ "pids": 50 });
    a_commit_pauses_a_process_that_wakes_itself(&daemon, limits.clone());

    let session = daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "limits": limits }));
    assert!(daemon.session_cgroups().contains("0::"), "THIS TEST NEEDS cgroup2");
    session.ok("trap 'touch /tmp/signalled' CONT; touch f; sleep 300 &");
    session.commit();
    let checkpoint = session.checkpoint();
    session.fails("test -e /tmp/signalled");
    session.roll_back(&checkpoint);
    assert_eq!(session.run("ls; pgrep sleep").stdout(), "f\n");
    session.delete("").json(200);
}

#[test]
fn frozen_processes_end_with_the_daemon() {
    let mut daemon = Daemon::builder().args(["--pool-size", "0"]).start();
    let session =
        daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "limits": { "pids": 50 } }));
    session.ok("touch f; sleep 300 & until pgrep sleep; do :; done");
    let sleeper = std::path::PathBuf::from(format!("/proc/{}", daemon.descendants_named("sleep")[0]));
    let kill = Fault::inject(&daemon, "renameat2", "signal=KILL", 1);
    assert_eq!(daemon.try_post(&format!("{}/commit", session.url), json!({})), None);
    kill.end();
    daemon.signal(rustix::process::Signal::KILL);
    eventually("the job is gone", || !sleeper.exists());
    // This removes the cgroups.
    daemon.builder.clone().start();
}
