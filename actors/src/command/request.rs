//! Turns a request for a command into a running process.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::path::Path;
use std::time::Duration;

use execd_shell::env::{self, MAX_STRING_BYTES};
use execd_sys::process::{Credentials, Process, ProcessSpec, SpawnError};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use tokio::net::unix::pipe;

use super::defaults::{Defaults, HostDefaults, Ids};
use crate::error::Error;
use crate::session::Entered;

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
    pub user: Option<Ids>,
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
    /// A program in the foreground, with no timeout.
    pub(crate) fn argv(words: Vec<String>) -> Self {
        Self {
            invocation: Invocation::Argv(words),
            cwd: None,
            envs: BTreeMap::new(),
            user: None,
            timeout: Duration::ZERO,
            background: false,
        }
    }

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
    pub(super) fn spawn(self, place: &Entered, host: &HostDefaults) -> Result<io::Result<Started>, Error> {
        self.check().map_err(|flaw| Error::Invalid(flaw.into()))?;
        let is_on_host = place.session().is_none();
        let mut defaults = Defaults::find(place, host, self.user)?;
        env::overlay(&mut defaults.env, &self.envs)?;
        let cwd = self.cwd.as_deref().map(|cwd| defaults.resolve(cwd)).transpose()?;
        let Defaults { shell, mut env, directory, user } = defaults;
        if let Some(cwd) = &cwd {
            // Checked here too, so that a bad `cwd` is refused even if the program is missing.
            if is_on_host && !cwd.is_dir() {
                return Err(Error::Invalid(format!("cwd {cwd:?} is not a directory")));
            }
            env.insert("PWD".into(), cwd.into());
        }
        let mut spec = ProcessSpec { env, cwd: cwd.or(directory), user, ..ProcessSpec::default() };
        match self.invocation {
            Invocation::Shell(code) => run_in_shell(&mut spec, &shell, code)?,
            Invocation::Argv(words) => {
                spec.program = words[0].clone().into();
                spec.argv = words.into_iter().map(Into::into).collect();
            }
        }

        // In a sandbox, init gives the pipes to their user.
        let owner = spec.user.as_ref().filter(|_| is_on_host);
        let (stdout, writer) = output_pipe(owner)?;
        let (stderr, error_writer) = if self.background {
            (None, writer.try_clone()?)
        } else {
            output_pipe(owner).map(|(reader, writer)| (Some(reader), writer))?
        };
        spec.fds.extend([(1, writer), (2, error_writer)]);
        match place.executor().spawn_blocking(spec) {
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

fn output_pipe(owner: Option<&Credentials>) -> io::Result<(pipe::Receiver, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    if let Some(owner) = owner {
        // `>/dev/stderr` opens the pipe anew, which only its owner may do.
        let _ = std::os::unix::fs::fchown(&writer, Some(owner.uid), Some(owner.gid));
    }
    fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    Ok((pipe::Receiver::from_owned_fd_unchecked(reader.into())?, writer.into()))
}
