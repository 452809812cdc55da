//! A daemon that is out of file descriptors.

use std::io::Write;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde_json::json;

use super::wire::{assert_reply, connect, metric};
use crate::support::{Daemon, eventually};

const SETTING: &str = "max_descriptors";

#[test]
fn the_limit_is_the_hard_rlimit_unless_it_is_set() {
    let daemon = Daemon::builder().prelude("ulimit -n 900; ulimit -Sn 300").start();
    assert_eq!(metric(&daemon, "limit", SETTING), 900);
    let before = metric(&daemon, "used", SETTING);
    let _held = [(); 50].map(|()| connect(&daemon, ""));
    eventually("the connections are counted", || metric(&daemon, "used", SETTING) >= before + 40);

    let refused = Daemon::builder().args(["--max-descriptors=5"]).command().output().unwrap();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("at least 128"));
}

#[test]
fn sessions_past_max_descriptors_are_refused_and_keep_their_own_limit() {
    let daemon = Daemon::builder().prelude("ulimit -n 900").args(["--max-descriptors=128"]).start();
    let (first, workspace) = daemon.session("");
    let mut sessions = Vec::new();
    let refusal = loop {
        match daemon.try_create(json!({ "workspace": { "path": workspace } })) {
            reply if reply.status == 201 => sessions.push(daemon.attach(reply.json(201))),
            reply => break reply,
        }
        assert!(sessions.len() < 128);
    };
    refusal.assert_error(429, "LIMIT_EXCEEDED", "max_descriptors (128)");
    sessions.iter().for_each(|session| drop(session.delete("").json(200)));
    assert_eq!(first.ok("ulimit -n"), "900\n");
    assert!(metric(&daemon, "refusals_total", SETTING) > 0);
}

#[test]
fn a_request_on_an_open_connection_is_refused_when_none_are_left() {
    refuses_each_request(
        &Daemon::builder().args(["--pool-size=0"]).env("EXECD_ACCESS_TOKEN", "secret").start(),
    );
}

#[test]
fn a_peer_that_cannot_be_looked_up_for_lack_of_descriptors_is_not_taken_for_a_session() {
    refuses_each_request(&Daemon::builder().args(["--pool-size=0"]).start());
}

fn refuses_each_request(daemon: &Daemon) {
    let (session, workspace) = daemon.session("echo text >f");
    session.ok("A=1; touch g");
    let requests = [
        ("POST /v1/isolated/session".into(), json!({ "workspace": { "path": workspace } })),
        (format!("POST {}/run", session.url), json!({ "code": "true" })),
        (format!("GET {}/changes", session.url), json!({})),
        (format!("GET {}/diff", session.url), json!({})),
        (format!("POST {}/checkpoints", session.url), json!({})),
        (format!("POST {}/commit", session.url), json!({})),
        (format!("GET /files/download?path={}/f", workspace.display()), json!({})),
        ("POST /session".into(), json!({})),
    ];
    let streams = requests.each_ref().map(|_| connect(daemon, ""));
    // Connections are accepted in order.
    daemon.get("/ping").json(200);
    let pid = Pid::from_raw(daemon.pid().cast_signed());
    let usual = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) });
    for (mut stream, (target, body)) in streams.into_iter().zip(requests) {
        eprintln!("{target}");
        let body = body.to_string();
        let headers = "Connection: close\r\nX-EXECD-ACCESS-TOKEN: secret";
        let head = format!("{target} HTTP/1.1\r\n{headers}\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        assert_reply(stream, 429, SETTING);
    }
    prlimit(pid, Resource::Nofile, usual.unwrap()).unwrap();
    assert_eq!(session.ok("echo $A; ls"), "1\nf\ng\n");
}
