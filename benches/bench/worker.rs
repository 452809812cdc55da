//! Baselines that are programs of their own. Each does one cycle for each byte that it reads, and answers with a byte.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::baselines::succeed;

pub struct Worker(Child);

impl Worker {
    /// Its first cycle is not timed, since that includes its start.
    fn start(command: &mut Command) -> Self {
        command.env_remove("LD_LIBRARY_PATH").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut worker = Self(command.spawn().unwrap());
        worker.cycle();
        worker
    }

    /// Sandlock's Python package, which runs `bash -c true` on a copy-on-write branch of `workspace`.
    pub fn sandlock(workspace: &Path) -> Self {
        let mut python = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/target/bench-venv/bin/python"));
        Self::start(python.args(["-c", include_str!("in_sandlock.py")]).arg(workspace))
    }

    pub fn cycle(&mut self) {
        self.0.stdin.as_mut().unwrap().write_all(b".").unwrap();
        self.0.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("the baseline failed");
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // This closes its input, on which it exits.
        let _ = self.0.wait();
    }
}

/// `floor.c`, compiled.
pub struct Floor(PathBuf);

impl Floor {
    pub fn compile(directory: &Path) -> Self {
        let program = directory.join("floor");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/bench/floor.c");
        succeed(Command::new("cc").args(["-O2", source, "-o"]).arg(&program));
        Self(program)
    }

    /// `parts` are as in its usage.
    pub fn start(&self, workspace: &Path, parts: &[&str]) -> Worker {
        Worker::start(Command::new(&self.0).arg(workspace).arg(std::env::home_dir().unwrap()).args(parts))
    }
}
