//! Each limit refuses by name, and ping, stop and delete answer whatever else is full.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde_json::json;

use super::open_fds;
use crate::support::{Daemon, Fault, HostDaemon, Route, Shell, TIMEOUT, eventually};

const LIST: &str = "/v1/isolated/sessions";

fn daemon_with(flags: &str) -> HostDaemon {
    Daemon::builder().args(["--pool-size=0"]).args(flags.split_whitespace()).start_with(Shell::Bash)
}

fn connect(daemon: &Daemon, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&daemon.address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

fn send_post(daemon: &Daemon, path: &str, body: &str) -> TcpStream {
    let headers = format!("Host: localhost\r\nConnection: close\r\nContent-Length: {}", body.len());
    connect(daemon, &format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}"))
}

fn read_all(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn max_runs_counts_the_runs_of_all_sessions() {
    let daemon = daemon_with("--max-runs=2");
    let ((first, _), (second, _)) = (daemon.session(""), daemon.session(""));
    let on_host = daemon.runner(Route::Session);
    let background = first.background("sleep 300");
    let mut foreground = on_host.start(json!({ "command": "echo started; sleep 300" }));
    foreground.next_line();
    second.post("/run", json!({ "code": "true" })).assert_error(429, "LIMIT_EXCEEDED", "max_runs (2)");
    on_host.post(json!({ "command": "true" })).assert_error(429, "LIMIT_EXCEEDED", "max_runs (2)");
    first.delete(&background).json(200);
    // A run's place is free by the time that its client hears of its end.
    (0..20).for_each(|_| assert_eq!(second.ok("echo ok"), "ok\n"));
}

#[test]
fn a_full_queue_refuses_all_but_what_clears_it() {
    let daemon = daemon_with("--max-queued-per-session=2 --commit-wait=5m");
    let (session, _) = daemon.session("");
    let mut run = session.start(json!({ "code": "echo started; sleep 300" }));
    run.next_line();
    let commit = || send_post(&daemon, &format!("{}/commit", session.url), "{}");
    let mut commits = Vec::from([(); 3].map(|()| commit()));
    let has_reply = |stream: &mut TcpStream| rustix::io::ioctl_fionread(stream).unwrap() > 0;
    let mut refused = Vec::new();
    eventually("one of three commits is refused", || {
        refused.extend(commits.extract_if(.., has_reply).map(read_all));
        !refused.is_empty()
    });
    assert!(refused[0].starts_with("HTTP/1.1 429"), "{refused:?}");
    session.post("/run", json!({ "code": "true" })).assert_error(
        429,
        "LIMIT_EXCEEDED",
        "max_queued_per_session (2)",
    );
    assert_eq!(session.get("").json(200)["status"], "active");
    session.post("/reset", json!({})).json(200);
    assert_eq!(run.finish().last()["reason"], "interrupted");
    assert_eq!(
        commits.into_iter().map(read_all).filter(|reply| reply.starts_with("HTTP/1.1 200")).count(),
        2
    );
}

#[test]
fn json_depth_counts_ignored_fields_and_not_text() {
    let daemon = daemon_with("--max-json-depth=4");
    let (session, _) = daemon.session("");
    let fitting = json!({ "code": r#"echo '[[[[\"{{{{\'"#, "hooks": [[[1], [2], {}]] });
    assert_eq!(session.start(fitting).finish().stdout(), "[[[[\\\"{{{{\\\n");
    let deep = json!({ "code": "true \\", "hooks": [[[[1]]]] }).to_string();
    for body in [deep, "[".repeat(1 << 20)] {
        let reply = daemon.request("POST", &format!("{}/run", session.url), &[], body.as_bytes());
        reply.assert_error(413, "LIMIT_EXCEEDED", "max_json_depth (4)");
    }
}

#[test]
fn slow_headers_are_told_and_idle_connections_are_closed() {
    let daemon = daemon_with("--header-timeout=500ms");
    let (slow, idle) = (connect(&daemon, "GET /ping HTTP/1.1\r\nHost: loc"), connect(&daemon, ""));
    let reply = read_all(slow);
    assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("header_timeout (500ms)"), "{reply}");
    assert_eq!(read_all(idle), "");
}

#[test]
fn past_max_connections_only_ping_stop_and_delete_are_served() {
    let daemon = daemon_with("--max-connections=8");
    let (session, _) = daemon.session("");
    let (run, terminal) = (session.background("sleep 300"), daemon.terminal(json!({})));
    let websocket = terminal.connect("");
    let mut held = Vec::new();
    eventually("the limit is reached", || {
        held.push(connect(&daemon, ""));
        daemon.get(LIST).status == 429
    });
    // More than are let in even as surplus.
    held.extend((0..400).map(|_| connect(&daemon, "GET /pi")));
    daemon.get(LIST).assert_error(429, "LIMIT_EXCEEDED", "max_connections (8)");
    daemon.get("/ping").json(200);
    session.delete(&run).json(200);
    session.delete("").json(200);
    drop(websocket);
    eventually("the WebSocket's place is free", || daemon.get(LIST).status == 200);
}

#[test]
fn running_out_of_descriptors_is_survived() {
    let daemon = daemon_with("");
    let ((kept, workspace), (doomed, _)) = (daemon.session(""), daemon.session(""));
    kept.ok("A=1; echo text >f");
    let run = doomed.background("sleep 300");
    let limit = Some(open_fds(&daemon).len() as u64 + 60);
    let pid = Pid::from_raw(daemon.pid().cast_signed());
    prlimit(pid, Resource::Nofile, Rlimit { current: limit, ..getrlimit(Resource::Nofile) }).unwrap();

    let held: Vec<_> = (0..150).map(|_| connect(&daemon, "")).collect();
    daemon.get(LIST).assert_error(429, "LIMIT_EXCEEDED", "RLIMIT_NOFILE");
    daemon.get("/ping").json(200);
    doomed.delete(&run).json(200);
    doomed.delete("").json(200);
    drop(held);
    eventually("requests are served again", || daemon.get(LIST).status == 200);

    // Now sessions use them up.
    let mut sessions = Vec::new();
    let refusal = loop {
        match daemon.try_create(json!({ "workspace": { "path": workspace } })) {
            reply if reply.status == 201 => sessions.push(daemon.attach(reply.json(201))),
            reply => break reply,
        }
    };
    refusal.assert_error(429, "LIMIT_EXCEEDED", "RLIMIT_NOFILE");
    assert!(!sessions.is_empty());
    daemon.get("/ping").json(200);
    sessions.iter().for_each(|session| drop(session.delete("").json(200)));
    assert_eq!(kept.ok("echo $A; cat f"), "1\ntext\n");
    assert_eq!(daemon.session_on(&workspace).ok("echo ok"), "ok\n");
}

#[test]
fn hundreds_of_requests_stuck_in_a_filesystem_hold_up_no_other() {
    const STUCK: usize = 520;
    let daemon = daemon_with("");
    let (session, _) = daemon.session("");
    let run = session.background("sleep 300");
    let fault = Fault::inject(&daemon, "?mkdir,?mkdirat", "delay_enter=300s", 1);
    let _stuck: Vec<_> =
        (0..STUCK).map(|_| send_post(&daemon, "/session", r#"{"cwd":"/dev/null/a"}"#)).collect();
    let threads = || std::fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().count();
    eventually("each has a thread", || threads() > STUCK);
    daemon.get("/ping").json(200);
    session.delete(&run).json(200);
    session.delete("").json(200);
    fault.end();
}
