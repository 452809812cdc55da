//! Keeps a context connected to a live kernel, and runs its cells there.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::cell::{Cell, CellDecoder};
use super::channel::Channel;
use super::directory::change_directory;
use super::message::Body;
use super::server::{Jupyter, Kernel, RETRY};
use crate::event::{CodeEvent, Fault};

const KERNEL_START_TIMEOUT: Duration = Duration::from_secs(60);
/// For a new connection's first answer. A connection made during a restart may never get one.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// After this long with only one of a cell's two last messages, the other may never come.
const LAST_MESSAGE_TIMEOUT: Duration = Duration::from_millis(500);
/// After this long with no message, Jupyter is asked whether the kernel still exists.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(5);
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
    has_disconnected_cell: bool,
    /// The state was lost, and no client has been told.
    must_report_lost_state: bool,
}

impl KernelConnection {
    /// Starts a kernel, and waits until it answers.
    pub async fn start(
        jupyter: Arc<Jupyter>,
        spec: ContextSpec,
        max_result_bytes: u64,
    ) -> Result<Self, Fault> {
        let kernel = jupyter.start_kernel(&spec.language, spec.cwd.as_deref()).await?;
        let mut connection = Self {
            jupyter,
            spec,
            max_result_bytes,
            kernel: watch::Sender::new(kernel),
            channel: None,
            is_fresh: true,
            has_disconnected_cell: false,
            must_report_lost_state: false,
        };
        match connection.connect(false).await {
            Ok(channel) => Ok(Self { channel: Some(channel), ..connection }),
            Err(fault) => {
                connection.jupyter.delete(&connection.kernel()).await;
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
                    self.is_fresh = true;
                    self.must_report_lost_state = true;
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
        if std::mem::take(&mut self.must_report_lost_state) {
            cell.reporter.send(CodeEvent::Stderr(STATE_LOST.into())).await;
        }
        let request = channel.execute(&std::mem::take(&mut cell.code).0, false);
        let mut decoder = CellDecoder::new(cell, self.max_result_bytes);
        let outcome = self.follow(&mut channel, &request, &mut decoder).await;
        decoder.flush_displays().await;
        self.is_fresh = matches!(outcome, Err(Fault::KernelDied));
        self.has_disconnected_cell = matches!(outcome, Err(Fault::ConnectionLost(_)));
        outcome?;
        decoder.report_silent_failure().await;
        self.channel = Some(channel);
        Ok(())
    }

    /// A cell has ended when both its reply and its idle status have come, in either order.
    async fn follow(
        &self,
        channel: &mut Channel,
        request: &str,
        decoder: &mut CellDecoder<'_>,
    ) -> Result<(), Fault> {
        let mut replied = false;
        let mut idle = false;
        let mut probe = None;
        while !(replied && idle) {
            let should_probe = (replied || idle) && probe.is_none();
            let answer_timeout = if should_probe { LAST_MESSAGE_TIMEOUT } else { LIVENESS_INTERVAL };
            let Ok(message) = timeout(answer_timeout, channel.next()).await else {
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
                decoder.handle(message.body).await;
            }
        }
        Ok(())
    }

    /// With `may_replace`, a kernel that Jupyter no longer has is replaced by a new one.
    async fn connect(&mut self, mut may_replace: bool) -> Result<Channel, Fault> {
        let attempts = async {
            let mut answer_timeout = FIRST_ANSWER_TIMEOUT;
            loop {
                let fault = match self.open_channel(answer_timeout).await {
                    Ok(channel) => return Ok(channel),
                    Err(fault) => fault,
                };
                match (self.jupyter.state(&self.kernel()).await?.as_deref(), fault) {
                    (None, _) if std::mem::take(&mut may_replace) => self.replace_kernel().await?,
                    (None, _) => return Err(Fault::Jupyter("the kernel died as it started".into())),
                    (Some("busy"), None) if self.has_disconnected_cell => {
                        return Err(Fault::Busy("a cell whose connection was lost is still running"));
                    }
                    (_, None) => answer_timeout *= 2,
                    (_, Some(Fault::KernelDied)) => {
                        self.must_report_lost_state |= !self.is_fresh;
                        self.is_fresh = true;
                        sleep(RETRY).await;
                    }
                    (_, Some(fault)) => return Err(fault),
                }
            }
        };
        let late = || Fault::Jupyter(format!("the kernel gave no answer in {KERNEL_START_TIMEOUT:?}"));
        timeout(KERNEL_START_TIMEOUT, attempts).await.unwrap_or_else(|_| Err(late()))
    }

    /// Opens a connection that is known to carry both replies and output. `Err(None)` means no answer.
    async fn open_channel(&self, answer_timeout: Duration) -> Result<Channel, Option<Fault>> {
        let kernel = self.kernel();
        let mut channel = tokio::select! {
            channel = Channel::open(&self.jupyter, &kernel, self.max_result_bytes) => channel?,
            // Jupyter would keep us waiting for a kernel that it has given up on.
            () = self.gone(&kernel) => return Err(None),
        };
        let probe = channel.probe();
        timeout(answer_timeout, channel.wait_until_done(&probe)).await.map_err(|_| None)??;
        if let Some(code) = change_directory(&self.spec).filter(|_| self.is_fresh) {
            let request = channel.execute(&code, true);
            channel.wait_until_done(&request).await?;
        }
        Ok(channel)
    }

    async fn gone(&self, kernel: &Kernel) {
        sleep(FIRST_ANSWER_TIMEOUT).await;
        while matches!(self.jupyter.state(kernel).await, Ok(Some(_))) {
            sleep(FIRST_ANSWER_TIMEOUT).await;
        }
    }

    async fn replace_kernel(&mut self) -> Result<(), Fault> {
        self.jupyter.delete(&self.kernel()).await;
        let kernel = self.jupyter.start_kernel(&self.spec.language, self.spec.cwd.as_deref()).await?;
        self.kernel.send_replace(kernel);
        self.must_report_lost_state |= !self.is_fresh;
        self.is_fresh = true;
        self.has_disconnected_cell = false;
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct ContextSpec {
    pub language: String,
    pub cwd: Option<PathBuf>,
}
