//! What the tests share. Every path that a test touches lies in its daemon's temporary directory.

mod daemon;
mod fault;
mod http;
pub mod images;
mod registry;
mod runner;
mod session;
mod terminal;
mod trees;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

pub use self::daemon::{Builder, Daemon, FIRST_SUBORDINATE_ID, UNPRIVILEGED};
pub use self::fault::{Fault, refusing};
pub use self::http::{Events, Reply, Transcript};
pub use self::registry::{PASSWORD, Registry, USERNAME};
pub use self::runner::{HostDaemon, Route, Runner, Shell};
pub use self::session::Session;
pub use self::terminal::{Client, Terminal};
pub use self::trees::{RENAME, apply_layer, assert_same, seeds, tree};

/// Generous, because it bounds a hang and measures nothing.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// A prelude that runs `file_server.py` for as long as the daemon lives.
pub const FILE_SERVER: &str = concat!(
    "mkdir -p server share; echo 0 >lag; setpriv --pdeathsig KILL /usr/bin/python3 '",
    env!("CARGO_MANIFEST_DIR"),
    "/tests/api/support/file_server.py' >&2 &
    until mountpoint -q share; do kill -0 $!; sleep .02; done"
);

/// Runs `test` with a daemon and a `uid_mode`: both modes as root, then unprivileged.
pub fn each_identity(test: impl Fn(&Daemon, &str)) {
    for (unprivileged, uid_modes) in [(false, &["setpriv", "userns"][..]), (true, &["setpriv"])] {
        let daemon = Daemon::builder().unprivileged(unprivileged).start();
        for uid_mode in uid_modes {
            eprintln!("unprivileged: {unprivileged}, uid_mode: {uid_mode}");
            test(&daemon, uid_mode);
        }
    }
}

/// Waits for something that the daemon gives no event for.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs `code` on the host, in `directory`, and returns what it printed. It must succeed.
#[track_caller]
pub fn host(directory: &Path, code: &str) -> String {
    let output = Command::new("bash").args(["-ec", code]).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "`{code}` failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// A file that scripts/test-images.sh has built, such as `busybox.tar`.
pub fn test_image(name: &str) -> std::path::PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("test-images").join(name);
    assert!(path.exists(), "THESE TESTS NEED {path:?}: run them with `make test`");
    path
}
