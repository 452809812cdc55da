//! The total on replies that wait for their clients.

use std::io::{ErrorKind, Read};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;

use super::wire::{metric, send};
use crate::support::{Daemon, Session, eventually};

const SETTING: &str = "streams_total_max_bytes";

fn daemon_with(flags: &str) -> Daemon {
    Daemon::builder().args(flags.split_whitespace()).start()
}

fn used(daemon: &Daemon) -> u64 {
    metric(daemon, "used", SETTING)
}

fn start_unread(session: &Session, code: &str) -> TcpStream {
    send(session.daemon, &format!("POST {}/run", session.url), &json!({ "code": code }).to_string())
}

fn is_reset(stream: &TcpStream) -> bool {
    stream.take_error().unwrap().is_some_and(|error| error.kind() == ErrorKind::ConnectionReset)
}

/// The target of a request that downloads a new file of this size.
fn download(daemon: &Daemon, size: &str) -> String {
    format!("/files/download?path={}/f", daemon.workspace(&format!("truncate -s {size} f")).display())
}

#[test]
fn stall_timeout_cuts_a_download_but_neither_a_run_nor_a_proxied_reply() {
    let daemon = daemon_with("--stall-timeout=300ms");
    let (session, _) = daemon.session("");
    let server = daemon_with("");
    let port = server.address.rsplit(':').next().unwrap();
    let proxied = daemon.open("GET", &format!("/proxy/{port}{}", download(&server, "32M")), &[], b"");
    let run = session.start(json!({ "code": "head -c 32M /dev/zero", "encoding": "base64" }));
    // The two cuts take the time in which the others would have been cut too.
    for cuts in 1..=2 {
        let _stalled = send(&daemon, &format!("GET {}", download(&daemon, "1G")), "");
        eventually("the download is cut", || daemon.log().matches("connection was cut").count() >= cuts);
    }
    assert!(used(&daemon) > 0);
    assert_eq!(run.finish().exit_code(), 0);
    let copied = std::io::copy(&mut proxied.into_body().into_reader(), &mut std::io::sink());
    assert_eq!(copied.unwrap(), 32 << 20);
    eventually("all is released", || used(&daemon) == 0);
}

#[test]
fn under_pressure_stalled_runs_are_cut_and_a_slow_reader_loses_nothing() {
    let daemon = daemon_with("--streams-total-max-bytes=512KiB --stall-timeout=1h");
    let (session, _) = daemon.session("");
    let mut slow = start_unread(&session, "yes $(seq -s '' 300) | head -n 10000");
    let mut stalled = Vec::from([(); 8].map(|()| start_unread(&session, "sleep 1; yes $(seq -s '' 300)")));
    let mut received = Vec::new();
    eventually("a stalled run is cut", || {
        std::thread::sleep(Duration::from_millis(50));
        (&mut slow).take(16 << 10).read_to_end(&mut received).unwrap();
        stalled.iter().any(is_reset)
    });
    stalled.clear();
    slow.read_to_end(&mut received).unwrap();
    let received = String::from_utf8(received).unwrap();
    assert_eq!(received.matches("298299300\\n").count(), 10000);
    assert!(received.contains("execution_complete"));
    eventually("all is released", || used(&daemon) == 0);
}

#[test]
fn past_the_total_new_streams_are_refused_and_small_replies_are_not() {
    let daemon = daemon_with("--streams-total-max-bytes=1MiB");
    let (session, _) = daemon.session("");
    let target = download(&daemon, "1G");
    let stalled = daemon.open("GET", &target, &[], b"");
    assert_eq!(stalled.status(), 200);
    let refused = session.post("/run", json!({ "code": "touch ran" }));
    refused.assert_error(429, "LIMIT_EXCEEDED", "streams_total_max_bytes (1048576)");
    for path in [target, download(&daemon, "100K"), format!("{}/diff", session.url)] {
        daemon.get(&path).assert_error(429, "LIMIT_EXCEEDED", SETTING);
    }
    assert_eq!(daemon.get(&download(&daemon, "1K")).body.len(), 1024);
    assert_eq!(metric(&daemon, "refusals_total", SETTING), 4);
    drop(stalled);
    eventually("all is released", || used(&daemon) == 0);
    assert_eq!(session.ok("ls"), "");
}

#[test]
fn quiet_streams_cost_nothing_and_unfinished_lines_are_charged() {
    let daemon = daemon_with("--streams-total-max-bytes=1MiB");
    let (session, _) = daemon.session("");
    let mut quiet = Vec::from([(); 8].map(|()| session.start(json!({ "code": "echo started; sleep 300" }))));
    quiet.iter_mut().for_each(|run| assert_eq!(run.next_line(), "started\n"));
    eventually("they hold nothing", || used(&daemon) == 0);
    let _unfinished = session.start(json!({ "code": "printf %200000s; sleep 300" }));
    eventually("the line is charged", || used(&daemon) >= 200_000);
}

#[test]
fn unfinished_lines_that_fill_the_total_go_out_in_pieces() {
    let daemon = daemon_with("--streams-total-max-bytes=64KiB");
    let (session, _) = daemon.session("");
    let run = session.run("yes € | head -n 100000 | tr -d '\\n'");
    assert!(run.texts("stdout").len() > 1);
    assert_eq!(run.stdout(), "€".repeat(100_000));
}

#[test]
fn stalled_floods_keep_no_other_from_its_turn_at_framing() {
    let daemon = daemon_with("--streams-total-max-bytes=8MiB");
    let (session, _) = daemon.session("");
    let _stalled = [(); 6].map(|()| start_unread(&session, "yes $(seq -s '' 20)"));
    let expected: String = (1..=30_000).map(|number| format!("{number}\n")).collect();
    assert_eq!(session.ok("seq 30000"), expected);
    eventually("the floods have stalled", || used(&daemon) > 1 << 20);
    assert_eq!(session.ok("seq 30000"), expected);
}
