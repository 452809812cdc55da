//! Terminals: shells that outlive their connections, with one holder and any viewers.
//!
//! The actor decides who attaches and when a shell starts. Bytes never pass through its mailbox: a
//! task for each shell moves them between its streams, the log and the holder.

mod actor;
mod attachment;
mod output;
mod process;
mod shell_process;
mod spec;
mod streams;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_budget::Reservation;
use execd_bwrap::Root;
use execd_conf::LiveSettings;
pub use execd_shell::log::StdStream;
use ractor::ActorRef;
use tokio::sync::{Mutex, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use uuid::Uuid;

use self::actor::{Message, State, TerminalActor};
pub use self::attachment::{Attachment, Event, EventReader, Refusal, Role};
use self::output::TerminalOutput;
pub use self::shell_process::ShellProcess;
pub use self::spec::{TerminalRequest, TerminalSpec};
pub use self::streams::{Mode, Streams};
use crate::ask::ask;
use crate::error::Error;
use crate::registry::Registry;
use crate::session::Session;
use crate::supervisor::Supervisor;

/// How long a delete waits for the shell to go, and a shutdown for clients to hear of it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Terminals {
    supervisor: Supervisor,
    /// A terminal counts against `max_terminals` for as long as it is here.
    registry: Arc<Registry<Terminal>>,
    host_shell: PathBuf,
    /// Held from counting the terminals to adding one.
    adding: Mutex<()>,
    clients: TaskTracker,
}

impl Terminals {
    pub async fn start(settings: LiveSettings, supervisor: Supervisor) -> io::Result<Self> {
        let chosen = settings.get().shell.clone();
        Ok(Self {
            supervisor,
            registry: Arc::default(),
            host_shell: spawn_blocking(move || Root::Host.find_shell(chosen.as_deref())).await?,
            adding: Mutex::default(),
            clients: TaskTracker::new(),
        })
    }

    pub fn get(&self, id: &str) -> Option<Terminal> {
        self.registry.find(id)
    }

    /// Starts nothing: the first holder does. The terminal is on the host unless there is a `session`.
    pub async fn create(
        self: &Arc<Self>,
        request: TerminalRequest,
        session: Option<Session>,
    ) -> Result<Terminal, Error> {
        let terminals = self.clone();
        // In a task, so that a client who leaves cannot stop it half way.
        tokio::spawn(async move {
            let spec = match &session {
                Some(session) => TerminalSpec::for_session(request, session).await?,
                None => TerminalSpec::for_host(request, terminals.host_shell.clone()).await?,
            };
            terminals.add(spec, session).await
        })
        .await?
    }

    async fn add(&self, spec: TerminalSpec, session: Option<Session>) -> Result<Terminal, Error> {
        let _adding = self.adding.lock().await;
        let slot = self.make_room().await?;
        let id = Uuid::new_v4();
        let output = watch::Sender::default();
        let deleted = CancellationToken::new();
        let state = State::new(spec, session.clone(), output.clone(), deleted.clone());
        // Dropping a failed actor's state cancels `deleted`, which is all the recovery it needs.
        let actor = self.supervisor.spawn(TerminalActor, state, async || {}).await?;
        let session_id = session.as_ref().map(Session::id);
        let terminal = Terminal { id, session_id, actor, output, deleted, registry: self.registry.clone() };
        self.registry.insert(id, terminal.clone(), Some(slot));
        tracing::info!(%id, session = session_id.map(tracing::field::display), "terminal created");
        tokio::spawn(terminal.clone().end_with(session));
        Ok(terminal)
    }

    /// Terminals never expire, so at the limit the one whose shell exited longest ago is deleted.
    async fn make_room(&self) -> Result<Reservation, Error> {
        if let Some(slot) = execd_budget::TERMINALS.reserve_if_room(1) {
            return Ok(slot);
        }
        let exited =
            self.registry.list().into_iter().filter_map(|terminal| Some((terminal.exited_at()?, terminal)));
        let (_, oldest) = exited.min_by_key(|(at, _)| *at).ok_or_else(|| execd_budget::TERMINALS.refuse())?;
        oldest.delete().await;
        Ok(execd_budget::TERMINALS.charge(1))
    }

    /// A connection holds this token until it has closed. A shutdown waits briefly for all tokens.
    pub fn client(&self) -> TaskTrackerToken {
        self.clients.token()
    }

    pub async fn shut_down(&self) {
        let terminals = self.registry.list().into_iter();
        let deletes: JoinSet<_> = terminals.map(|terminal| async move { terminal.delete().await }).collect();
        deletes.join_all().await;
        self.clients.close();
        let _ = timeout(CLOSE_TIMEOUT, self.clients.wait()).await;
    }
}

#[derive(Clone)]
pub struct Terminal {
    pub id: Uuid,
    /// The isolated session that it is in.
    pub session_id: Option<Uuid>,
    actor: ActorRef<Message>,
    output: watch::Sender<TerminalOutput>,
    deleted: CancellationToken,
    registry: Arc<Registry<Terminal>>,
}

impl Terminal {
    pub fn is_running(&self) -> bool {
        self.output.borrow().shell.is_some()
    }

    /// How many bytes its shells have ever written.
    pub fn output_offset(&self) -> u64 {
        self.output.borrow().log.end()
    }

    /// The size of a replay from the offset `since`, if it were made now.
    pub fn replay_bytes(&self, since: u64) -> u64 {
        let output = self.output.borrow();
        output.log.end().saturating_sub(output.log.start().max(since))
    }

    fn exited_at(&self) -> Option<Instant> {
        let output = self.output.borrow();
        output.exited_at.filter(|_| output.shell.is_none())
    }

    /// Whether `attach` would be refused now. This changes nothing.
    pub async fn check(&self, role: Role) -> Result<(), Refusal> {
        ask(&self.actor, |reply| Message::Check(role, reply)).await.map_err(|_| Refusal::Deleted)?
    }

    /// Attaches, with a replay from the offset `since`. A holder starts the shell if none is running.
    pub async fn attach(&self, role: Role, since: u64) -> Result<Attachment, Refusal> {
        let answer = ask(&self.actor, |reply| Message::Attach(role, since, reply));
        let attachment = answer.await.map_err(|_| Refusal::Deleted)??;
        attachment.shell.started().await.map_err(Refusal::StartFailed)?;
        Ok(attachment)
    }

    /// Forgets the terminal and hangs up on its shell. Its clients get the last output and the exit.
    pub async fn delete(&self) {
        if self.registry.remove(&self.id).is_some() {
            tracing::info!(id = %self.id, "terminal deleted");
        }
        self.deleted.cancel();
        self.actor.stop(None);
        let _ =
            timeout(CLOSE_TIMEOUT, self.output.subscribe().wait_for(|output| output.shell.is_none())).await;
    }

    /// Deletes the terminal when its session ends or its actor fails.
    async fn end_with(self, session: Option<Session>) {
        match session {
            Some(session) => {
                self.deleted.run_until_cancelled(session.ended()).await;
            }
            None => self.deleted.cancelled().await,
        }
        self.delete().await;
    }
}
