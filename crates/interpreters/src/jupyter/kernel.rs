//! Keeps a context connected to a live kernel, and runs its cells there.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::cell::{Cell, Transcriber};
use super::channel::Channel;
use super::directory::change_directory;
use super::message::Body;
use super::server::{Jupyter, Kernel, RETRY};
use crate::event::{CodeEvent, Fault};

const KERNEL_START: Duration = Duration::from_secs(60);
/// For a new connection's first answer. One made during a restart may lead nowhere.
const FIRST_ANSWER: Duration = Duration::from_secs(1);
/// After this long with only one of a cell's two last messages, the other may never come.
const HALF_ENDED_SILENCE: Duration = Duration::from_millis(500);
/// After this long with no message, Jupyter is asked whether the kernel still exists.
const SILENCE: Duration = Duration::from_secs(5);
const STATE_LOST: &str = "execd: the kernel was restarted, and the context's earlier state is lost\n";

pub struct KernelConnection {
    jupyter: Arc<Jupyter>,
    spec: ContextSpec,
    max_result_bytes: u64,
    pub kernel: watch::Sender<Kernel>,
    channel: Option<Channel>,
    /// No cell has run in this kernel process.
    is_fresh: bool,
    /// A cell whose connection was lost may still be running.
    has_orphan: bool,
    /// The state was lost, and no client has been told.
    owes_notice: bool,
}

impl KernelConnection {
    /// Starts a kernel, and waits until it answers.
    pub async fn start(
        jupyter: Arc<Jupyter>,
        spec: ContextSpec,
        max_result_bytes: u64,
    ) -> Result<Self, Fault> {
        let kernel = jupyter.start_kernel(&spec.language, spec.cwd.as_deref()).await?;
        let mut link = Self {
            jupyter,
            spec,
            max_result_bytes,
            kernel: watch::Sender::new(kernel),
            channel: None,
            is_fresh: true,
            has_orphan: false,
            owes_notice: false,
        };
        match link.connect(false).await {
            Ok(channel) => Ok(Self { channel: Some(channel), ..link }),
            Err(fault) => {
                link.jupyter.delete(&link.kernel()).await;
                Err(fault)
            }
        }
    }

    pub fn kernel(&self) -> Kernel {
        self.kernel.borrow().clone()
    }

    /// Runs each cell, and calls `finished` before its client can learn of its end.
    pub async fn serve(mut self, mut cells: mpsc::UnboundedReceiver<Cell>, finished: impl Fn()) {
        loop {
            let mut cell = tokio::select! {
                biased;
                () = self.watch_idle_kernel() => continue,
                cell = cells.recv() => match cell {
                    Some(cell) => cell,
                    None => return,
                },
            };
            let outcome = self.run(&mut cell).await;
            finished();
            cell.reporter.finish(outcome);
        }
    }

    /// Discards what arrives between cells. Returns when the connection or the kernel ends.
    async fn watch_idle_kernel(&mut self) {
        let Some(channel) = &mut self.channel else { return std::future::pending().await };
        loop {
            if let Err(fault) = channel.next().await {
                if matches!(fault, Fault::KernelDied) {
                    (self.is_fresh, self.owes_notice) = (true, true);
                }
                self.channel = None;
                return;
            }
        }
    }

    async fn run(&mut self, cell: &mut Cell) -> Result<(), Fault> {
        let mut channel = match self.channel.take() {
            Some(channel) => channel,
            None => self.connect(true).await?,
        };
        if std::mem::take(&mut self.owes_notice) {
            cell.reporter.send(CodeEvent::Stderr(STATE_LOST.into())).await;
        }
        let request = channel.execute(&std::mem::take(&mut cell.code).0, false);
        let mut transcriber = Transcriber::new(cell, self.max_result_bytes);
        let outcome = self.follow(&mut channel, &request, &mut transcriber).await;
        transcriber.release().await;
        self.is_fresh = matches!(outcome, Err(Fault::KernelDied));
        self.has_orphan = matches!(outcome, Err(Fault::ConnectionLost(_)));
        outcome?;
        transcriber.conclude().await;
        self.channel = Some(channel);
        Ok(())
    }

