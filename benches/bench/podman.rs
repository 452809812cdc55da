//! Podman as a baseline, with a store and cgroups of its own.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::baselines::{bash, succeed};

/// The name under which `debian_archive` loads.
pub const DEBIAN: &str = "debian:latest";

/// A file that `scripts/test-images.sh` has built.
pub fn built_image(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/test-images").join(name);
    assert!(path.exists(), "{path:?} is missing: run the benchmark with `make bench`");
    path
}

pub fn debian_archive() -> PathBuf {
    built_image("debian-docker.tar")
}

/// Its containers change the host's mounts, which empties a daemon's pool. So measure it apart.
pub struct Podman {
    directory: TempDir,
    cgroup: String,
}

impl Podman {
    /// It has the image `DEBIAN`.
    pub fn start() -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let podman = Self { directory, cgroup: format!("execd-bench-podman-{}", std::process::id()) };
        succeed(podman.command().args(["load", "--quiet", "--input"]).arg(debian_archive()));
        podman
    }

    /// `podman`, with its global flags.
    pub fn command(&self) -> Command {
        let mut podman = Command::new("podman");
        for flag in ["root", "runroot", "tmpdir", "network-config-dir"] {
            podman.arg(format!("--{flag}")).arg(self.directory.path().join(flag));
        }
        podman.args(["--storage-driver=overlay", "--runtime=/usr/sbin/runc"]);
        podman.args(["--cgroup-manager=cgroupfs", "--events-backend=none"]);
        podman.stdin(Stdio::null()).stdout(Stdio::null());
        podman
    }

    /// `podman run`, up to the caller's own flags. It has no network, so the host's stays as it is.
    pub fn run(&self) -> Command {
        let mut run = self.command();
        run.args(["run", "--pull=never", "--network=none", &format!("--cgroup-parent=/{}", self.cgroup)]);
        // Its defaults are above some hosts' hard limits.
        run.args(["--ulimit=nofile=1024", "--ulimit=nproc=1024"]);
        run
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        let _ = self.command().args(["rm", "--all", "--force", "--time=0"]).status();
        let cgroups = format!("/sys/fs/cgroup/{{,*/}}{}", self.cgroup);
        let clean_up = format!("umount root/overlay; find {cgroups} -depth -type d -delete");
        let _ = bash(&clean_up).current_dir(&self.directory).stderr(Stdio::null()).status();
    }
}
