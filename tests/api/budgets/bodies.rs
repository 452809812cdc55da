//! The total on request bodies.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use super::wire::{assert_reply, connect, metric, send, send_head};
use crate::support::{Daemon, eventually};

const SETTING: &str = "bodies_total_max_bytes";
const MIB: usize = 1 << 20;

fn daemon_with(flags: &str) -> Daemon {
    Daemon::builder().args(flags.split_whitespace()).start()
}

fn used(daemon: &Daemon) -> usize {
    metric(daemon, "used", SETTING).try_into().unwrap()
}

/// Sends all but the last byte of a body.
fn stall(daemon: &Daemon, bytes: usize, is_chunked: bool) -> TcpStream {
    let framing =
        if is_chunked { "Transfer-Encoding: chunked".into() } else { format!("Content-Length: {bytes}") };
    let mut stream = send_head(daemon, "POST /command", &framing);
    if is_chunked {
        write!(stream, "{bytes:x}\r\n").unwrap();
    }
    stream.write_all(&vec![b' '; bytes - 1]).unwrap();
    stream
}

fn padded(code: &str, bytes: usize) -> String {
    json!({ "command": code, "padding": "x".repeat(bytes) }).to_string()
}

#[test]
fn stalled_bodies_lock_out_only_large_ones_and_then_lose_their_room() {
    let daemon = daemon_with("--bodies-total-max-bytes=16MiB --stall-timeout=1h");
    let (session, _) = daemon.session("");
    let stalled = [stall(&daemon, 5 * MIB, false), stall(&daemon, 3 * MIB, true)];
    eventually("both are charged", || used(&daemon) >= 8 * MIB);
    assert_eq!(session.ok(&format!("#{}\necho ok", "x".repeat(100_000))), "ok\n");
    daemon.get("/ping").json(200);
    session.delete("").json(200);

    let large = padded("echo large", 7 * MIB);
    assert_reply(send(&daemon, "POST /command", &large), 429, "bodies_total_max_bytes (16777216)");
    assert_eq!(metric(&daemon, "refusals_total", SETTING), 1);
    for stream in stalled {
        assert_reply(stream, 408, SETTING);
    }
    assert_reply(send(&daemon, "POST /command", &large), 200, "execution_complete");
    eventually("all is released", || used(&daemon) == 0);
}

#[test]
fn a_body_that_makes_no_progress_is_cut() {
    let daemon = daemon_with("--stall-timeout=300ms");
    for is_chunked in [false, true] {
        assert_reply(stall(&daemon, MIB, is_chunked), 408, "stall_timeout");
    }
    eventually("all is released", || used(&daemon) == 0);
}

#[test]
fn a_body_within_max_body_bytes_fits_in_a_smaller_total() {
    let daemon = daemon_with("--bodies-total-max-bytes=1MiB");
    assert_reply(send(&daemon, "POST /command", &padded("true", 3 * MIB)), 200, "execution_complete");
}

#[test]
fn a_run_that_waits_behind_a_commit_is_charged_for_its_code() {
    let daemon = daemon_with("--commit-wait=5m --max-queued-per-session=2");
    let (session, _) = daemon.session("");
    let mut first = session.start(json!({ "code": "echo started; sleep 300" }));
    first.next_line();
    let run = format!("POST {}/run", session.url);
    let commit = send(&daemon, &format!("POST {}/commit", session.url), "{}");
    eventually("the commit is read", || used(&daemon) > 0);
    // The padding of values shows that the body has been read to its end and parsed.
    let body = json!({ "code": format!("#{}", "x".repeat(MIB)), "padding": vec![0; 32 << 10] });
    let queued = send(&daemon, &run, &body.to_string());
    eventually("the queued run is charged", || used(&daemon) >= 3 * MIB);
    drop(first);
    assert_reply(commit, 200, "added");
    assert_reply(queued, 200, "execution_complete");
    eventually("all is released", || used(&daemon) == 0);
}

