//! Slow, vanished and returning clients of `/command` and `/session`.

use std::fmt::Write;

use serde_json::json;

use crate::support::{Daemon, Events, HostDaemon, Route, Shell, Transcript, eventually};

fn resume(daemon: &Daemon, id: &str, after: &str) -> Events {
    Events::from(daemon.open("GET", &format!("/command/{id}/events?after={after}"), &[], b""))
}

fn numbers(last: u32) -> String {
    (1..=last).fold(String::new(), |mut text, number| writeln!(text, "{number}").map(|()| text).unwrap())
}

/// Waits until `pid` has stopped writing.
fn wait_until_blocked(pid: &str) {
    let (mut last, mut unchanged) = (String::new(), 0);
    eventually("the writer blocks", || {
        let now = std::fs::read_to_string(format!("/proc/{}/io", pid.trim())).unwrap();
        unchanged = if std::mem::replace(&mut last, now) == last { unchanged + 1 } else { 0 };
        unchanged == 30
    });
}

#[test]
fn a_stream_resumes_from_any_event_without_loss_or_repeats() {
    let daemon = HostDaemon::start();
    let code = "seq 30000 & seq 20000 >&2; wait; printf 'tail'; exit 3";
    let mut events = daemon.stream("/command", json!({ "command": code }));
    let (id, mut random, mut heard) = (events.id(), fastrand::Rng::with_seed(4), Transcript(Vec::new()));
    loop {
        heard.0.extend(events.take(random.usize(2..6000)));
        match heard.last()["event_id"].as_str().unwrap() {
            "end" => break,
            after => events = resume(&daemon, &id, after),
        }
    }
    assert!(heard.stdout() == numbers(30000) + "tail" && heard.texts("stderr").concat() == numbers(20000));
    assert_eq!((heard.exit_code(), heard.texts("init").len()), (3, 0));

    let whole = resume(&daemon, &id, "").finish();
    assert!(whole.texts("init") == [&id] && whole.stdout() == heard.stdout());
    let url = format!("/command/{id}/events");
    assert_eq!(daemon.get(&format!("{url}?after=end")).status, 204);
    for foreign in ["7", "x-y", "99999999-0"] {
        daemon.get(&format!("{url}?after={foreign}")).assert_error(400, "INVALID_REQUEST_BODY", foreign);
    }
    daemon.get("/command/none/events").assert_error(404, "INVALID_REQUEST_BODY", "none");
}

#[test]
fn a_carriage_return_ends_a_commands_line() {
    let code = r"printf '1%%\r2%%\r'; printf 'a\r'; printf '\n\nb\r\nc'";
    let kept = ["1%\r", "2%\r", "a\r\n", "\n", "b\r\n", "c"];
    for (endings, expected) in [("keep", kept), ("strip", ["1%", "2%", "a", "\n", "b", "c"])] {
        let daemon = Daemon::builder().args(["--line-endings", endings]).start_with(Shell::Bash);
        let run = daemon.stream("/command", json!({ "command": code })).finish();
        assert_eq!(run.texts("stdout"), expected);
        let after = run.0.iter().find(|event| event["text"] == expected[2]).unwrap()["event_id"].as_str();
        assert_eq!(
            resume(&daemon, run.texts("init")[0], after.unwrap()).finish().texts("stdout"),
            expected[3..]
        );
    }
}

#[test]
fn progress_and_prompts_arrive_while_the_program_waits() {
    let daemon = Daemon::builder().args(["--line-endings", "strip"]).start_with(Shell::Bash);
    for route in [Route::Command, Route::Session, Route::Isolated] {
        let runner = daemon.runner(route);
        runner.ok("mkfifo go");
        let mut events = runner.start(json!({ "command": r"printf '10%%\r20%%\r'; read <go" }));
        assert_eq!([events.next_line(), events.next_line()], ["10%", "20%"]);
        runner.ok("echo >go");
        assert_eq!(events.finish().exit_code(), 0);

        // The prompt ends inside a character.
        let code = r"printf 'Go on? \342\202'; read <go; printf '\254\r\n\377\n\342'";
        let mut events = runner.start(json!({ "command": code, "encoding": "utf-8" }));
        assert_eq!(events.next_line(), "Go on? ");
        runner.ok("echo >go");
        assert_eq!(events.finish().stdout(), "€\r\n\u{fffd}\n\u{fffd}");
    }
}

