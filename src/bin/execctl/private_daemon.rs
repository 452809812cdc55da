//! An execd for one command: its own directory, port and token, and none of the user's settings.

use std::env;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use execd_conf::is_daemon_variable;
use execd_sys::process::find_on_path;
use rustix::fs::{Access, access, statfs};
use uuid::Uuid;

use crate::client::Client;
use crate::watchdog::{self, KEEP};

const DIRECTORY_PREFIX: &str = "execctl-";
const OVERLAYFS_MAGIC: rustix::fs::FsWord = 0x794c_7630;
/// Like the daemon's own variables, these would configure it, or have it report to someone.
const FOREIGN_PREFIXES: [&str; 3] = ["OPENSANDBOX_", "OTEL_", "JUPYTER_"];
/// These say how isolation works on this host, and how it reaches registries, so they pass.
const HOST_SETTINGS: [&str; 9] = [
    "EXECD_BWRAP_PATH",
    "EXECD_ISOLATOR",
    "EXECD_SECCOMP_PROFILE",
    "EXECD_SHELL",
    "EXECD_ALLOWED_REGISTRIES",
    "EXECD_INSECURE_REGISTRIES",
    "EXECD_REGISTRY_AUTH_FILE",
    "EXECD_REGISTRY_CA_FILE",
    "EXECD_REGISTRY_MIRRORS",
];

pub struct PrivateDaemon {
    pub client: Client,
    pub directory: PathBuf,
    _watchdog: Watchdog,
}

struct Watchdog(Child);

impl Drop for Watchdog {
    fn drop(&mut self) {
        // `wait` closes its standard input, which tells it to clean up.
        let _ = self.0.wait();
    }
}

/// A new name for a daemon's directory. Layers cannot lie on an overlay, and a `workspace` should not
/// see them come and go.
pub fn new_directory(workspace: Option<&Path>) -> Result<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let places = [
        variable("TMPDIR"),
        Some("/var/tmp".into()),
        Some("/tmp".into()),
        variable("HOME"),
        Some("/dev/shm".into()),
    ];
    let place = places.into_iter().flatten().flat_map(fs::canonicalize).find(|place| {
        place.is_dir()
            && access(place, Access::WRITE_OK).is_ok()
            && statfs(place).is_ok_and(|found| found.f_type != OVERLAYFS_MAGIC)
            && workspace.is_none_or(|workspace| !place.starts_with(workspace))
    });
    let place = place.context(
        "there is nowhere to hold the changes; set TMPDIR to a directory outside this one, and not on an overlay",
    )?;
    Ok(place.join(format!("{DIRECTORY_PREFIX}{}", &Uuid::new_v4().simple().to_string()[..12])))
}

/// Checks that `path` is a directory that was kept, since it will be removed in the end.
pub fn kept_directory(path: &Path) -> Result<PathBuf> {
    let real = fs::canonicalize(path).with_context(|| format!("cannot find {path:?}"))?;
    let is_named = real.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DIRECTORY_PREFIX));
    ensure!(is_named && real.join(KEEP).is_file(), "{path:?} holds no changes that `execctl try` kept");
    Ok(real)
}

fn find_execd() -> Result<PathBuf> {
    let beside = env::current_exe()?.parent().map(PathBuf::from);
    let search = env::var_os("PATH").unwrap_or_default();
    find_on_path("execd", beside.into_iter().chain(env::split_paths(&search)))
        .context("`execd` is neither beside execctl nor on PATH; install the two together")
}

impl PrivateDaemon {
    /// With `may_limit` it looks for cgroups, as an ordinary daemon does.
    pub fn start(directory: PathBuf, may_limit: bool) -> Result<Self> {
        let token = Uuid::new_v4().to_string();
        let (log, log_writer) = io::pipe()?;
        let mut command = Command::new(env::current_exe()?);
        command.arg(watchdog::COMMAND).arg(&directory).arg(find_execd()?);
        command.arg("--upper-root").arg(directory.join("state")).arg("--allowed-writable").arg(&directory);
        command.args(["--host=127.0.0.1", "--port=0", "--pool-size=0", "--graceful-shutdown-timeout=0"]);
        // The user's disk is the limit, and a pager may hold the output for as long as it likes.
        command.args(["--upper-max-bytes=0", "--upper-total-max-bytes=0", "--diff-max-bytes=0"]);
        command.args(["--stall-timeout=3650d", "--retain=3650d"]);
        // The hooks in the home directory are those of the container's own daemon.
        command.arg("--lifecycle-config=/dev/null");
        if !may_limit {
            // This directory is no cgroup, so the daemon leaves the real ones alone.
            command.arg("--cgroup-root").arg(&directory);
        }
        for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            let is_foreign =
                is_daemon_variable(&name) || FOREIGN_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
            if is_foreign && !HOST_SETTINGS.contains(&name.as_str()) {
                command.env_remove(name);
            }
        }
        // Inside a session, only the usual temporary directories take writes.
        command.env_remove("TMPDIR").env("EXECD_ACCESS_TOKEN", &token).current_dir("/");
        command.stdin(Stdio::piped()).stdout(log_writer.try_clone()?).stderr(log_writer);
        let child = Watchdog(command.spawn().context("cannot start the private daemon")?);
        // `command` holds the log's writing end, and the log must end if the daemon does.
        drop(command);

        let mut log = BufReader::new(log);
        let client = Client::new(&await_address(&mut log)?, Some(token), None)?;
        std::thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        Ok(Self { client, directory, _watchdog: child })
    }

    /// Has the directory outlive this process, until `discard`.
    pub fn keep(&self) -> Result<()> {
        let marker = self.directory.join(KEEP);
        File::create(&marker).map(drop).with_context(|| format!("cannot make {marker:?}"))
    }

    pub fn discard(&self) -> Result<()> {
        match fs::remove_file(self.directory.join(KEEP)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot give up {:?}", self.directory)),
        }
    }
}

fn await_address(log: impl BufRead) -> Result<String> {
    let mut last = String::from("it said nothing");
    for line in log.lines() {
        last = line?;
        if let Some((_, rest)) = last.split_once("127.0.0.1:").filter(|_| last.contains("listening")) {
            let port: String = rest.chars().take_while(char::is_ascii_digit).collect();
            return Ok(format!("127.0.0.1:{port}"));
        }
    }
    bail!("the private daemon did not start: {last}")
}
