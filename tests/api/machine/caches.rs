//! Directories that the daemon's variables name.

use serde_json::json;

use super::{STRANGER, session_with};
use crate::support::{Daemon, host};

const WRITE: &str = r#"mkdir -p "$XDG_CACHE_HOME/tool" && echo "$XDG_CACHE_HOME""#;

#[test]
fn a_cache_outside_the_home_is_read_and_written_but_not_changed() {
    // `/mnt` is read-only in a session, where the test's own directory is not there at all.
    let prelude = "mkdir -p mnt/{cache,cargo}; echo warm >mnt/cache/old; mount --bind mnt /mnt";
    let builder = Daemon::builder().prelude(prelude).args(["--allowed-writable", "/mnt"]);
    let daemon = builder.env("XDG_CACHE_HOME", "/mnt/cache").env("CARGO_HOME", "/mnt/cargo").start();
    for _ in 0..2 {
        let session = session_with(&daemon, json!({}));
        assert_eq!(
            session.ok(&format!("cat /mnt/cache/*; {WRITE}; touch $CARGO_HOME/x")),
            "warm\n/mnt/cache\n"
        );
    }
    assert_eq!(host(&daemon.path("mnt"), "find . -mindepth 2"), "./cache/old\n");

    let stranger = session_with(&daemon, json!({ "uid": STRANGER }));
    assert_eq!(stranger.ok(WRITE), stranger.ok("echo ~/.cache"));
    session_with(&daemon, json!({ "env_passthrough": { "mode": "allow" } })).fails("touch /mnt/cache/x");
    session_with(&daemon, json!({ "hide": ["/mnt"] })).fails("test -e /mnt/cache/old");
    session_with(&daemon, json!({ "extra_writable": ["/mnt/cache"] })).ok(WRITE);
    assert!(daemon.path("mnt/cache/tool").is_dir());
}

#[test]
fn a_missing_cache_moves_to_the_home_unless_the_session_can_make_it() {
    let builder =
        Daemon::builder().prelude("mkdir mnt; mount --bind mnt /mnt").args(["--allowed-writable", "/mnt"]);
    let daemon = builder.env("XDG_CACHE_HOME", "/mnt/cache").start();
    let session = session_with(&daemon, json!({}));
    assert_eq!(session.ok(WRITE), session.ok("echo ~/.cache"));
    assert_eq!(session_with(&daemon, json!({ "extra_writable": ["/mnt"] })).ok(WRITE), "/mnt/cache\n");
}
