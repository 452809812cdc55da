//! What a policy allows and refuses, and how it changes.

use std::fs;
use std::net::TcpListener;

use serde_json::json;

use super::{
    CURL, HOST_ADDRESS, ZONE, allowing, assert_refused, change, denials, fetch, offline, online, rules,
};
use crate::support::Daemon;

#[test]
fn an_allow_list_holds_for_names_addresses_and_named_hosts() {
    online(|internet| {
        for unprivileged in [false, true] {
            let daemon = internet.daemon().unprivileged(unprivileged).start();
            assert_eq!(daemon.get("/v1/isolated/capabilities").json(200)["network_supported"], true);
            let session = internet.session(&daemon, allowing(&["*.site.test", "six.test"]));
            assert_refused(&session, "203.0.113.10", "policy 203.0.113.10 80");
            assert_eq!(fetch(&session, "www.site.test"), "203.0.113.10");
            assert_eq!(fetch(&session, "https://www.site.test"), "203.0.113.10");
            assert_eq!(fetch(&session, "203.0.113.10"), "203.0.113.10");
            assert_eq!(fetch(&session, "six.test"), "2001:db8::10");
            assert_refused(&session, "'[2001:db8::11]'", "policy 2001:db8::11 80");
            assert_refused(&session, "other.test", "policy other.test");
            assert!(!fs::read_to_string(internet.path("queries")).unwrap().contains("other.test"));

            // This site has the address of an allowed one.
            let neighbour = "--resolve '*:443:203.0.113.10' https://neighbour.test";
            assert_refused(&session, neighbour, "policy neighbour.test 203.0.113.10 443");
            let second_request = "www.site.test/address --next -f -H 'Host: neighbour.test' www.site.test";
            assert_refused(&session, second_request, "policy neighbour.test 203.0.113.10 80");
            assert_refused(
                &session,
                "-H 'Host : neighbour.test' -H Host: www.site.test",
                "unreadable www.site.test 203.0.113.10 80",
            );

            // What one session has resolved opens nothing for another.
            let other = internet.session(&daemon, allowing(&["*.site.test"]));
            assert_refused(&other, "203.0.113.10", "policy 203.0.113.10 80");
        }
    });
}

#[test]
fn any_tcp_passes_unchanged_and_nothing_else_does() {
    online(|internet| {
        let daemon = internet.daemon().start();
        let session = internet.session(&daemon, json!({}));
        assert_eq!(session.created["network"], json!({ "defaultAction": "allow", "egress": [] }));
        let code = r#"/usr/bin/python3 - <<'END'
import os, socket, threading
client = socket.create_connection(("site.test", 7))
reader = client.makefile("rb")
assert reader.readline() == b"hello\n" and client.getpeername() == ("203.0.113.10", 7)
client.sendall(b"GET")
assert reader.read(3) == b"GET"
data = b"\n" + os.urandom(8 << 20)
threading.Thread(target=lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR))).start()
assert reader.read() == data + b"bye\n"

# The server at this port has no IPv6, which the client cannot find out.
assert len(socket.getaddrinfo("both.test", 0, type=socket.SOCK_STREAM)) == 2
client = socket.create_connection(("2001:db8::12", 8004))
client.sendall(b"GET /address HTTP/1.0\r\n\r\n")
assert client.makefile().read().endswith("203.0.113.12")

query = b"id\1\0\0\1\0\0\0\0\0\0\4site\4test\0\0\x10\0\1"
client = socket.socket(type=socket.SOCK_DGRAM)
client.sendto(b"malformed", ("203.0.113.11", 53))
client.sendto(query, ("203.0.113.11", 53))
assert client.recv(512).endswith(b"some text")
try:
    client.sendto(b"x", ("203.0.113.10", 123))
except PermissionError:
    print("dropped")
END"#;
        assert_eq!(session.ok(code), "dropped\n");
        assert!(session.ok("RES_OPTIONS=use-vc getent ahostsv4 other.test").starts_with("203.0.113.11"));
        session.fails("getent hosts missing.test");
        session.fails(&format!("{CURL} site.test:81"));
        let upload = format!(
            "head -c 3M /dev/urandom >f; [ $({CURL} --data-binary @f site.test) = $(sha256sum f | head -c 64) ]"
        );
        session.ok(&upload);
        assert_eq!(denials(&session), [""; 0]);
    });
}

