//! Checkpoints, forks, resets, limits and restarts of a session on an image.

use rustix::process::Signal;
use serde_json::json;

use super::{BASE, each_daemon, load, on_image};
use crate::support::{Daemon, Events, eventually};

#[test]
fn the_whole_root_and_the_shells_state_branch() {
    each_daemon(|daemon| {
        load(daemon, "base", json!({}), &[BASE]);
        let session = on_image(daemon, "base");
        let look = "echo $PWD $A $(cat /tmp/t /var/tmp/v ~/h) $(ls /bin/vi 2>/dev/null) $(cat /etc/hostname)";
        session.ok("echo t >/tmp/t; echo v >/var/tmp/v; echo h >~/h; rm /bin/vi; cd /home; export A=1");
        let first = session.checkpoint();
        session.ok("echo T >/tmp/t; A=2");
        // A process holds the root, so this checkpoint is a copy.
        session.background("sleep 1000");
        let second = session.checkpoint();
        assert_eq!(session.fork(json!({}))[0].ok(look), "/home 2 T v h sandbox\n");

        // The mounts move with their parents, and come back.
        session.ok("mv /etc /moved 2>/dev/null; rm -rf /tmp /var /root /home /bin");
        session.roll_back(&first);
        assert_eq!(session.ok(look), "/home 1 t v h sandbox\n");
        session.roll_back(&second);
        assert_eq!(session.ok(look), "/home 2 T v h sandbox\n");
        session.post("/reset", json!({})).json(200);
        assert_eq!(session.ok("echo $PWD ${A-none} /tmp/* /bin/vi*"), "/ none /tmp/* /bin/vi\n");
        assert_eq!(session.fork(json!({ "checkpoint_id": first }))[0].ok(look), "/home 1 t v h sandbox\n");

        let mut events: Events = daemon.open("GET", &format!("{}/watch", session.url), &[], b"").into();
        session.ok("touch /watched");
        assert_eq!(events.find(|event| event["type"] == "change").unwrap()["path"], "watched");
    });
}

#[test]
fn a_fork_can_be_a_user_that_its_parent_made() {
    let daemon = Daemon::start();
    load(&daemon, "base", json!({}), &[BASE]);
    let session = on_image(&daemon, "base");
    session.ok("echo agent:x:2000:77::/home/agent:/bin/sh >>/etc/passwd; echo agents:x:77: >>/etc/group
        sed -i '/^staff/s/$/,agent/' /etc/group; mkdir /home/agent; chown agent /home/agent");
    let fork = &session.fork(json!({ "uid": 2000, "share_net": false }))[0];
    assert_eq!(fork.ok("touch ~/own; echo $(whoami) $(id -Gn) $HOME"), "agent agents staff /home/agent\n");
}

#[test]
fn the_cap_ends_a_session_that_fills_its_root() {
    let daemon = Daemon::start();
    load(&daemon, "base", json!({}), &[BASE]);
    let root = json!({ "path": "/", "persist": { "max_size_bytes": 1 << 20 } });
    let session = daemon.create(json!({ "image": "base", "overlays": [root] }));
    session.ok("echo small >/tmp/small");
    session.run("head -c 2000000 /dev/urandom >/tmp/large");
    eventually("the session is dead", || session.get("").json(200)["status"] == "dead");
    assert!(session.changes().contains(&"added tmp/small".into()));
}

#[test]
fn a_retained_session_keeps_its_image_through_a_delete_and_a_crash() {
    let mut daemon = Daemon::start();
    load(&daemon, "base", json!({}), &[BASE]);
    let session = daemon
        .create(json!({ "image": { "uri": "base", "auth": { "username": "me", "password": "sesame" } } }));
    session.ok("echo more >>/etc/group");
    session.checkpoint();
    daemon.delete("/v1/images?uri=base").json(200);
    session.ok("rm /bin/vi");
    let created = session.created;
    daemon.signal(Signal::KILL);
    assert_eq!(crate::support::host(&daemon.path("state/sessions"), "grep -rl sesame . || true"), "");

    let daemon = daemon.builder.clone().start();
    let session = daemon.attach(created);
    assert_eq!(session.changes(), ["deleted bin/vi", "modified etc/group"]);
    assert!(session.get("/diff?format=patch").text().contains(" staff:x:50:user\n+more\n"));
}
