//! A session's own ports, the proxy into them, and the host's ports that it is given.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use serde_json::json;
use tokio_tungstenite::tungstenite::{self, Message};

use super::{CURL, change, offline};
use crate::support::{Daemon, Session, eventually};

/// Starts a web server for the workspace, and waits until the proxy reaches it.
pub fn serve(session: &Session, address: &str, port: u16) {
    session.ok(&format!("busybox httpd -p {address}:{port}"));
    eventually("the server answers", || session.get(&format!("/proxy/{port}/")).status == 404);
}

#[test]
fn each_fork_has_its_own_ports() {
    offline(|| {
        for unprivileged in [false, true] {
            let daemon = Daemon::builder().unprivileged(unprivileged).start();
            let (parent, _) = daemon.session("");
            let forks = parent.fork(json!({ "count": 8, "network": {} }));
            for (index, fork) in forks.iter().enumerate() {
                fork.ok(&format!("echo {index} >page"));
                serve(fork, "0.0.0.0", 8000);
            }
            for (index, fork) in forks.iter().enumerate() {
                assert_eq!(fork.ok(&format!("{CURL} localhost:8000/page")), format!("{index}\n"));
                assert_eq!(fork.get("/proxy/8000/page").text(), format!("{index}\n"));
            }
            assert_eq!(parent.get("/proxy/8000/page").status, 502);
        }
    });
}

#[test]
fn the_proxy_finds_a_server_on_any_loopback_address() {
    offline(|| {
        let daemon = Daemon::start();
        for share_net in [false, true] {
            let workspace = daemon.workspace("echo here >page");
            let session =
                daemon.create(json!({ "workspace": { "path": workspace }, "share_net": share_net }));
            for (address, port) in [("127.0.0.1", 8001), ("[::1]", 8002), ("127.0.1.1", 8003)] {
                serve(&session, address, port);
                assert_eq!(session.get(&format!("/proxy/{port}/page")).text(), "here\n");
                assert_eq!(
                    daemon.get(&format!("/proxy/{port}/page")).status,
                    if share_net { 200 } else { 502 }
                );
            }
            assert_eq!(session.get("/proxy/http/").status, 400);
            session.delete("").json(200);
            session.get("/proxy/8001/page").assert_error(404, "SESSION_NOT_FOUND", "no session");
        }
    });
}

#[test]
fn host_ports_come_and_go_on_the_sessions_loopback() {
    offline(|| {
        for unprivileged in [false, true] {
            let daemon = Daemon::builder().unprivileged(unprivileged).start();
            let [low, high] = ["127.0.0.1:90", "127.0.0.1:9000"].map(|at| TcpListener::bind(at).unwrap());
            let workspace = json!({ "path": daemon.workspace("") });
            let session = daemon.create(json!({ "workspace": workspace, "network": { "host_ports": [90] } }));
            let greet = |address: &str, server: &TcpListener| {
                session.ok(&format!("exec 5<>/dev/tcp/{address}; echo hi >&5"));
                let mut connection = BufReader::new(server.accept().unwrap().0);
                assert_eq!((&mut connection).lines().next().unwrap().unwrap(), "hi");
                connection.get_mut().write_all(b"ho\n").unwrap();
                assert_eq!(session.ok("read -u 5; echo $REPLY"), "ho\n");
                connection
            };
            greet("127.0.0.1/90", &low);
            session.fails("(: <>/dev/tcp/127.0.0.1/9000)");
            let established = greet("::1/90", &low);

            serve(&session, "127.0.0.1", 8000);
            let taken = change(&session, "PUT", "", json!({ "host_ports": [7000, 8000] }));
            taken.assert_error(409, "SESSION_BUSY", "8000");
            session.fails("(: <>/dev/tcp/127.0.0.1/7000)");
            change(&session, "PUT", "?dropEstablished=true", json!({ "host_ports": [9000] })).json(200);
            assert!(established.lines().next().unwrap().is_err());
            session.fails("(: <>/dev/tcp/127.0.0.1/90)");
            session.post("/reset", json!({})).json(200);
            greet("127.0.0.1/9000", &high);

            // A WebSocket goes into the session, and out again through the host's port.
            let echo = thread::spawn(move || {
                let mut socket = tungstenite::accept(high.accept().unwrap().0).unwrap();
                let message = socket.read().unwrap();
                socket.send(message).unwrap();
            });
            let (mut socket, _) = daemon.websocket(&format!("{}/proxy/9000/", session.url), &[]).unwrap();
            socket.send(Message::text("around")).unwrap();
            assert_eq!(socket.read().unwrap(), Message::text("around"));
            echo.join().unwrap();
        }
    });
}
