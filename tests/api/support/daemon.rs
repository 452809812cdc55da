//! Starts the binary under test.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{TIMEOUT, host};

/// A uid and gid with no account.
pub const UNPRIVILEGED: u32 = 54321;
pub const FIRST_SUBORDINATE_ID: u32 = 3_000_000;

#[derive(Clone)]
pub struct Builder {
    directory: Arc<TempDir>,
    args: Vec<String>,
    env: Vec<(String, String)>,
    prelude: Option<String>,
    unprivileged: bool,
}

impl Builder {
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// In arguments and variables, `{dir}` stands for the temporary directory.
    pub fn args<'a>(mut self, args: impl IntoIterator<Item = &'a str>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Gives the daemon a private mount namespace, and runs `code` there first.
    pub fn prelude(self, code: &str) -> Self {
        Self { prelude: Some(code.into()), ..self }
    }

    /// Adds to the prelude a disk for the state, which no other test fills or empties. The end of a run finds
    /// a passed cap by the disk's growth, and otherwise only a later walk does.
    pub fn with_own_disk(self) -> Self {
        let owner = if self.unprivileged { UNPRIVILEGED } else { 0 };
        let mount =
            format!("mkdir -p state; mount -t tmpfs -o size=1G,mode=700,uid={owner},gid={owner} disk state");
        let code = format!("{}\n{mount}", self.prelude.as_deref().unwrap_or_default());
        self.prelude(&code)
    }

    pub fn unprivileged(self, unprivileged: bool) -> Self {
        Self { unprivileged, ..self }
    }

    /// An unprivileged daemon whose user has an account and 65,536 subordinate ids, in a private `/etc`.
    pub fn with_subordinate_ids(self) -> Self {
        self.unprivileged(true).prelude(&Self::subordinate_ids_prelude())
    }

    pub fn subordinate_ids_prelude() -> String {
        format!(
            "mkdir -p etc; cp /etc/passwd etc; echo 'tester:x:{UNPRIVILEGED}:{UNPRIVILEGED}::/:/bin/sh' >>etc/passwd
            echo tester:{FIRST_SUBORDINATE_ID}:65536 | tee etc/subuid >etc/subgid
            for file in passwd subuid subgid; do mount --bind etc/$file /etc/$file; done"
        )
    }

    pub fn command(&self) -> Command {
        let (directory, binary) = (self.directory.path(), self.path("execd"));
        let expand = |text: &String| text.replace("{dir}", directory.to_str().unwrap());
        let mut words = Vec::new();
        if let Some(prelude) = &self.prelude {
            let script = format!("{}\nexec \"$@\"", expand(prelude));
            words.extend(["unshare", "--mount", "bash", "-ec", &script, "prelude"].map(String::from));
        }
        if self.unprivileged {
            for owned in [directory, &self.path("home")] {
                chown(owned, Some(UNPRIVILEGED), Some(UNPRIVILEGED)).unwrap();
            }
            words.extend(
                format!("setpriv --reuid={UNPRIVILEGED} --regid={UNPRIVILEGED} --clear-groups")
                    .split(' ')
                    .map(String::from),
            );
        }
        words.push(binary.to_str().unwrap().into());
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args(self.args.iter().map(expand))
            .current_dir(directory)
            .stdin(Stdio::null());
        command
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin")
            .env("HOME", self.path("home"));
        command
            .env("EXECD_PORT", "0")
            // A short name such as `missing` must not send a test to Docker Hub.
            .env("EXECD_ALLOWED_REGISTRIES", "127.0.0.1")
            .env("EXECD_LOG_FORMAT", "text")
            .env("EXECD_UPPER_ROOT", self.path("state"))
            .env("EXECD_POOL_SIZE", "1");
        // Lets the whole suite run with, say, another bubblewrap.
        command.envs(std::env::vars().filter_map(|(name, value)| {
            Some((format!("EXECD_{}", name.strip_prefix("TEST_EXECD_")?), value))
        }));
        command.envs(self.env.iter().map(|(name, value)| (name, expand(value))));
        command
    }

    pub fn start(self) -> Daemon {
        let (mut daemon, address) = self.launch();
        daemon.address = address.recv_timeout(TIMEOUT).expect("the daemon does not listen");
        daemon
    }

    /// For a daemon that logs elsewhere: the caller finds its address.
    pub fn spawn(self) -> Daemon {
        self.launch().0
    }

