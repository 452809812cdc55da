//! Turns a request for a command into a running process.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::path::Path;
use std::time::Duration;

use execd_bwrap::Root;
use execd_shell::env::{self, MAX_STRING_BYTES};
use execd_sys::process::host::inherited_environment;
use execd_sys::process::{Credentials, Executor, Process, ProcessSpec, SpawnError, own_ids};
use nix::unistd::{Gid, User, getgrouplist};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use tokio::net::unix::pipe;

use crate::error::Error;

/// Where a shell finds code that is too long for an argument.
const LONG_CODE_FD: RawFd = 9;
/// How much of a command's text its record keeps.
const MAX_CONTENT_BYTES: usize = 64 << 10;

pub enum Invocation {
    Shell(String),
    Argv(Vec<String>),
}

pub struct CommandRequest {
    pub invocation: Invocation,
    pub cwd: Option<String>,
    pub envs: BTreeMap<String, String>,
    /// A uid, and perhaps a gid.
    pub user: Option<(u32, Option<u32>)>,
    /// Zero means none.
    pub timeout: Duration,
    pub background: bool,
}

pub struct Started {
    pub process: Process,
    pub stdout: pipe::Receiver,
    /// Absent for a background command, whose standard error goes into `stdout`.
    pub stderr: Option<pipe::Receiver>,
}

impl CommandRequest {
    /// The command as its status shows it.
    pub(super) fn content(&self) -> String {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_CONTENT_BYTES)].to_owned();
        match &self.invocation {
            Invocation::Shell(code) => cut(code),
            Invocation::Argv(words) => cut(&words.join(" ")),
        }
    }

    fn check(&self) -> Result<(), &'static str> {
        match &self.invocation {
            Invocation::Shell(code) if code.is_empty() => Err("command is empty"),
            Invocation::Shell(code) if code.contains('\0') => Err("command holds a NUL character"),
            Invocation::Argv(words) if words.first().is_none_or(String::is_empty) => {
                Err("argv names no program")
            }
            Invocation::Argv(words) if words.iter().any(|word| word.contains('\0')) => {
                Err("argv holds a NUL character")
            }
            _ if self.user.is_some_and(|(uid, gid)| uid == u32::MAX || gid == Some(u32::MAX)) => {
                Err("uid and gid must be below 4294967295")
            }
            _ => Ok(()),
        }
    }

    /// The outer error refuses the request. The inner one is the command's outcome. This blocks.
    pub(super) fn spawn(
        self,
        executor: &dyn Executor,
        shell: &Path,
        envs_file: &Path,
    ) -> Result<io::Result<Started>, Error> {
        self.check().map_err(|flaw| Error::Invalid(flaw.into()))?;
        let account = self.user.and_then(|(uid, _)| Root::Host.account(uid));
        let mut inherited = inherited_environment();
        if self.user.is_some_and(|(uid, _)| uid != own_ids().0) {
            env::set_account(&mut inherited, account.as_ref());
        }
        let mut spec = ProcessSpec { env: env::load_over(inherited, envs_file), ..ProcessSpec::default() };
        env::overlay(&mut spec.env, &self.envs)?;
        if let Some(cwd) = &self.cwd {
            let cwd = std::path::absolute(Path::new(".").join(env::expand_directory(cwd, &spec.env)?))?;
            // Checked here too, so that a bad `cwd` is refused even if the program is missing.
            if !cwd.is_dir() {
                return Err(Error::Invalid(format!("cwd {cwd:?} is not a directory")));
            }
            spec.env.insert("PWD".into(), cwd.clone().into());
            spec.cwd = Some(cwd);
        }
        spec.user = self.user.and_then(|(uid, gid)| credentials(uid, gid, account));
        match self.invocation {
            Invocation::Shell(code) => run_in_shell(&mut spec, shell, code)?,
            Invocation::Argv(words) => {
                spec.program = words[0].clone().into();
                spec.argv = words.into_iter().map(Into::into).collect();
            }
        }

        let (stdout, writer) = output_pipe(spec.user.as_ref())?;
        let (stderr, error_writer) = if self.background {
            (None, writer.try_clone()?)
        } else {
            output_pipe(spec.user.as_ref()).map(|(reader, writer)| (Some(reader), writer))?
        };
        spec.fds.extend([(1, writer), (2, error_writer)]);
        match executor.spawn_blocking(spec) {
            Ok(process) => Ok(Ok(Started { process, stdout, stderr })),
            Err(SpawnError::Io(error)) => Ok(Err(error)),
            Err(refusal @ SpawnError::Directory(..)) => Err(Error::Invalid(refusal.to_string())),
        }
    }
}

fn run_in_shell(spec: &mut ProcessSpec, shell: &Path, mut code: String) -> io::Result<()> {
    if code.len() >= MAX_STRING_BYTES {
        let mut file = File::from(memfd_create("command", MemfdFlags::CLOEXEC)?);
        write!(file, "exec {LONG_CODE_FD}<&-; {code}")?;
        spec.fds.push((LONG_CODE_FD, file.into()));
        code = format!(". /proc/self/fd/{LONG_CODE_FD}");
    } else if code.starts_with(['-', '+']) {
        // The shell would take it for an option.
        code.insert(0, ' ');
    }
    let name: OsString = shell.file_name().unwrap_or_default().into();
    spec.program = shell.into();
    spec.argv = vec![name, "-c".into(), code.into()];
    Ok(())
}

/// The ids and groups to switch to. `None` if an unprivileged daemon is asked for its own ids.
fn credentials(uid: u32, gid: Option<u32>, account: Option<User>) -> Option<Credentials> {
    let (own_uid, own_gid) = own_ids();
    if own_uid != 0 && uid == own_uid && gid.is_none_or(|gid| gid == own_gid) {
        return None;
    }
    // Never the daemon's group, which is often root's.
    let gid = gid.or(account.as_ref().map(|account| account.gid.as_raw())).unwrap_or(uid);
    let groups =
        account.and_then(|account| getgrouplist(&CString::new(account.name).ok()?, account.gid).ok());
    Some(Credentials { uid, gid, groups: groups.into_iter().flatten().map(Gid::as_raw).collect() })
}

fn output_pipe(owner: Option<&Credentials>) -> io::Result<(pipe::Receiver, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    if let Some(owner) = owner {
        // `>/dev/stderr` opens the pipe anew, which only its owner may do.
        let _ = std::os::unix::fs::fchown(&writer, Some(owner.uid), Some(owner.gid));
    }
    fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    Ok((pipe::Receiver::from_owned_fd_unchecked(reader.into())?, writer.into()))
}
