//! What a network costs the daemon, and what a flood costs its neighbours.

use std::fs;

use serde_json::json;

use super::{CURL, allowing, assert_refused, denials, fetch, offline, online};
use crate::support::{Daemon, eventually};

/// The value of the one line of the metrics that has all of `parts`.
fn metric(daemon: &Daemon, parts: &[&str]) -> f64 {
    let text = daemon.get("/metrics/prometheus").text();
    let line =
        text.lines().find(|line| !line.starts_with('#') && parts.iter().all(|part| line.contains(part)));
    line.map_or(0.0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
}

#[test]
fn a_flood_hurts_only_its_own_session() {
    online(|internet| {
        let daemon = internet.daemon().args(["--max-connections-per-session=8"]).start();
        let [flooder, neighbour] = [(); 2].map(|()| internet.session(&daemon, allowing(&["site.test"])));
        flooder.ok("for _ in {1..8}; do exec {fd}<>/dev/tcp/site.test/7; read -u $fd; done");
        assert_eq!(metric(&daemon, &["used", "max_relayed_connections"]), 8.0);
        assert_refused(&flooder, "site.test", "limit 203.0.113.10 80");
        flooder.background(
            r#"exec /usr/bin/python3 -c '
import itertools, socket
server = open("/etc/resolv.conf").read().split()[1]
client = socket.socket(type=socket.SOCK_DGRAM)
for count in itertools.count():
    client.sendto(b"id\1\0\0\1\0\0\0\0\0\0\x09%09d\4test\0\0\1\0\1" % count, (server, 53))
    socket.socket().connect_ex(("203.0.113.10", 80))'"#,
        );
        eventually("the record is full", || denials(&flooder).len() == 256);
        assert_eq!(fetch(&neighbour, "site.test"), "203.0.113.10");
        assert_eq!((denials(&flooder).len(), denials(&neighbour).len()), (256, 0));
        flooder.delete("").json(200);
        eventually("its connections are closed", || {
            metric(&daemon, &["used", "max_relayed_connections"]) == 0.0
        });
    });
}

#[test]
fn a_large_download_takes_little_memory() {
    online(|internet| {
        let daemon = internet.daemon().start();
        let session = internet.session(&daemon, allowing(&["site.test"]));
        fetch(&session, "site.test");
        let before = daemon.memory_kb("VmHWM");
        let size = session.ok(&format!("{CURL} -o /dev/null -w '%{{size_download}}' site.test/large"));
        assert_eq!(size.trim(), (256 << 20).to_string());
        assert!(daemon.memory_kb("VmHWM") < before + 16_000);
    });
}

#[test]
fn an_idle_network_holds_two_sockets_and_an_ended_one_none() {
    offline(|| {
        let daemon = Daemon::builder().env("EXECD_POOL_SIZE", "0").start();
        let workspace = json!({ "path": daemon.workspace(""), "persist": { "retain_seconds": 600 } });
        // The daemon's own sockets are all for Unix or for TCP over IPv4.
        let relay_sockets = || {
            let fds = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().flatten();
            let is_relay = |fd: &fs::DirEntry| {
                let mut name = [0; 32];
                let length = rustix::fs::getxattr(fd.path(), "system.sockprotoname", &mut name).unwrap_or(0);
                [&b"TCPv6\0"[..], b"UDP\0", b"NETLINK\0"].contains(&&name[..length])
            };
            fds.filter(is_relay).count()
        };
        let session = daemon.create(json!({ "workspace": workspace, "network": {} }));
        session.post("/reset", json!({})).json(200);
        eventually("only the new sandbox's are left", || relay_sockets() == 2);
        session.delete("").json(200);
        eventually("they are closed", || relay_sockets() == 0);
        super::change(&session, "PUT", "", json!({})).assert_error(409, "SESSION_ENDED", "ended");
    });
}

#[test]
fn the_pool_serves_sessions_whose_policies_differ() {
    online(|internet| {
        let daemon = internet.daemon().start();
        let workspace = json!({ "path": daemon.workspace("touch ca.pem") });
        let hits = || metric(&daemon, &["pool", "\"hit\""]);
        let mut names = (0..).map(|count| format!("name{count}.test"));
        eventually("a warm sandbox is used", || {
            let policy = allowing(&["other.test", &names.next().unwrap()]);
            let session = daemon.create(json!({ "workspace": workspace, "network": policy }));
            assert_eq!(fetch(&session, "other.test"), "203.0.113.11");
            assert_refused(&session, "site.test", "policy site.test");
            session.delete("").json(200);
            hits() >= 2.0
        });
    });
}
