//! What a terminal starts, and where.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use execd_shell::Script;
use execd_shell::env::expand_directory;
use tokio::task::spawn_blocking;

use crate::error::Error;

/// The kernel's limit on one argument or variable, less its terminator.
const MAX_STRING_BYTES: usize = (128 << 10) - 1;

pub struct TerminalRequest {
    /// `~` and `$NAME` are expanded. It is made if it is missing.
    pub cwd: Option<String>,
    /// Runs in place of an interactive shell.
    pub command: Option<String>,
    pub envs: BTreeMap<String, String>,
}

impl TerminalRequest {
    fn check(&self) -> Result<(), String> {
        let command = self.command.iter().map(|command| ("command".into(), command.len(), command));
        let cwd = self.cwd.iter().map(|cwd| ("cwd".into(), cwd.len(), cwd));
        let envs =
            self.envs.iter().map(|(name, text)| (format!("envs.{name}"), name.len() + 1 + text.len(), text));
        for (field, length, text) in envs.chain(command).chain(cwd) {
            if length > MAX_STRING_BYTES {
                return Err(format!("{field} exceeds {MAX_STRING_BYTES} bytes"));
            } else if text.contains('\0') {
                return Err(format!("{field} holds a NUL character"));
            }
        }
        Script { envs: self.envs.clone(), ..Script::default() }.check()
    }
}

pub struct TerminalSpec {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// Absolute.
    pub cwd: PathBuf,
}

impl TerminalSpec {
    /// `env` is what the request's `envs` are added to, and `base` is the default directory.
    pub fn new(
        request: TerminalRequest,
        shell: &Path,
        env: impl IntoIterator<Item = (OsString, OsString)>,
        base: &Path,
    ) -> Result<Self, Error> {
        request.check().map_err(Error::Invalid)?;
        let added = request.envs.into_iter().map(|(name, value)| (name.into(), value.into()));
        let env: BTreeMap<OsString, OsString> = env.into_iter().chain(added).collect();
        let cwd = request.cwd.map(|cwd| expand_directory(&cwd, &env)).transpose()?;

        let mut argv = vec![shell.into()];
        if shell.ends_with("bash") {
            argv.extend(["--noprofile".into(), "--norc".into()]);
        }
        argv.extend(request.command.into_iter().flat_map(|command| ["-c".into(), command.into()]));
        Ok(Self { argv, env: env.into_iter().collect(), cwd: cwd.map_or(base.into(), |cwd| base.join(cwd)) })
    }

    /// Fills in `request` from the daemon's own environment and directory, and makes its directory.
    pub async fn for_host(request: TerminalRequest, shell: PathBuf) -> Result<Self, Error> {
        spawn_blocking(move || {
            let env = execd_sys::process::host::inherited_environment().into_iter();
            let base = std::env::current_dir().unwrap_or_else(|_| "/".into());
            let spec = Self::new(request, &shell, env, &base)?;
            std::fs::create_dir_all(&spec.cwd).map_err(|error| spec.unusable_directory(error))?;
            Ok(spec)
        })
        .await?
    }

    pub fn unusable_directory(&self, cause: impl Display) -> Error {
        Error::Invalid(format!("cwd {:?} cannot be used as a directory: {cause}", self.cwd))
    }
}
