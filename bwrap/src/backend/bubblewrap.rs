//! The bubblewrap back end.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fd::fd_path;
use execd_sys::process::find_on_path;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::Isolator;
use crate::config::HOST_NAME;
use crate::fork_server::{ForkRequest, ForkServer, Launch};

const OLDEST_VERSION: [u32; 2] = [0, 8];
const USUAL_NAME: &str = "bwrap";
/// Empty, unless the build named a program to embed.
static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bwrap"));

pub struct Bubblewrap {
    /// Absent for the embedded program.
    program: Option<PathBuf>,
    /// The embedded program. Every sandbox runs this one copy, and so shares its pages.
    in_memory: Option<File>,
    version: String,
    server: ForkServer,
}

impl Bubblewrap {
    /// Looks for `program` and checks its version. `bwrap` means the embedded one, if there is one
    /// and the host lets it run. Otherwise a bare name is looked up on PATH.
    pub fn find(program: &Path) -> io::Result<Self> {
        if EMBEDDED.is_empty() || program != USUAL_NAME {
            return Self::installed(program);
        }
        Self::from_bytes(EMBEDDED).or_else(|cause| {
            Self::installed(program).map_err(|error| {
                io::Error::other(format!("the embedded bubblewrap does not run ({cause}), and {error}"))
            })
        })
    }

    fn installed(program: &Path) -> io::Result<Self> {
        let program = if program.components().count() > 1 {
            std::path::absolute(program)?
        } else {
            let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
            find_on_path(program, std::env::split_paths(&search))
                .ok_or_else(|| io::Error::other(format!("{program:?} is not on PATH; install bubblewrap")))?
        };
        Ok(Self {
            version: checked_version(&program)?,
            program: Some(program),
            in_memory: None,
            server: ForkServer::default(),
        })
    }

    /// A sealed file in memory needs no writable directory, and nothing can swap or change it.
    fn from_bytes(bytes: &[u8]) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        // Kernels before 6.3 refuse EXEC, and later ones may need it.
        let made =
            memfd_create(USUAL_NAME, flags | MemfdFlags::EXEC).or_else(|_| memfd_create(USUAL_NAME, flags));
        let mut file = File::from(made.context("create a file in memory")?);
        file.write_all(bytes)?;
        fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
        let version = checked_version(&fd_path(&file))?;
        Ok(Self { program: None, in_memory: Some(file), version, server: ForkServer::default() })
    }
}

fn checked_version(program: &Path) -> io::Result<String> {
    let output = std::process::Command::new(program).arg("--version").output();
    let text = String::from_utf8_lossy(&output.context(format_args!("run {program:?}"))?.stdout).into_owned();
    let version = text.trim().trim_start_matches("bubblewrap ").to_owned();
    let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    if numbers.as_slice() < OLDEST_VERSION.as_slice() {
        return Err(io::Error::other(format!(
            "{program:?} is version {version:?}; bubblewrap 0.8 is needed"
        )));
    }
    Ok(version)
}

impl Isolator for Bubblewrap {
    fn name(&self) -> &'static str {
        "bwrap"
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn launch(&self, share_net: bool, epoch: u64) -> io::Result<Launch> {
        // There is no --die-with-parent: init exits when the daemon's end of its socket closes.
        let mut words = vec!["--unshare-pid", "--unshare-uts", "--unshare-ipc", "--hostname", HOST_NAME];
        words.extend((!share_net).then_some("--unshare-net"));
        // Bubblewrap reads the whole mount table for each bind, so there is one: the template, which
        // is read-only already and has no devices outside its own /dev.
        words.extend(["--as-pid-1", "--chdir", "/", "--dev-bind", "/", "/", "--"]);
        let request = ForkRequest::Run {
            program: self.program.clone(),
            arguments: words.into_iter().map(Into::into).collect(),
        };
        self.server.launch(&request, self.in_memory.as_ref(), epoch)
    }
}
