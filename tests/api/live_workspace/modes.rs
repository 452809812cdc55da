//! A daemon that is not root reads files whose modes shut their owner out, and leaves them as they are.

use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::files::client::Files;
use crate::support::{Daemon, Events, Session, assert_same, eventually, host};

/// The mode and ctime of all in the workspace and in the layers.
fn modes(daemon: &Daemon, workspace: &Path) -> String {
    let layers = "state/sessions/*/0/upper state/frozen/*/upper";
    host(
        &daemon.path(""),
        &format!("find {workspace:?} {layers} ! -path '*/0/upper' -printf '%p %m %C@\\n' | sort"),
    )
}

fn read_everything(session: &Session) {
    let expected = [
        "deleted gone",
        "deleted gone/x",
        "modified locked",
        "added shut",
        "added shut/deep",
        "added shut/deep/f",
        "added shut/link",
        "added unsearchable",
        "added unsearchable/f",
    ];
    assert_eq!(session.changes(), expected);
    let archive = session.save_diff();
    assert_eq!(host("/".as_ref(), &format!("tar xzOf {archive:?} locked shut/deep/f")), "new\ninside\n");
    let patch = std::fs::read_to_string(session.save_patch()).unwrap();
    for line in ["-old\n", "+new\n", "-was here\n", "+inside\n", "+deep/f\n"] {
        assert!(patch.contains(line), "no {line:?} in the patch");
    }
    // A write is refused only after a scan of the layer.
    Files::of(session).upload("more", vec![0; 256 << 10]).assert_error(413, "LIMIT_EXCEEDED", "cap");
    let mut watch: Events = session.daemon.open("GET", &format!("{}/watch", session.url), &[], b"").into();
    watch.id();
}

#[test]
fn no_read_changes_a_mode_or_a_ctime() {
    let daemon = Daemon::builder().unprivileged(true).env("EXECD_POOL_SIZE", "0").start();
    let workspace =
        daemon.workspace("mkdir gone; echo was here >gone/x; echo old >locked; chmod 0 locked gone/x gone");
    let persist = json!({ "enabled": true, "max_size_bytes": 256 << 10 });
    let session = daemon.create(json!({ "workspace": { "path": workspace, "persist": persist } }));
    session.ok("mkdir -p shut/deep; echo inside >shut/deep/f; ln -s deep/f shut/link
        setfattr -n user.note -v kept shut/deep/f; chmod 0 shut/deep/f shut/deep shut");
    session.checkpoint();
    session.ok("chmod 700 gone; rm -rf gone; chmod 600 locked; echo new >locked; chmod 0 locked
        mkdir unsearchable; touch unsearchable/f; chmod 600 unsearchable");

    let before = modes(&daemon, &workspace);
    read_everything(&session);
    assert_same(&modes(&daemon, &workspace), &before, "a read has changed these");

    let [reader] = daemon.descendants_named("execd-reader")[..] else { panic!("there is not one reader") };
    kill_process(Pid::from_raw(reader).unwrap(), Signal::KILL).unwrap();
    read_everything(&session);

    session.commit();
    let look = "stat -c '%a %n' locked shut shut/deep/f unsearchable; getfattr --only-values -n user.note shut/deep/f";
    assert_eq!(host(&workspace, look), "0 locked\n0 shut\n0 shut/deep/f\n600 unsearchable\nkept");
}

#[test]
fn the_cap_counts_what_lies_in_a_closed_directory() {
    let daemon = Daemon::builder().unprivileged(true).start();
    let persist = json!({ "enabled": true, "max_size_bytes": 256 << 10 });
    let session = daemon.create(json!({ "workspace": { "path": daemon.workspace(""), "persist": persist } }));
    session.run("mkdir -p shut/deep; { chmod 0 shut/deep shut; head -c 1M /dev/zero; } >shut/deep/big");
    eventually("the session is ended", || session.get("").json(200)["status"] == "dead");
}
