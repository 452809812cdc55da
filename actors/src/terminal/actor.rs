//! The terminal actor: who may attach, and when a shell starts. No handler waits for anything.

use std::sync::Arc;

use execd_budget::{Counter, Reservation};
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::attachment::{Attachment, Event, EventReader, Refusal, Role};
use super::output::{ShellRecording, TerminalOutput};
use super::process::Process;
use super::shell_process::ShellProcess;
use super::spec::TerminalSpec;
use super::streams::Mode;
use crate::session::Session;

const MAX_VIEWERS: usize = 256;

pub enum Message {
    Check(Role, RpcReplyPort<Result<(), Refusal>>),
    /// With the offset to replay from.
    Attach(Role, u64, RpcReplyPort<Result<Attachment, Refusal>>),
}

pub struct State {
    spec: Arc<TerminalSpec>,
    session: Option<Session>,
    output: watch::Sender<TerminalOutput>,
    viewers: Counter,
    deleted: CancellationToken,
}

impl Drop for State {
    fn drop(&mut self) {
        self.deleted.cancel();
    }
}

impl State {
    pub fn new(
        spec: TerminalSpec,
        session: Option<Session>,
        output: watch::Sender<TerminalOutput>,
        deleted: CancellationToken,
    ) -> Self {
        Self { spec: Arc::new(spec), session, output, viewers: Counter::default(), deleted }
    }

    /// Returns a viewer's share of `MAX_VIEWERS`.
    fn admit(&self, output: &TerminalOutput, role: Role) -> Result<Option<Reservation>, Refusal> {
        match role {
            _ if self.deleted.is_cancelled() => Err(Refusal::Deleted),
            Role::Holder { takeover: false, .. } if output.has_holder() => Err(Refusal::Held),
            Role::Holder { .. } => Ok(None),
            Role::Viewer => {
                let viewer = self.viewers.take(MAX_VIEWERS).ok_or(Refusal::Crowded(MAX_VIEWERS))?;
                output.shell.is_some().then_some(Some(viewer)).ok_or(Refusal::NotRunning)
            }
        }
    }

    /// `output` is locked throughout, so the shell cannot be marked as exited meanwhile.
    fn attach(&self, output: &mut TerminalOutput, role: Role, since: u64) -> Result<Attachment, Refusal> {
        let viewer = self.admit(output, role)?;
        let recording = output.recording();
        // Before the shell starts, so that its first output goes to the holder and not into the replay.
        let (replay, cursor) = recording.replay_and_follow(since, role != Role::Viewer);
        let shell = match role {
            Role::Holder { mode, .. } => {
                output.shell.get_or_insert_with(|| self.start_shell(mode, recording))
            }
            Role::Viewer => output.shell.as_mut().ok_or(Refusal::NotRunning)?,
        };
        let replay = replay.map(|reader| reader.read_from_memory()).filter(|(_, bytes)| !bytes.is_empty());
        Ok(Attachment {
            replay: replay.map(|(offset, bytes)| Event::Recorded { offset, bytes: bytes.into() }),
            shell: shell.clone(),
            evicted: cursor.replaced().clone(),
            events: EventReader { cursor, _viewer: viewer },
        })
    }

    fn start_shell(&self, mode: Mode, recording: ShellRecording) -> Arc<ShellProcess> {
        let start = Process::start(self.spec.clone(), self.session.clone(), mode);
        ShellProcess::start(
            mode,
            start,
            self.session.clone(),
            recording,
            self.output.clone(),
            self.deleted.clone(),
        )
    }
}

pub struct TerminalActor;

impl Actor for TerminalActor {
    type Msg = Message;
    type State = State;
    type Arguments = State;

    async fn pre_start(&self, _: ActorRef<Message>, state: State) -> Result<State, ActorProcessingErr> {
        Ok(state)
    }

    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Check(role, reply) => {
                let admitted = state.admit(&state.output.borrow(), role).map(drop);
                let _ = reply.send(admitted);
            }
            Message::Attach(role, since, reply) => state.output.send_modify(|output| {
                let _ = reply.send(state.attach(output, role, since));
            }),
        }
        Ok(())
    }
}
