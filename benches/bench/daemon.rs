//! The daemon under measurement, with default settings and its state on disk.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::client::Client;

pub struct Daemon {
    child: Child,
    pub address: String,
    directory: TempDir,
}

impl Daemon {
    pub fn start(args: &[&str]) -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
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
        Self { child, address: address.expect("the daemon does not listen"), directory }
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.address)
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
        self.child.id()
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
        terminate(&mut self.child);
    }
}

pub fn terminate(child: &mut Child) {
    let _ =
        rustix::process::kill_process(rustix::process::Pid::from_child(child), rustix::process::Signal::TERM);
    let _ = child.wait();
}
