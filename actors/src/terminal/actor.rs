//! The terminal actor: who may attach, and when a shell starts. No handler waits for anything.

use std::sync::Arc;

use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::attachment::{Attachment, Feed, Refusal, Role};
use super::process::Process;
use super::record::Record;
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
    record: watch::Sender<Record>,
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
        record: watch::Sender<Record>,
        deleted: CancellationToken,
    ) -> Self {
        Self { spec: Arc::new(spec), session, record, deleted }
    }

    fn check(&self, record: &Record, role: Role) -> Result<(), Refusal> {
        match role {
            _ if self.deleted.is_cancelled() => Err(Refusal::Deleted),
            Role::Holder { takeover: false, .. } if record.is_held() => Err(Refusal::Held),
            Role::Viewer if self.record.receiver_count() >= MAX_VIEWERS => Err(Refusal::Crowded(MAX_VIEWERS)),
            Role::Viewer if record.life.is_none() => Err(Refusal::NotRunning),
            _ => Ok(()),
        }
    }

    /// With the record locked throughout, live output begins exactly where the replay ends.
    fn attach(&self, record: &mut Record, role: Role, since: u64) -> Result<Attachment, Refusal> {
        self.check(record, role)?;
        let replay = record.read(since..u64::MAX);
        let (life, feed, evicted) = match role {
            Role::Holder { mode, .. } => {
                let life = record.life.get_or_insert_with(|| self.begin_life(mode)).clone();
                let (events, evicted) = record.seat_holder();
                (life, Feed::holder(events), evicted)
            }
            Role::Viewer => {
                let life = record.life.clone().ok_or(Refusal::NotRunning)?;
                let feed = Feed::viewer(self.record.subscribe(), life.clone(), record.end());
                (life, feed, CancellationToken::new())
            }
        };
        Ok(Attachment { replay, life, feed, evicted })
    }

    fn begin_life(&self, mode: Mode) -> Arc<ShellProcess> {
        let start = Process::start(self.spec.clone(), self.session.clone(), mode);
        ShellProcess::begin(mode, start, self.session.clone(), self.record.clone(), self.deleted.clone())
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
            Message::Check(role, reply) => drop(reply.send(state.check(&state.record.borrow(), role))),
            Message::Attach(role, since, reply) => {
                state.record.send_modify(|record| drop(reply.send(state.attach(record, role, since))));
            }
        }
        Ok(())
    }
}
