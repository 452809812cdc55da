//! Events carry a run's output exactly, in bounded memory.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::support::Daemon;

#[test]
fn a_stream_is_init_then_lines_then_one_outcome() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let run = session.run(r"printf 'a\n\nb'; sleep .3; printf c");
    assert_eq!(run.texts("stdout"), ["a\n", "\n", "bc"]);
    assert_eq!(
        [&run.0[0]["type"], &run.0[1]["type"], &run.last()["type"]],
        ["init", "ping", "execution_complete"]
    );
    assert_eq!((&run.last()["run_id"], &run.last()["exit_code"]), (&run.0[0]["text"], &json!(0)));
    assert!(run.last()["started_at"].as_str().unwrap() < run.last()["finished_at"].as_str().unwrap());
    assert!(run.last()["execution_time"].is_u64());

    let failed = session.run("(exit 7)");
    assert_eq!(
        failed.last()["error"],
        json!({ "ename": "ExitError", "evalue": "7", "exit_code": 7, "traceback": [] })
    );
    assert_eq!(failed.last()["exit_code"], 7);
}

#[test]
fn a_silent_run_keeps_pinging() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let events = session.start(json!({ "code": "sleep 300" }));
    assert_eq!(
        events.take(3).map(|event| event["type"].clone()).collect::<Vec<_>>(),
        ["init", "ping", "ping"]
    );
}

#[test]
fn stderr_is_merged_in_order_unless_separated() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let code = "echo 1; echo 2 >&2; echo 3";
    assert_eq!(session.ok(code), "1\n2\n3\n");
    let run = session.start(json!({ "code": code, "separate_stderr": true })).finish();
    assert_eq!((run.texts("stdout"), run.texts("stderr")), (vec!["1\n", "3\n"], vec!["2\n"]));
}

#[test]
fn text_is_repaired_and_base64_is_exact() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let code = r"printf '\xe2\x82'; sleep .1; printf '\xac\xff\0'";
    assert_eq!(session.ok(code), "€\u{fffd}\0");
    let run = session.start(json!({ "code": code, "encoding": "base64" })).finish();
    let bytes: Vec<u8> =
        run.texts("stdout").iter().flat_map(|text| BASE64_STANDARD.decode(text).unwrap()).collect();
    assert_eq!(bytes, b"\xe2\x82\xac\xff\0");
}

#[test]
fn unicode_line_breaks_are_escaped() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let wire = session.post("/run", json!({ "code": "echo 'a\u{2028}b\u{2029}c\u{85}é'" })).text();
    assert!(wire.contains(r#""a\u2028b\u2029c\u0085é\n""#), "{wire}");
}

#[test]
fn standard_sse_and_stripped_endings_are_on_offer() {
    let daemon = Daemon::builder().args(["--line-endings", "strip"]).start();
    let (session, _) = daemon.session("");
    assert_eq!(session.run(r"printf 'a\r\n\nb\nc'").texts("stdout"), ["a", "\n", "b", "c"]);
    let wire = session.post("/run?sse=standard", json!({ "code": "echo a" })).text();
    for (id, frame) in wire.split_terminator("\n\n").enumerate() {
        assert!(frame.starts_with(&format!("id: {id}\ndata: {{")), "{frame}");
    }
    assert!(wire.contains("execution_complete"));
}

#[test]
fn a_huge_line_arrives_whole_in_bounded_memory() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let before = daemon.memory_kb("VmHWM");
    let run = session.run(r"head -c 20000000 /dev/zero | tr '\0' x");
    assert_eq!(run.stdout(), "x".repeat(20_000_000));
    assert!(daemon.memory_kb("VmHWM") < before + 16_000);
    assert_eq!(session.ok("echo ok"), "ok\n");
}

#[test]
fn a_client_that_stops_reading_blocks_only_the_writer() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let before = daemon.memory_kb("VmHWM");
    let mut timed = session.start(json!({ "code": "yes", "timeout_seconds": 1 }));
    let status = format!("/runs/{}", timed.next().unwrap()["text"].as_str().unwrap());
    crate::support::eventually("the run times out", || session.get(&status).json(200)["reason"] == "timeout");
    assert_eq!(session.ok("echo ok"), "ok\n");

    let mut endless = session.start(json!({ "code": "yes" }));
    endless.next_line();
    session.delete("").json(200);
    assert_eq!(endless.last().unwrap()["error"]["evalue"], "session terminated");
    assert!(daemon.memory_kb("VmHWM") < before + 32_000);
}
