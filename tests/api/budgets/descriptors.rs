//! A daemon that is out of file descriptors.

use std::fs;
use std::io::Write;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde_json::json;

use super::wire::{assert_reply, connect, metric};
use crate::files::client::Files;
use crate::support::{Daemon, Session, eventually};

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
    session.ok("A=1");
    // This waits until the shell's state is saved, which takes a descriptor.
    session.ok("touch g");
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
    without_descriptors(daemon, || {
        for (mut stream, (target, body)) in streams.into_iter().zip(requests) {
            eprintln!("{target}");
            let body = body.to_string();
            let headers = "Connection: close\r\nX-EXECD-ACCESS-TOKEN: secret";
            let head = format!("{target} HTTP/1.1\r\n{headers}\r\nContent-Length: {}", body.len());
            stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
            assert_reply(stream, 429, SETTING);
        }
    });
    assert_eq!(session.ok("echo $A; ls"), "1\nf\ng\n");
}

fn without_descriptors(daemon: &Daemon, work: impl FnOnce()) {
    let pid = Pid::from_raw(daemon.pid().cast_signed());
    let usual = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) });
    work();
    prlimit(pid, Resource::Nofile, usual.unwrap()).unwrap();
}

#[test]
fn a_run_that_ends_while_none_are_left_keeps_its_changes_to_the_shell() {
    let daemon = Daemon::builder().args(["--pool-size=0"]).start();
    let workspace = daemon.workspace("mkfifo go");
    let session = daemon.create(json!({ "workspace": { "path": workspace, "mode": "rw" } }));
    let run = session.start(json!({ "code": "read -r A <go" }));
    let mut go = fs::File::options().write(true).open(workspace.join("go")).unwrap();
    let shells = daemon.descendants_named("bash");
    without_descriptors(&daemon, || {
        go.write_all(b"kept\n").unwrap();
        assert_eq!(run.finish().exit_code(), 0);
        let state = |shell| fs::read_to_string(format!("/proc/{shell}/root/run/execd/out/0"));
        eventually("the saved state waits to be read", || {
            shells.iter().flat_map(state).any(|state| state.ends_with("# end\n"))
        });
    });
    assert_eq!(session.run("kill -9 $$").exit_code(), 137);
    assert_eq!(session.ok("echo $A"), "kept\n");
}

#[test]
fn an_idle_session_holds_three_and_then_works_as_before() {
    const SESSIONS: usize = 40;
    for unprivileged in [false, true] {
        let builder = Daemon::builder().unprivileged(unprivileged);
        let daemon = builder.args(["--pool-size=0", "--max-descriptors=256"]).start();
        let workspace = daemon.workspace("");
        let create = |number: usize| {
            let session = daemon
                .create(json!({ "workspace": { "path": workspace, "persist": number.is_multiple_of(2) } }));
            session.ok(&format!("A={number}; echo $A >f"));
            session
        };
        let before = metric(&daemon, "used", SETTING);
        let mut sessions: Vec<_> = (0..4).map(create).collect();
        let checkpoints: Vec<_> = sessions.iter().map(Session::checkpoint).collect();
        sessions.extend((4..SESSIONS).map(create));
        // At this limit the cache of directories has 16 entries, here of at most three each.
        let most = before + 3 * (SESSIONS as u64 + 16);
        eventually("each session holds three at most", || metric(&daemon, "used", SETTING) <= most);

        for (number, (session, checkpoint)) in sessions.iter().zip(&checkpoints).enumerate() {
            match number {
                0 | 1 => Files::of(session).write("f", "written"),
                _ => drop(session.ok("echo -n written >f; A=other")),
            }
            assert_eq!(session.ok("cat f"), "written");
            session.roll_back(checkpoint);
        }
        for (number, session) in sessions.iter().enumerate().rev().step_by(3) {
            assert_eq!(Files::of(session).download("f").text(), format!("{number}\n"));
            assert_eq!(session.ok("echo $A"), format!("{number}\n"));
        }
        assert!(sessions[2].get("/diff?format=patch").text().contains("+2"));
        sessions[4].commit();
        assert_eq!(fs::read_to_string(workspace.join("f")).unwrap(), "4\n");
    }
}