    fn launch(self) -> (Daemon, mpsc::Receiver<String>) {
        let mut child = self.command().stdout(Stdio::piped()).spawn().unwrap();
        let (log, (announce, address)) = (Arc::new(Mutex::new(String::new())), mpsc::channel());
        let (lines, written) = (BufReader::new(child.stdout.take().unwrap()).lines(), log.clone());
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                *written.lock().unwrap() += &format!("{line}\n");
                if let Some((_, rest)) = line.split_once("listening address=") {
                    let _ = announce.send(rest.split(' ').next().unwrap().to_owned());
                }
            }
        });
        let token =
            self.env.iter().find(|(name, _)| name == "EXECD_ACCESS_TOKEN").map(|(_, token)| token.clone());
        let daemon = Daemon {
            child,
            address: String::new(),
            token,
            log,
            builder: self,
            workspaces: AtomicUsize::new(0),
        };
        (daemon, address)
    }
}

pub struct Daemon {
    child: Child,
    /// Host and port.
    pub address: String,
    /// Sent with every request.
    pub token: Option<String>,
    log: Arc<Mutex<String>>,
    /// Starts another daemon over the same directory.
    pub builder: Builder,
    workspaces: AtomicUsize,
}

impl Daemon {
    pub fn builder() -> Builder {
        assert!(rustix::process::geteuid().is_root(), "THESE TESTS NEED ROOT: run them with `make test`");
        let directory = tempfile::Builder::new().prefix("execd-test-").tempdir_in("/tmp").unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(directory.path().join("home")).unwrap();
        // The build directory may be closed to other users. A child copies, because a file that
        // this process had open for writing could leak into a parallel test's fork, and be busy.
        let programs = format!("'{}' '{}'", env!("CARGO_BIN_EXE_execd"), env!("CARGO_BIN_EXE_execd-init"));
        host(directory.path(), &format!("ln {programs} . 2>/dev/null || cp {programs} ."));
        Builder {
            directory: Arc::new(directory),
            args: Vec::new(),
            env: Vec::new(),
            prelude: None,
            unprivileged: false,
        }
    }

    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.builder.path(name)
    }

    pub fn is_root(&self) -> bool {
        !self.builder.unprivileged
    }

    /// The pids of all that descends from the daemon, zombies included.
    pub fn descendants(&self) -> Vec<i32> {
        let (mut family, mut next) = (vec![self.pid().cast_signed()], 0);
        while let Some(pid) = family.get(next) {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let children: String =
                threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
            family.extend(children.split_whitespace().map(|child| child.parse::<i32>().unwrap()));
            next += 1;
        }
        family.split_off(1)
    }

    pub fn descendants_named(&self, name: &str) -> Vec<i32> {
        let is_named = |pid: &i32| {
            fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|own| own.trim_end() == name)
        };
        self.descendants().into_iter().filter(is_named).collect()
    }

    /// Whether all that descends from it is its fork server.
    pub fn has_no_workload(&self) -> bool {
        self.descendants() == self.descendants_named("execd-forks")
    }

    /// The lines of `/proc/PID/cgroup` that name a session's cgroup, for each shell. Inside, it is the root.
    pub fn session_cgroups(&self) -> String {
        let read = |pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let all: String = self.descendants_named("bash").into_iter().map(read).collect();
        all.split_inclusive('\n').filter(|line| line.contains("execd-session-")).collect()
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// A new directory, filled by `code` and owned by the daemon's user.
    pub fn workspace(&self, code: &str) -> PathBuf {
        let path = self.path(&format!("w{}-{}", self.pid(), self.workspaces.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir(&path).unwrap();
        host(&path, code);
        if self.builder.unprivileged {
            host(&path, &format!("chown -hR {UNPRIVILEGED}:{UNPRIVILEGED} ."));
        }
        path
    }

    /// Runs `code` in the mount namespace that `prelude` gave the daemon.
    pub fn in_namespace(&self, code: &str) -> String {
        assert!(self.builder.prelude.is_some(), "this daemon shares the host's mounts");
        host(
            Path::new("/"),
            &format!("nsenter --mount --target {} bash -ec '{}'", self.pid(), code.replace('\'', r"'\''")),
        )
    }

    /// A field of the daemon's `/proc/<pid>/status`, in kB.
    pub fn memory_kb(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok())
            .unwrap()
    }

    pub fn signal(&mut self, signal: Signal) -> ExitStatus {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // The sandboxes end with it, but outside a container an entrypoint would not.
        let is_running = self.child.try_wait().is_ok_and(|status| status.is_none());
        let is_init = self.builder.args.iter().any(|arg| arg == "--init");
        let workload = if is_running && is_init { self.descendants() } else { Vec::new() };
        self.signal(Signal::KILL);
        for pid in workload.into_iter().filter_map(Pid::from_raw) {
            let _ = kill_process(pid, Signal::KILL);
        }
        if std::thread::panicking() {
            eprintln!("--- daemon log ---\n{}", self.log());
        }
    }
}
