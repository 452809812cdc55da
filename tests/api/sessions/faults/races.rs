//! Clients that leave before their reply, and requests that race a delete.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Daemon, Fault, TIMEOUT, eventually, host};

fn count_sessions(daemon: &Daemon) -> usize {
    daemon.get("/v1/isolated/sessions?all=true").json(200)["sessions"].as_array().unwrap().len()
}

fn count_stored(daemon: &Daemon) -> usize {
    daemon.path("state/sessions").read_dir().unwrap().count()
}

/// Stops the fork servers until it is dropped, so that no sandbox can start.
struct StoppedForkServers(Vec<Pid>);

impl StoppedForkServers {
    fn of(daemon: &Daemon) -> Self {
        let pids: Vec<_> =
            daemon.descendants_named("execd-forks").into_iter().filter_map(Pid::from_raw).collect();
        pids.iter().for_each(|pid| kill_process(*pid, Signal::STOP).unwrap());
        Self(pids)
    }
}

impl Drop for StoppedForkServers {
    fn drop(&mut self) {
        self.0.iter().for_each(|pid| _ = kill_process(*pid, Signal::CONT));
    }
}

/// Leaves once the daemon has begun to make a layer, and before it can finish.
fn post_and_leave(daemon: &Daemon, path: &str, body: &Value) {
    let _stopped = StoppedForkServers::of(daemon);
    let body = body.to_string();
    let mut client = TcpStream::connect(&daemon.address).unwrap();
    write!(client, "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    eventually("the work begins", || count_stored(daemon) > 1);
    client.set_read_timeout(Some(TIMEOUT)).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    // The daemon closes its side once it has noticed.
    assert_eq!(std::io::read_to_string(client).unwrap(), "");
}

#[test]
fn a_create_or_fork_whose_client_has_left_leaves_no_session() {
    let daemon = Daemon::builder().args(["--pool-size=0"]).start();
    let (parent, workspace) = daemon.session("");
    let retained = json!({ "workspace": { "path": workspace, "persist": { "retain_seconds": 600 } } });
    let requests = [
        ("/v1/isolated/session".into(), json!({ "workspace": { "path": workspace } })),
        ("/v1/isolated/session".into(), retained.clone()),
        ("/v1/isolated/run".into(), json!({ "session": retained, "code": "sleep 300" })),
        (format!("{}/fork", parent.url), json!({ "count": 3 })),
    ];
    eventually("the probe's layer is gone", || count_stored(&daemon) == 1);
    for (path, body) in requests {
        post_and_leave(&daemon, &path, &body);
        eventually("only the parent is left", || {
            count_stored(&daemon) == 1 && daemon.descendants_named("execd-init").len() == 1
        });
        assert_eq!(count_sessions(&daemon), 1, "{path} {body}");
    }
}

#[test]
fn a_request_that_races_a_delete_succeeds_or_gets_404_or_409() {
    let daemon = Daemon::start();
    let workspace = daemon.workspace("");
    let persists = [json!(true), json!({ "retain_seconds": 600 }), json!(false)];
    for route in ["/commit", "/checkpoints", "/fork", "/rollback", "/reset"] {
        for (round, persist) in (0..9).zip(persists.iter().cycle()) {
            let session = daemon.create(json!({ "workspace": { "path": workspace, "persist": persist } }));
            let body = match route {
                "/commit" => json!({ "reset_upper_after": round > 4 }),
                "/rollback" => json!({ "checkpoint_id": session.checkpoint() }),
                _ => json!({}),
            };
            session.ok("echo $RANDOM >file; (cd /; sleep 300) &");
            let reply = thread::scope(|scope| {
                let request = scope.spawn(|| session.post(route, body));
                // Each round deletes at a later step of the request.
                thread::sleep(Duration::from_micros(400 * round));
                session.delete("").json(200);
                request.join().unwrap()
            });
            assert!([200, 201, 404, 409].contains(&reply.status), "{route} {persist}: {}", reply.text());
        }
    }
}

#[test]
fn a_delete_is_not_answered_while_a_commit_still_writes() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    session.ok("touch a b");
    let delay = Fault::inject(&daemon, "renameat2", "delay_enter=500ms", 1);
    thread::scope(|scope| {
        scope.spawn(|| session.post("/commit", json!({})));
        eventually("the commit stages its files", || workspace.read_dir().unwrap().next().is_some());
        let began = Instant::now();
        session.delete("").json(200);
        // A busy disk can hold the commit up for longer than a delete waits.
        let has_given_up = began.elapsed() >= Duration::from_secs(2);
        let names = host(&workspace, "ls -A | xargs");
        assert!(names == "a b\n" || has_given_up, "{names}");
    });
    delay.end();
}
