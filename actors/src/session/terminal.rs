//! A terminal's shell inside a session. Like a background run, it keeps the session working and holds
//! no admission.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use execd_bwrap::Program;
use execd_shell::Launcher;
use execd_sys::process::terminal::JobControl;
use execd_sys::process::{Exit, Process};
use ractor::ActorRef;
use tokio::time::timeout;

use super::actor::{Message, State};
use super::{Session, Status};
use crate::error::Error;
use crate::terminal::{Mode, Streams, TerminalRequest, TerminalSpec};

/// The directory is entered after exec. Before it, a path through `/proc/self/fd` could name one of
/// init's own descriptors.
const ENTER_DIRECTORY: &str = r#"cd "$1" && unset OLDPWD && shift && exec "$@""#;
const MAKE_DIRECTORY: &str = r#"{ [ -d "$1" ] || command -p mkdir -p "$1"; } && cd "$1""#;
const MAKE_DIRECTORY_TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps the session from idling out, and its layers watched, until it is dropped.
pub struct ActivityGuard {
    actor: ActorRef<Message>,
    launcher: Arc<Launcher>,
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        drop(self.actor.cast(Message::TerminalLeft));
    }
}

impl State {
    pub(super) fn seat_terminal(&mut self, myself: &ActorRef<Message>) -> Result<ActivityGuard, Error> {
        let launcher = self.live.as_ref().ok_or_else(|| self.ended())?.launcher.clone();
        self.terminals += 1;
        Ok(ActivityGuard { actor: myself.clone(), launcher })
    }
}

/// A process that a terminal has in a session.
pub struct SandboxChild {
    process: Process,
    presence: ActivityGuard,
    pub session: Session,
}

impl SandboxChild {
    /// How it ended, or `None` if the session did. This is cancel safe.
    pub async fn wait(&mut self) -> Option<Exit> {
        let exit = self.process.wait().await;
        self.session.record_host_writes();
        exit
    }

    pub async fn control(&self, control: JobControl) {
        // This fails only if the sandbox is gone, and the process with it.
        drop(self.presence.launcher.sandbox.control_jobs(self.process.pid, control).await);
    }
}

impl Session {
    /// Fills in `request` from this session's shell, environment and workspace, and makes its directory.
    pub(crate) async fn prepare_terminal(&self, request: TerminalRequest) -> Result<TerminalSpec, Error> {
        let launcher = self.ask(Message::SeatTerminal).await?.launcher.clone();
        let plan = self.footing().plan.clone();
        let workspace = plan.as_ref().map_or(Path::new("/"), |plan| plan.workspace());
        let spec = TerminalSpec::new(request, &launcher.program, launcher.env.clone(), workspace)?;
        if spec.cwd == workspace {
            return Ok(spec);
        }
        let (streams, mut guest) = self.start_script(MAKE_DIRECTORY, &spec, Mode::Pipe).await?;
        let cause = match timeout(MAKE_DIRECTORY_TIMEOUT, guest.wait()).await {
            Ok(Some(Exit::Code(0))) => return Ok(spec),
            Ok(_) => streams.leftovers().into_iter().flat_map(|(_, bytes)| bytes).collect(),
            Err(_) => {
                guest.control(JobControl::HangUp).await;
                b"its filesystem does not answer".to_vec()
            }
        };
        Err(spec.unusable_directory(String::from_utf8_lossy(&cause).trim()))
    }

    pub(crate) async fn start_terminal(
        &self,
        spec: &TerminalSpec,
        mode: Mode,
    ) -> Result<(Streams, SandboxChild), Error> {
        self.start_script(ENTER_DIRECTORY, spec, mode).await
    }

    /// `script` gets the spec's directory and then its command line as arguments.
    async fn start_script(
        &self,
        script: &str,
        spec: &TerminalSpec,
        mode: Mode,
    ) -> Result<(Streams, SandboxChild), Error> {
        // Held while starting only, so that no process appears in the middle of a commit.
        let _admission = self.share().await?;
        let presence = self.ask(Message::SeatTerminal).await?;
        let sandbox = &presence.launcher.sandbox;
        let view = sandbox.view().ok_or_else(|| io::Error::other("the sandbox has no filesystem"))?;
        let (streams, theirs) = Streams::open(mode, Some(view.root.as_fd()))?;
        let wrapper: [OsString; 5] =
            [spec.argv[0].clone(), "-c".into(), script.into(), "sh".into(), spec.cwd.clone().into()];
        let argv = [&wrapper, &spec.argv[..]].concat();
        let program = Program { argv, env: spec.env.clone(), fd_numbers: vec![0, 1, 2] };
        let process = sandbox.spawn(program, theirs.into()).await?;
        Ok((streams, SandboxChild { process, presence, session: self.clone() }))
    }

    /// Resolves once the session has no sandbox.
    pub async fn ended(&self) {
        drop(self.0.summary.clone().wait_for(|summary| summary.status != Status::Active).await);
    }
}
