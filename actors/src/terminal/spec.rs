//! What a terminal starts, and where.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use execd_shell::Script;
use execd_shell::env::expand_directory;
use execd_sys::process::{Environment, ProcessSpec};
use tokio::task::spawn_blocking;

use crate::error::Error;
use crate::session::{Entered, Session};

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

/// A checked request: the process that a terminal starts whenever it needs a new shell.
pub struct TerminalSpec {
    /// It has an absolute `cwd`, and no fds yet.
    pub(super) process: ProcessSpec,
}

impl TerminalSpec {
    /// `env` is what the request's `envs` are added to, and `base` is the default directory.
    fn new(
        request: TerminalRequest,
        shell: &Path,
        env: impl IntoIterator<Item = (OsString, OsString)>,
        base: &Path,
    ) -> Result<Self, Error> {
        request.check().map_err(Error::Invalid)?;
        let added = request.envs.into_iter().map(|(name, value)| (name.into(), value.into()));
        let env: Environment = env.into_iter().chain(added).collect();
        let cwd = request.cwd.map(|cwd| expand_directory(&cwd, &env)).transpose()?;

        let mut argv = vec![shell.into()];
        if shell.ends_with("bash") {
            argv.extend(["--noprofile".into(), "--norc".into()]);
        }
        argv.extend(request.command.into_iter().flat_map(|command| ["-c".into(), command.into()]));
        let cwd = cwd.map_or(base.into(), |cwd| base.join(cwd));
        Ok(Self { process: ProcessSpec { env, cwd: Some(cwd), ..ProcessSpec::new(argv) } })
    }

    /// Fills in `request` from the daemon's own environment and directory, and makes its directory.
    pub async fn for_host(request: TerminalRequest, shell: PathBuf) -> Result<Self, Error> {
        let fill_in = move || {
            let env = execd_sys::process::host::inherited_environment();
            Self::new(request, &shell, env, &std::env::current_dir().unwrap_or_else(|_| "/".into()))
        };
        spawn_blocking(fill_in).await??.make_directory(None).await
    }

    /// Fills in `request` from the session's shell, environment and workspace, and makes its directory.
    pub async fn for_session(request: TerminalRequest, session: &Session) -> Result<Self, Error> {
        let (shell, env) = session.keep_active().await?.shell();
        let workspace = session.start_directory();
        let spec = Self::new(request, &shell, env, &workspace)?;
        if spec.cwd() == workspace { Ok(spec) } else { spec.make_directory(Some(session.clone())).await }
    }

    async fn make_directory(self, session: Option<Session>) -> Result<Self, Error> {
        let (place, _admission) = Entered::new(session).await?;
        place.make_directory(self.cwd()).await?;
        Ok(self)
    }

    fn cwd(&self) -> &Path {
        self.process.cwd.as_deref().expect("`new` sets the directory")
    }
}
