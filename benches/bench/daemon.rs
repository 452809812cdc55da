//! The daemon under measurement, with default settings and its state on disk.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use tempfile::TempDir;

use crate::baselines::succeed;
use crate::client::Client;

static PEER: OnceLock<String> = OnceLock::new();

/// From now on, `start` gives the daemon at `url`.
pub fn use_peer(url: &str) {
    let address = url.strip_prefix("http://").expect("the URL must begin with http://");
    PEER.get_or_init(|| address.trim_end_matches('/').into());
}

pub fn is_peer() -> bool {
    PEER.get().is_some()
}

/// A daemon for each isolator, with its name. A peer has only its own.
pub fn each_isolator(args: &[&str]) -> Vec<(&'static str, Daemon)> {
    let names: &[&str] = if is_peer() { &["the peer"] } else { &["bwrap", "native"] };
    names.iter().map(|name| (*name, Daemon::start(&[args, &["--isolator", name]].concat()))).collect()
}

pub struct Daemon {
    /// Absent for a peer.
    child: Option<Child>,
    pub address: String,
    directory: TempDir,
}

impl Daemon {
    pub fn start(args: &[&str]) -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        // Otherwise each workspace would lie in this project's repository, and its sessions would mount that too.
        fs::write(directory.path().join(".git"), "").unwrap();
        if let Some(address) = PEER.get() {
            return Self { child: None, address: address.clone(), directory };
        }
        let mut command = Command::new(env!("CARGO_BIN_EXE_execd"));
        command
            .args(["--port=0", "--log-format=text", "--upper-root"])
            .arg(directory.path().join("state"))
            .args(args);
        // Cargo sets this, and it slows the start of every program.
        command.env_remove("LD_LIBRARY_PATH");
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let address =
            log.find_map(|line| Some(line.split_once("listening address=")?.1.split(' ').next()?.to_owned()));
        std::thread::spawn(move || log.for_each(drop));
        Self { child: Some(child), address: address.expect("the daemon does not listen"), directory }
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.address)
    }

    /// Stores the images in an archive, under the names that it gives them.
    pub fn load(&self, archive: &Path) {
        let mut execctl = Command::new(env!("CARGO_BIN_EXE_execctl"));
        succeed(execctl.args(["--url", &self.address, "load"]).arg(archive).stdout(Stdio::null()));
    }

    /// A new directory with this many small files, a hundred to a subdirectory.
    pub fn workspace(&self, name: &str, files: usize) -> PathBuf {
        let root = self.directory.path().join(name);
        fs::create_dir(&root).unwrap();
        for index in 0..files {
            let directory = root.join(format!("d{}", index / 100));
            if index % 100 == 0 {
                fs::create_dir(&directory).unwrap();
            }
            fs::write(directory.join(format!("f{index}.txt")), format!("file {index}\n")).unwrap();
        }
        root
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("a peer has no known pid").id()
    }

    /// The daemon and all that descends from it.
    pub fn family(&self) -> Vec<u32> {
        let (mut family, mut next) = (vec![self.pid()], 0);
        while let Some(pid) = family.get(next) {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let children: String =
                threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
            family.extend(children.split_whitespace().map(|child| child.parse::<u32>().unwrap()));
            next += 1;
        }
        family
    }
}

/// A field of `/proc/<pid>/<file>`, in kB.
pub fn memory_kb(pid: u32, file: &str, field: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    text.lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0)
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.iter_mut().for_each(terminate);
    }
}

pub fn terminate(child: &mut Child) {
    let _ =
        rustix::process::kill_process(rustix::process::Pid::from_child(child), rustix::process::Signal::TERM);
    let _ = child.wait();
}
