//! With no token set, code in a session still cannot drive the test's own daemon.

use serde_json::json;

use crate::support::{Daemon, each_identity, host};

fn status_of(daemon: &Daemon, path: &str) -> String {
    format!(
        "curl -s -o /dev/null -w '%{{http_code}}' http://{}{path} -d '{{\"command\":\"true\"}}'",
        daemon.address
    )
}

#[test]
fn a_session_is_refused_and_local_clients_are_not() {
    each_identity(|daemon, uid_mode| {
        let session =
            daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "uid_mode": uid_mode }));
        let port = daemon.address.rsplit(':').next().unwrap();
        for path in ["/command".to_owned(), format!("/proxy/{port}/command")] {
            let call = status_of(daemon, &path);
            assert_eq!(session.ok(&call), "403");
            assert_eq!(session.ok(&format!("{call} --interface 127.0.0.9")), "403");
            assert_eq!(host(&daemon.path(""), &call), "200");
            assert_eq!(daemon.stream("/command", json!({ "command": call })).finish().stdout(), "200");
        }
        assert_eq!(daemon.get("/v1/isolated/capabilities").json(200)["session_guard"]["state"], "active");
    });
}

#[test]
fn closing_or_hiding_the_socket_does_not_help() {
    let read_only_cgroups =
        "for tree in $(findmnt -rnt cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro $tree; done";
    let daemon = Daemon::builder().prelude(read_only_cgroups).start();
    let (session, _) = daemon.session("");
    let port = daemon.address.rsplit(':').next().unwrap();
    let client = format!(
        r#"python3 - <<'END'
import socket, struct
def send():
    client = socket.create_connection(("127.0.0.1", {port}))
    client.sendall(b'POST /command HTTP/1.1\r\nHost: localhost\r\nContent-Length: 18\r\n\r\n{{"command":"true"}}')
    return client
for _ in range(20):
    send().close()
    reset = send()
    reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    reset.close()
near, far = socket.socketpair()
with send() as client:
    socket.send_fds(near, [b"x"], [client.fileno()])
import time; time.sleep(0.3)
print(socket.socket(fileno=socket.recv_fds(far, 1, 1)[1][0]).recv(12).decode())
END"#
    );
    assert_eq!(session.ok(&client), "HTTP/1.1 403\n");
    assert_eq!(daemon.get("/command").json(200)["commands"], json!([]));
}

#[test]
fn a_session_that_is_given_the_token_may_call() {
    let daemon = Daemon::builder().env("EXECD_ACCESS_TOKEN", "given").start();
    let (session, _) = daemon.session("");
    assert_eq!(session.ok(&status_of(&daemon, "/command")), "401");
    assert_eq!(
        session.ok(&format!("{} -H 'X-EXECD-ACCESS-TOKEN: given'", status_of(&daemon, "/command"))),
        "200"
    );
}

#[test]
fn a_client_that_the_daemon_can_tell_from_no_session_needs_a_token() {
    // As in a container on the host's network, where cgroup v1 leaves every process in one v2 group.
    let contained = || Daemon::builder().prelude("set -- unshare --pid --kill-child --mount-proc \"$@\"");
    let daemon = contained().start();
    let _session = daemon.session("");
    daemon.get("/ping").assert_error(403, "FORBIDDEN", "set an access token");

    let daemon = contained().env("EXECD_ACCESS_TOKEN", "given").start();
    assert_eq!(daemon.session("").0.ok("echo served"), "served\n");
}