    /// A cell has ended when both its reply and its idle status have come, in either order.
    async fn follow(
        &self,
        channel: &mut Channel,
        request: &str,
        transcriber: &mut Transcriber<'_>,
    ) -> Result<(), Fault> {
        let (mut replied, mut idle, mut probe) = (false, false, None);
        while !(replied && idle) {
            let should_probe = (replied || idle) && probe.is_none();
            let patience = if should_probe { HALF_ENDED_SILENCE } else { SILENCE };
            let Ok(message) = timeout(patience, channel.next()).await else {
                if !should_probe && matches!(self.jupyter.state(&self.kernel()).await, Ok(None)) {
                    return Err(Fault::KernelDied);
                }
                if replied || idle {
                    probe = Some(channel.probe());
                }
                continue;
            };
            let message = message?;
            if message.parent == request || Some(&message.parent) == probe.as_ref() {
                replied |= matches!(message.body, Body::Reply(_));
                idle |= matches!(message.body, Body::Idle);
            }
            if message.parent == request {
                transcriber.take(message.body).await;
            }
        }
        Ok(())
    }

    /// With `may_replace`, a kernel that Jupyter no longer has gives way to a new one.
    async fn connect(&mut self, mut may_replace: bool) -> Result<Channel, Fault> {
        let attempts = async {
            let mut patience = FIRST_ANSWER;
            loop {
                let fault = match self.greet(patience).await {
                    Ok(channel) => return Ok(channel),
                    Err(fault) => fault,
                };
                match (self.jupyter.state(&self.kernel()).await?.as_deref(), fault) {
                    (None, _) if std::mem::take(&mut may_replace) => self.replace_kernel().await?,
                    (None, _) => return Err(Fault::Jupyter("the kernel died as it started".into())),
                    (Some("busy"), None) if self.has_orphan => {
                        return Err(Fault::Busy("a cell whose connection was lost is still running"));
                    }
                    (_, None) => patience *= 2,
                    (_, Some(Fault::KernelDied)) => {
                        self.owes_notice |= !self.is_fresh;
                        self.is_fresh = true;
                        sleep(RETRY).await;
                    }
                    (_, Some(fault)) => return Err(fault),
                }
            }
        };
        let late = || Fault::Jupyter(format!("the kernel gave no answer in {KERNEL_START:?}"));
        timeout(KERNEL_START, attempts).await.unwrap_or_else(|_| Err(late()))
    }

    /// Opens a connection that is known to carry both replies and output. `None` is silence.
    async fn greet(&self, patience: Duration) -> Result<Channel, Option<Fault>> {
        let kernel = self.kernel();
        let mut channel = tokio::select! {
            channel = Channel::open(&self.jupyter, &kernel, self.max_result_bytes) => channel?,
            // Jupyter would keep us waiting for a kernel that it has given up on.
            () = self.gone(&kernel) => return Err(None),
        };
        let probe = channel.probe();
        timeout(patience, channel.settle(&probe)).await.map_err(|_| None)??;
        if let Some(code) = change_directory(&self.spec).filter(|_| self.is_fresh) {
            let request = channel.execute(&code, true);
            channel.settle(&request).await?;
        }
        Ok(channel)
    }

    async fn gone(&self, kernel: &Kernel) {
        sleep(FIRST_ANSWER).await;
        while matches!(self.jupyter.state(kernel).await, Ok(Some(_))) {
            sleep(FIRST_ANSWER).await;
        }
    }

    async fn replace_kernel(&mut self) -> Result<(), Fault> {
        self.jupyter.delete(&self.kernel()).await;
        let kernel = self.jupyter.start_kernel(&self.spec.language, self.spec.cwd.as_deref()).await?;
        self.kernel.send_replace(kernel);
        self.owes_notice |= !self.is_fresh;
        (self.is_fresh, self.has_orphan) = (true, false);
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct ContextSpec {
    pub language: String,
    pub cwd: Option<PathBuf>,
}
