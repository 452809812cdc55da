//! The messages that a session's actor takes.

use std::io;
use std::sync::Arc;

use execd_shell::{Launcher, LeaseId, ReturnedShell};
use ractor::RpcReplyPort;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::admission::{Admission, Work};
use super::checkpoints::CheckpointOp;
use super::ending::Cause;
use super::mounts::SessionMounts;
use super::refresh::Refreshed;
use super::run::Run;
use super::terminal::ActivityGuard;
use crate::error::Error;

pub type Reply<T> = RpcReplyPort<Result<T, Error>>;

pub enum Message {
    Admit(Work, Reply<Admission>),
    /// An `Admission` was dropped.
    Leave,
    /// A waiter has given up, so those behind it may be able to go ahead.
    WaiterLeft,
    /// The session's id is going to its client.
    Claimed,
    /// The manifest's write has finished.
    Recorded(io::Result<()>),
    Refreshed(Refreshed),
    /// The daemon has written on the host since this generation.
    HostWritten(u64),
    /// The run with this lease is being stopped. `RunEnded` follows.
    RunStopping(LeaseId),
    /// The first of the two messages that end a run. It is sent before the client hears of the end.
    RunEnded {
        id: Uuid,
        lease: LeaseId,
        /// Whether the run still held its admission, which ends with it.
        was_admitted: bool,
    },
    /// The second, once the main shell has saved its state. Other work that had the shell sends it too.
    ShellReturned(ReturnedShell),
    FindRun(Uuid, Reply<Arc<Run>>),
    /// Exclusive work has changed the layers and, if there is a launcher, the sandbox.
    SetMounts(SessionMounts, Option<Arc<Launcher>>, Reply<()>),
    UseCheckpoints(CheckpointOp),
    AddTerminal(Reply<ActivityGuard>),
    /// An `ActivityGuard` was dropped.
    TerminalLeft,
    End(Cause, Reply<()>),
}

impl Message {
    /// An `End` whose answer nobody waits for.
    pub fn end(cause: Cause) -> Self {
        Self::End(cause, oneshot::channel().0.into())
    }
}
