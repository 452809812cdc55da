//! A context: the actor that admits one cell at a time to a kernel, and the handle to it.
//!
//! The connection lives in a task, so the actor answers at once while a cell runs.

use std::sync::Arc;
use std::time::Duration;

use execd_budget::BodyCharge;
use execd_interpreters::{
    Cell, ContextSpec, Execution, Fault, Jupyter, Kernel, KernelConnection, Progress, Reporter,
};
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Services;
use crate::ask::ask;
use crate::error::Error;
use crate::scope::Scope;

/// How long after a cell begins the kernel may still miss an interrupt. No message says when that ends.
const CELL_START_DELAY: Duration = Duration::from_millis(100);
/// How long a cell that has just begun gets to react before it is interrupted again.
const SECOND_SIGNAL_DELAY: Duration = Duration::from_secs(1);

pub struct Context {
    pub id: String,
    pub spec: ContextSpec,
    /// Whether it serves the cells that name only its language.
    pub(super) is_default: bool,
    actor: ActorRef<Message>,
    jupyter: Arc<Jupyter>,
    kernel: watch::Receiver<Kernel>,
    stall_timeout: Duration,
    scope: Scope,
}

impl Context {
    /// Starts a kernel and its actor, and registers the context.
    pub(super) async fn start(
        services: Arc<Services>,
        spec: ContextSpec,
        is_default: bool,
    ) -> Result<Arc<Self>, Fault> {
        let jupyter = services.jupyter.clone()?;
        let reservation =
            execd_budget::CONTEXTS.try_reserve(1).map_err(|error| Fault::TooMany(error.to_string()))?;
        let max_result_bytes = services.settings.get().max_result_bytes.ceiling();
        let connection = KernelConnection::start(jupyter.clone(), spec.clone(), max_result_bytes).await?;
        let id = connection.kernel().session;
        let kernel = connection.kernel.subscribe();
        let for_recovery = services.clone();
        let failed_id = id.clone();
        let recover = async move || for_recovery.delete(&failed_id).await.unwrap_or(());
        let actor = (services.supervisor.spawn(Admitter, connection, recover).await)
            .map_err(|error| Fault::Jupyter(format!("the context does not start: {error}")))?;
        let stall_timeout = services.settings.get().stall_timeout.0;
        let scope = services.scope.clone();
        let context = Arc::new(Self { id, spec, is_default, actor, jupyter, kernel, stall_timeout, scope });
        services.contexts.insert(context.id.clone(), context.clone(), Some(reservation));
        tracing::info!(context = context.id, language = ?context.spec.language, "context created");
        Ok(context)
    }

    /// Every failure, a busy context included, arrives as an event.
    pub fn run(&self, code: String) -> Execution {
        let timer = crate::metrics::Timer::start_on_host("run_code");
        let scope = self.scope.clone();
        let on_finish = Box::new(move |succeeded| {
            scope.record_writes();
            timer.finish(succeeded);
        });
        let (execution, reporter) = Execution::new(self.id.clone(), self.stall_timeout, on_finish);
        let _ = self.actor.cast(Message::Run((code, BodyCharge::current()), reporter));
        execution
    }

    /// Interrupts the kernel, whose state survives.
    pub(super) async fn interrupt(self: Arc<Self>) -> Result<(), Error> {
        let running = ask(&self.actor, Message::Interrupt).await.ok().flatten();
        let is_starting = |cell: &watch::Receiver<Progress>| {
            cell.borrow().began.is_none_or(|began| began.elapsed() < CELL_START_DELAY)
        };
        match running.filter(is_starting) {
            Some(cell) => {
                tokio::spawn(async move { self.interrupt_starting_cell(cell).await });
            }
            None => self.signal().await?,
        }
        Ok(())
    }

    /// A kernel ignores a signal that comes before the cell, and can miss one that comes as it begins.
    async fn interrupt_starting_cell(&self, mut cell: watch::Receiver<Progress>) {
        if cell.wait_for(|progress| progress.began.is_some()).await.is_err() {
            return;
        }
        for delay in [CELL_START_DELAY, SECOND_SIGNAL_DELAY] {
            // The channel closes when the cell ends.
            if timeout(delay, cell.wait_for(|_| false)).await.is_ok() {
                return;
            }
            if let Err(fault) = self.signal().await {
                tracing::warn!(context = self.id, cause = ?fault.to_string(), "an interrupt failed");
            }
        }
    }

    async fn signal(&self) -> Result<(), Fault> {
        self.jupyter.interrupt(&self.kernel()).await
    }

    fn kernel(&self) -> Kernel {
        self.kernel.borrow().clone()
    }

    pub(super) fn disconnect(&self) {
        self.actor.stop(None);
    }

    pub(super) async fn end(&self) {
        let _ = self.actor.stop_and_wait(None, None).await;
        self.jupyter.delete(&self.kernel()).await;
        tracing::info!(context = self.id, "context deleted");
    }
}

enum Message {
    Run((String, BodyCharge), Reporter),
    Finished,
    /// Answered with the progress of the running cell, if there is one.
    Interrupt(RpcReplyPort<Option<watch::Receiver<Progress>>>),
    ConnectionFailed,
}

struct State {
    cells: mpsc::UnboundedSender<Cell>,
    running: Option<watch::Sender<Progress>>,
    /// Dropping this closes the connection to the kernel.
    _connection_task: AbortOnDropHandle<()>,
}

struct Admitter;

impl Actor for Admitter {
    type Msg = Message;
    type State = State;
    type Arguments = KernelConnection;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        connection: KernelConnection,
    ) -> Result<State, ActorProcessingErr> {
        let (cells, admitted) = mpsc::unbounded_channel();
        let actor = myself.clone();
        let serving = tokio::spawn(connection.serve(admitted, move || {
            let _ = actor.cast(Message::Finished);
        }));
        let serving = AbortOnDropHandle::new(serving);
        let watching = tokio::spawn(async move {
            if serving.await.is_err() {
                let _ = myself.cast(Message::ConnectionFailed);
            }
        });
        Ok(State { cells, running: None, _connection_task: AbortOnDropHandle::new(watching) })
    }

    async fn handle(
        &self,
        _: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Run(_, reporter) if state.running.is_some() => {
                reporter.finish(Err(Fault::Busy("the context is running another cell")));
            }
            Message::Run(code, reporter) => {
                let progress = state.running.insert(watch::Sender::default()).clone();
                let _ = state.cells.send(Cell { code, reporter, progress });
            }
            Message::Finished => state.running = None,
            Message::Interrupt(reply) => {
                if let Some(running) = &state.running {
                    running.send_modify(|progress| progress.is_interrupted = true);
                }
                let _ = reply.send(state.running.as_ref().map(watch::Sender::subscribe));
            }
            Message::ConnectionFailed => return Err("the task that talks to a kernel panicked".into()),
        }
        Ok(())
    }
}
