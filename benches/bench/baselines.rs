//! What the daemon is compared with.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

/// Without the library path that Cargo sets, which would slow the baseline.
pub fn succeed(command: &mut Command) {
    assert!(command.env_remove("LD_LIBRARY_PATH").status().unwrap().success(), "{command:?}");
}

pub fn bash(code: &str) -> Command {
    let mut bash = Command::new("/bin/bash");
    bash.args(["-c", code]).env_remove("LD_LIBRARY_PATH");
    bash
}

/// Bubblewrap alone, with an overlay on `workspace`. This takes bubblewrap 0.11.
pub fn bwrap(workspace: &Path) -> Command {
    let mut bwrap = Command::new("bwrap");
    bwrap.args(
        "--unshare-pid --unshare-uts --unshare-ipc --ro-bind / / --tmpfs /tmp --dev /dev --proc /proc"
            .split(' '),
    );
    bwrap.arg("--overlay-src").arg(workspace).arg("--tmp-overlay").arg(workspace);
    bwrap
}

pub fn bare_bwrap(workspace: &Path) {
    succeed(bwrap(workspace).arg("/bin/true"));
}

/// A container that runs `true`: runc's default one, over this machine's `/usr`.
pub struct Runc {
    bundle: PathBuf,
    started: AtomicUsize,
}

impl Runc {
    pub fn new(bundle: PathBuf) -> Self {
        succeed(
            bash("mkdir -p rootfs/usr && cp -P /bin /lib* rootfs && /usr/sbin/runc spec")
                .current_dir(&bundle),
        );
        let path = bundle.join("config.json");
        let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        (config["process"]["args"], config["process"]["terminal"]) = (json!(["/bin/true"]), json!(false));
        let usr =
            json!({ "destination": "/usr", "type": "bind", "source": "/usr", "options": ["rbind", "ro"] });
        config["mounts"].as_array_mut().unwrap().push(usr);
        std::fs::write(path, config.to_string()).unwrap();
        Self { bundle, started: AtomicUsize::new(0) }
    }

    pub fn run(&self) {
        let name =
            format!("execd-bench-{}-{}", std::process::id(), self.started.fetch_add(1, Ordering::Relaxed));
        let mut runc = Command::new("/usr/sbin/runc");
        succeed(runc.args(["--root", "state", "run", &name]).current_dir(&self.bundle).stdin(Stdio::null()));
    }
}
