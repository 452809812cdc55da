//! The description of a process to start, on the host or in a sandbox.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::termios::isatty;
use serde::{Deserialize, Serialize};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub type Environment = BTreeMap<OsString, OsString>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// A process to start. It leads a new session and process group, and has default signal
/// dispositions and the fd limit that the daemon started with.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ProcessSpec {
    /// A bare name is looked for on the `PATH` of `env`. A relative path starts at `cwd`.
    pub program: OsString,
    /// With the program's name first.
    pub argv: Vec<OsString>,
    pub env: Environment,
    pub cwd: Option<PathBuf>,
    /// `None` means the executor's own user. A sandbox has others only in the container profile.
    pub user: Option<Credentials>,
    /// Each fd gets its number, which is below 64. Standard streams that are not here are `/dev/null`.
    /// A terminal on standard input becomes the controlling terminal.
    #[serde(skip)]
    pub fds: Vec<(RawFd, OwnedFd)>,
}

impl ProcessSpec {
    /// Runs the program that the first word names.
    pub fn new(argv: Vec<OsString>) -> Self {
        Self { program: argv.first().cloned().unwrap_or_default(), argv, ..Self::default() }
    }

    /// A copy of this spec, with these as its standard streams and no other fds.
    pub fn with_streams(&self, streams: [OwnedFd; 3]) -> Self {
        Self {
            program: self.program.clone(),
            argv: self.argv.clone(),
            env: self.env.clone(),
            cwd: self.cwd.clone(),
            user: self.user.clone(),
            fds: (0..).zip(streams).collect(),
        }
    }

    pub fn has_terminal(&self) -> bool {
        self.fds.iter().any(|(number, fd)| *number == 0 && isatty(fd))
    }

    /// The file to execute, as the calling process sees the filesystem. This blocks.
    pub fn locate(&self) -> io::Result<PathBuf> {
        let program = Path::new(&self.program);
        if self.program.as_bytes().contains(&b'/') {
            return Ok(program.into());
        }
        let path = self.env.get(OsStr::new("PATH")).map_or(OsStr::new(DEFAULT_PATH), OsString::as_os_str);
        find_on_path(program, std::env::split_paths(path)).ok_or_else(|| {
            io::Error::new(io::ErrorKind::NotFound, format!("cannot start {program:?}: not found on PATH"))
        })
    }
}

/// The first executable file called `name` in `directories`. Relative ones are skipped. This blocks.
pub fn find_on_path(
    name: impl AsRef<Path>,
    directories: impl IntoIterator<Item = PathBuf>,
) -> Option<PathBuf> {
    let is_program = |file: &PathBuf| {
        file.is_absolute()
            && file.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
    };
    directories.into_iter().map(|directory| directory.join(&name)).find(is_program)
}