#[test]
fn a_standard_sse_client_resumes_by_its_header() {
    let daemon = HostDaemon::start();
    let id = daemon.stream("/command", json!({ "command": "echo a; echo b", "background": true })).id();
    // A client can name only an event that the command has already written.
    assert_eq!(resume(&daemon, &id, "").next_line(), "a\n");
    let url = format!("/command/{id}/events?sse=standard&after=0-0");
    let text = daemon.request("GET", &url, &[("Last-Event-ID", "2-0")], b"").text();
    let frames: Vec<_> = text.split_terminator("\n\n").filter(|frame| !frame.contains("ping")).collect();
    assert!(frames[0].starts_with("id: 4-0\ndata: {") && frames[0].contains(r#""b\n""#), "{text}");
    assert!(frames[1].starts_with("id: end\ndata: {") && frames.len() == 2, "{text}");
}

#[test]
fn a_command_outlives_its_client_and_lost_output_is_admitted() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Command);
    runner.ok("mkfifo go");
    let id = runner.start(json!({ "command": "read <go; head -c 30000000 /dev/zero; echo last" })).id();
    runner.ok("echo >go");
    eventually("it has finished", || {
        daemon.get(&format!("/command/status/{id}")).json(200)["exit_code"] == 0
    });
    daemon.get(&format!("/command/{id}/events")).assert_error(410, "OUTPUT_EXPIRED", "no longer kept");
    assert_eq!(resume(&daemon, &id, "30000000-0").finish().stdout(), "last\n");
}

#[test]
fn a_dead_connection_does_not_stall_the_one_that_replaces_it() {
    let daemon = HostDaemon::start();
    let code = "echo $$; exec head -c 50000000 < <(yes $(printf %09999d 0))";
    let mut stalled = daemon.stream("/command", json!({ "command": code }));
    let (id, pid) = (stalled.id(), stalled.next_line());
    wait_until_blocked(&pid);
    let rest = resume(&daemon, &id, &format!("{}-0", pid.len())).finish();
    assert_eq!((rest.stdout().len(), rest.exit_code()), (50_000_000, 0));
    assert_eq!(stalled.finish().last()["error"]["ename"], "OutputExpired");
}

#[test]
fn a_second_reader_takes_nothing_from_the_first() {
    let daemon = HostDaemon::start();
    let runner = daemon.runner(Route::Command);
    runner.ok("mkfifo go");
    let mut first = runner.start(json!({ "command": "seq 10; read <go; seq 11 9000" }));
    let second = resume(&daemon, &first.id(), "");
    runner.ok("echo >go");
    for run in [first.finish(), second.finish()] {
        assert!(run.stdout() == numbers(9000) && run.exit_code() == 0);
    }
}

#[test]
fn a_client_that_stops_reading_blocks_only_its_writer() {
    for route in [Route::Command, Route::Session] {
        let daemon = HostDaemon::start();
        let runner = daemon.runner(route);
        let before = daemon.memory_kb("VmHWM");
        let is_gone = |pid: &str| !std::fs::exists(format!("/proc/{}", pid.trim())).unwrap();
        let mut timed = runner.start(json!({ "command": "echo $$; exec yes", "timeout": 1000 }));
        let pid = timed.next_line();
        eventually("the timeout ends it", || is_gone(&pid));

        let mut events = runner.start(json!({ "command": "echo $$; exec yes" }));
        let (id, pid) = (events.id(), events.next_line());
        wait_until_blocked(&pid);
        assert_eq!(runner.ok("echo ok"), "ok\n");
        daemon.delete(&format!("/command?id={id}")).json(200);
        eventually("the delete ends it", || is_gone(&pid));
        assert!(daemon.memory_kb("VmHWM") < before + 30_000);
    }
}

#[test]
fn a_huge_line_arrives_whole_in_bounded_memory() {
    for route in [Route::Command, Route::Session] {
        let daemon = HostDaemon::start();
        let runner = daemon.runner(route);
        runner.ok("true");
        let before = daemon.memory_kb("VmHWM");
        assert_eq!(runner.ok(r"head -c 20000000 /dev/zero | tr '\0' x").len(), 20_000_000);
        assert!(daemon.memory_kb("VmHWM") < before + 15_000);
        assert_eq!(runner.ok("echo ok"), "ok\n");
    }
}

#[test]
fn a_full_disk_costs_a_connected_client_nothing() {
    let daemon =
        HostDaemon(Daemon::builder().prelude("mkdir state; mount -t tmpfs -o size=64k full state").start());
    let run = daemon.stream("/command", json!({ "command": "seq 40000" })).finish();
    assert!(run.stdout() == numbers(40000) && run.exit_code() == 0);
    daemon.get(&format!("/command/{}/events", run.texts("init")[0])).assert_error(
        410,
        "OUTPUT_EXPIRED",
        "kept",
    );
}