#[test]
fn no_policy_leads_to_the_host() {
    online(|internet| {
        let builder = internet.daemon().env("EXECD_HOST", HOST_ADDRESS).env("EXECD_ACCESS_TOKEN", "sesame");
        let daemon = builder.start();
        let service = TcpListener::bind("[::]:8000").unwrap();
        service.set_nonblocking(true).unwrap();
        let policy =
            json!({ "defaultAction": "allow", "egress": rules("allow", &["host.test", "0.0.0.0/0"]) });
        let session = internet.session(&daemon, policy);
        assert_refused(&session, "203.0.113.2:8000", "protected 203.0.113.2 8000");
        assert_refused(&session, "'[2001:db8::2]:8000'", "protected 2001:db8::2 8000");
        assert_refused(&session, &daemon.address, &format!("protected {}", daemon.address.replace(':', " ")));
        assert_refused(&session, "-4 host.test:8000", "protected host.test 203.0.113.2 8000");

        assert_eq!(fetch(&session, "other.test"), "203.0.113.11");
        fs::write(internet.path("zone"), ZONE.replace("203.0.113.11", HOST_ADDRESS)).unwrap();
        assert_refused(&session, "other.test:8000", "protected other.test 203.0.113.2 8000");

        // An address that the host gains later is its own too.
        crate::support::host("/".as_ref(), "ip address add 198.51.100.1/32 dev lo");
        assert_refused(&session, "198.51.100.1:8000", "protected 198.51.100.1 8000");
        assert_eq!(service.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    });
}

#[test]
fn a_live_policy_changes_and_outlasts_resets_and_forks() {
    online(|internet| {
        let daemon = internet.daemon().start();
        let session = internet.session(&daemon, allowing(&["site.test"]));
        let amended = change(&session, "PATCH", "", rules("allow", &["Other.test."])).json(200);
        let both = json!({ "defaultAction": "deny", "egress": rules("allow", &["other.test", "site.test"]) });
        assert_eq!(
            [&amended, &session.get("/network").json(200), &session.get("").json(200)["network"]],
            [&both; 3]
        );

        session.ok("exec 5<>/dev/tcp/site.test/7 6<>/dev/tcp/other.test/7; read <&5; read <&6");
        let echoes =
            |fd| session.run(&format!("(trap '' PIPE; echo x >&{fd} && read <&{fd})")).exit_code() == 0;
        change(&session, "DELETE", "", json!(["site.test"])).json(200);
        assert_refused(&session, "203.0.113.10", "policy site.test 203.0.113.10 80");
        assert!(echoes(5) && echoes(6));
        change(&session, "PUT", "?dropEstablished=true", allowing(&["other.test"])).json(200);
        assert!(!echoes(5) && echoes(6));
        assert_eq!(denials(&session).last().unwrap(), "policy site.test 203.0.113.10 7");

        let inheriting = session.fork(json!({})).remove(0);
        let overriding = session.fork(json!({ "network": allowing(&["site.test"]) })).remove(0);
        let without = session.fork(json!({ "share_net": false })).remove(0);
        session.post("/reset", json!({})).json(200);
        for same in [&session, &inheriting] {
            assert_eq!(fetch(same, "other.test"), "203.0.113.11");
            assert_refused(same, "site.test", "policy site.test");
        }
        assert_eq!(fetch(&overriding, "site.test"), "203.0.113.10");
        without.fails(&format!("{CURL} 203.0.113.11/address"));
        without.get("/network").assert_error(400, "INVALID_REQUEST_BODY", "has no policy");
    });
}

#[test]
fn a_bad_policy_is_refused_and_changes_nothing() {
    offline(|| {
        let daemon = Daemon::start();
        let own_port: u16 = daemon.address.rsplit_once(':').unwrap().1.parse().unwrap();
        let workspace = json!({ "path": daemon.workspace("") });
        let session = daemon.create(json!({ "workspace": workspace, "network": allowing(&["site.test"]) }));
        for (policy, cause) in [
            (json!({ "default_action": "deny" }), "unknown field `default_action`"),
            (json!({ "defaultAction": "drop" }), "unknown variant `drop`"),
            (
                json!({ "egress": [{ "action": "allow", "target": "a.test", "port": 1 }] }),
                "unknown field `port`",
            ),
            (allowing(&["a.test", "https://b.test"]), "egress[1]: the target \"https://b.test\""),
            (allowing(&["a.test"; 4097]), "at most 4096 rules"),
            (json!({ "host_ports": [own_port] }), "the daemon's own port"),
            (json!({ "host_ports": [0] }), "1 to 65535"),
        ] {
            for reply in [
                daemon.try_create(json!({ "isolation": { "workspace": workspace }, "network": policy })),
                session.post("/fork", json!({ "network": policy })),
                change(&session, "PUT", "", policy.clone()),
            ] {
                reply.assert_error(400, "INVALID_REQUEST_BODY", cause);
            }
        }
        change(&session, "PATCH", "", rules("allow", &["a.test", "*"])).assert_error(
            400,
            "INVALID_REQUEST_BODY",
            "egress[1]",
        );
        let shared = daemon.try_create(json!({ "workspace": workspace, "network": {}, "share_net": true }));
        shared.assert_error(400, "INVALID_REQUEST_BODY", "share_net");
        assert_eq!(session.get("/network").json(200), session.created["network"]);
    });
}
