//! The session's host name and its user.

use serde_json::json;

use super::{STRANGER, session_with};
use crate::support::{Daemon, UNPRIVILEGED, each_identity, host};

/// Gives the daemon an `/etc` that a test may edit.
const OWN_ETC: &str = "mkdir etc work; mount -t overlay o -o lowerdir=/etc,upperdir=etc,workdir=work /etc";

#[test]
fn the_host_name_resolves_and_any_uid_has_an_account() {
    each_identity(|daemon, uid_mode| {
        let uid = if daemon.is_root() { STRANGER } else { UNPRIVILEGED };
        for share_net in [true, false] {
            let session =
                session_with(daemon, json!({ "uid": uid, "uid_mode": uid_mode, "share_net": share_net }));
            assert_eq!(
                session.ok("hostname -i; hostname -f; cat /etc/hostname"),
                "127.0.0.1\nsandbox\nsandbox\n"
            );
            assert_eq!(session.ok("getent hosts 127.0.0.1 | awk 'NR == 1 { print $2 }'"), "localhost\n");
            assert_eq!(session.ok("whoami; id -gn; id -un 0"), "sandbox\nsandbox\nroot\n");
            assert!(session.ok("ssh -G localhost").contains("user sandbox\n"));
            // Java takes its `user.home` from the account, and not from the variable.
            session.ok(
                r#"home=$(getent passwd $(id -u) | cut -d: -f6); test "$home" = "$HOME" && touch "$home/x""#,
            );
            session.fails("echo >>/etc/hosts");
            session.fails("echo >>/etc/passwd");
            assert_eq!(session.changes(), [""; 0]);
        }
    });
}

#[test]
fn a_new_session_sees_what_the_host_has_added() {
    let daemon = Daemon::builder().prelude(OWN_ETC).env("HOSTNAME", "outer").start();
    let body = json!({ "workspace": { "path": daemon.workspace("") }, "uid": STRANGER });
    // The third comes from the pool.
    for _ in 0..3 {
        assert_eq!(daemon.create(body.clone()).ok("whoami; printenv HOSTNAME"), "sandbox\nsandbox\n");
    }
    daemon.in_namespace("printf '192.0.2.7 added' >>/etc/hosts");
    assert_eq!(
        daemon.create(body.clone()).ok("getent hosts added sandbox | xargs"),
        "192.0.2.7 added 127.0.0.1 sandbox\n"
    );
    daemon.in_namespace(&format!("echo ada:x:{STRANGER}:0::/:/bin/sh >>/etc/passwd"));
    assert_eq!(daemon.create(body).ok("whoami"), "ada\n");
}

#[test]
fn a_workspace_on_etc_shows_its_own_files() {
    let daemon = Daemon::builder()
        .prelude("mkdir etc; cp -a /etc/{passwd,group,hosts} etc; mount --bind etc /etc")
        .start();
    let session = daemon.session_on("/etc".as_ref());
    session.ok("echo one >/etc/hosts");
    let checkpoint = session.checkpoint();
    session.ok("echo two >/etc/hosts");
    session.roll_back(&checkpoint);
    assert_eq!(session.ok("cat /etc/hosts"), "one\n");
    assert_eq!(session.changes(), ["modified hosts"]);
}

#[test]
fn an_overlay_on_the_root_holds_the_home_and_the_accounts() {
    // The test's own directory will not do as the home, since `/tmp` is private.
    let daemon = Daemon::builder().env("HOME", "/usr/share").start();
    let session = daemon.create(json!({ "overlays": [{ "path": "/" }] }));
    let checkpoint = session.checkpoint();
    session.ok("touch ~/execd-test; echo '192.0.2.7 added' >>/etc/hosts; hostname -i");
    assert_eq!(session.diff_names(), ["usr/", "usr/share/", "usr/share/execd-test"]);
    session.fork(json!({}))[0].ok("test -e ~/execd-test");
    session.roll_back(&checkpoint);
    session.fails("test -e ~/execd-test");
    assert_eq!(host("/usr/share".as_ref(), "ls | grep -c execd-test || true"), "0\n");

    let name = |uid: u32| session.fork(json!({ "uid": uid }))[0].ok("whoami; hostname -i");
    session.ok(&format!("echo ada:x:{STRANGER}:0::/:/bin/sh >>/etc/passwd"));
    assert_eq!([name(STRANGER), name(STRANGER + 1)], ["ada\n127.0.0.1\n", "sandbox\n127.0.0.1\n"]);
}

#[test]
fn a_containers_root_can_add_host_names() {
    let daemon = Daemon::builder().env("EXECD_ALLOW_CONTAINER_PROFILE", "true").start();
    let editor = session_with(&daemon, json!({ "profile": "container" }));
    assert_eq!(
        editor.ok("echo '192.0.2.7 added' >>/etc/hosts; getent hosts added | xargs; hostname -i"),
        "192.0.2.7 added\n127.0.0.1\n"
    );
    session_with(&daemon, json!({ "profile": "container" })).fails("grep added /etc/hosts");
}