#[test]
fn a_body_that_would_grow_too_much_when_parsed_is_refused() {
    let daemon = daemon_with("--bodies-total-max-bytes=8MiB");
    let values = json!({ "command": "true", "padding": vec![0; 100_000] });
    daemon.post("/command", values).assert_error(413, "LIMIT_EXCEEDED", SETTING);
    let text = json!({ "command": "true", "padding": "0,\\\"[".repeat(100_000) });
    assert_eq!(daemon.stream("/command", text).finish().exit_code(), 0);
}

#[test]
fn huge_headers_take_at_most_half_of_the_total() {
    let daemon = daemon_with("--bodies-total-max-bytes=1MiB");
    let head = format!("GET /ping HTTP/1.1\r\nConnection: close\r\nPadding: {}", "x".repeat(200_000));
    let held = [(); 2].map(|()| connect(&daemon, &head));
    eventually("both are charged", || used(&daemon) >= 400_000);
    assert_reply(connect(&daemon, &head), 429, SETTING);
    assert_reply(send(&daemon, "POST /command", &padded("true", 100_000)), 200, "execution_complete");
    for mut stream in held {
        stream.write_all(b"\r\n\r\n").unwrap();
        assert_reply(stream, 200, "");
    }
    eventually("all is released", || used(&daemon) == 0);
}

#[test]
fn uploads_are_charged_for_their_buffers() {
    let daemon = daemon_with("--bodies-total-max-bytes=200KiB");
    let framing = "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 1000";
    let upload = || send_head(&daemon, "POST /files/upload", framing);
    let held = [upload(), upload()];
    eventually("both are charged", || used(&daemon) > 150_000);
    assert_reply(upload(), 429, SETTING);
    drop(held);
    eventually("all is released", || used(&daemon) == 0);
}

#[test]
fn a_client_that_writes_before_it_reads_gets_an_early_error() {
    let daemon = Daemon::builder().env("EXECD_ACCESS_TOKEN", "secret").start();
    let body = vec![b' '; 40_000_000];
    let token = "X-EXECD-ACCESS-TOKEN: secret\r\n";
    let length = format!("Content-Length: {}\r\n\r\n", body.len());
    let chunked = format!("Transfer-Encoding: chunked\r\n\r\n{:x}\r\n", body.len());
    let cases = [
        ("/command", format!("{token}{length}"), 413, "max_body_bytes"),
        ("/command", format!("{token}{chunked}"), 413, "max_body_bytes"),
        ("/command", length.clone(), 401, "X-EXECD-ACCESS-TOKEN"),
        ("/nowhere", format!("{token}{length}"), 404, "no such route"),
        ("/files/upload", format!("{token}{length}"), 400, "multipart"),
        ("/command", "Endless:".into(), 431, ""),
    ];
    for (path, headers, status, cause) in cases {
        let mut stream = connect(&daemon, &format!("POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}"));
        stream.write_all(&body).unwrap();
        assert_reply(stream, status, cause);
    }
}

#[test]
fn a_refused_client_that_sends_no_more_loses_its_connection() {
    let daemon = daemon_with("");
    let _silent = send_head(&daemon, "POST /command", "Content-Length: 40000000");
    eventually("only the scrape is connected", || metric(&daemon, "used", "max_connections") == 1);
}

#[test]
fn websocket_messages_are_charged_from_their_header() {
    let daemon = daemon_with("--bodies-total-max-bytes=16MiB");
    let begin_message = || {
        let id = daemon.post("/pty", json!({})).json(201)["session_id"].as_str().unwrap().to_owned();
        let headers = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13";
        let key = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==";
        let mut stream =
            connect(&daemon, &format!("GET /pty/{id}/ws HTTP/1.1\r\n{headers}\r\n{key}\r\n\r\n"));
        stream.peek(&mut [0]).unwrap();
        // A masked binary frame of 3 MiB.
        stream.write_all(&[&[0x82, 0xff][..], &(3_u64 << 20).to_be_bytes(), &[0; 4]].concat()).unwrap();
        stream
    };
    let held = [begin_message(), begin_message()];
    eventually("both are charged", || used(&daemon) >= 6 * MIB);
    std::io::copy(&mut begin_message(), &mut std::io::sink()).unwrap();
    assert_eq!(metric(&daemon, "refusals_total", SETTING), 1);
    drop(held);
    eventually("all is released", || used(&daemon) == 0);
}
