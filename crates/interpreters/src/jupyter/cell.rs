//! Turns the messages that answer one cell into its events.

use std::time::Instant;

use execd_budget::BodyCharge;
use tokio::sync::watch;

use super::message::{Body, Reply, Rich};
use crate::event::{CodeEvent, Exception, Reporter};

/// Shared by a running cell and the request that interrupts it.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub began: Option<Instant>,
    pub is_interrupted: bool,
}

pub struct Cell {
    /// Taken when it is sent to the kernel.
    pub code: (String, BodyCharge),
    pub reporter: Reporter,
    pub progress: watch::Sender<Progress>,
}

pub struct CellDecoder<'a> {
    cell: &'a mut Cell,
    /// Displays wait for the cell's value, which callers expect as the first result.
    held: Vec<Rich>,
    held_bytes: u64,
    max_held_bytes: u64,
    /// The next output replaces the displays that are held.
    is_clear_pending: bool,
    has_value: bool,
    has_raised: bool,
    reply: Option<Reply>,
}

impl<'a> CellDecoder<'a> {
    pub fn new(cell: &'a mut Cell, max_held_bytes: u64) -> Self {
        Self {
            cell,
            held: Vec::new(),
            held_bytes: 0,
            max_held_bytes,
            is_clear_pending: false,
            has_value: false,
            has_raised: false,
            reply: None,
        }
    }

    pub async fn handle(&mut self, body: Body) {
        if self.cell.progress.borrow().began.is_none() {
            self.cell.progress.send_modify(|progress| progress.began = Some(Instant::now()));
        }
        let is_output =
            matches!(body, Body::Printed(_) | Body::Value(_) | Body::Display(_) | Body::Raised(_));
        if is_output && self.is_clear_pending {
            self.clear_displays();
        }
        match body {
            Body::Printed(printed) if printed.text.is_empty() => {}
            Body::Printed(printed) if printed.name == "stderr" => {
                self.send(CodeEvent::Stderr(printed.text)).await
            }
            Body::Printed(printed) => self.send(CodeEvent::Stdout(printed.text)).await,
            Body::Value(value) => {
                if let Some(count) = value.execution_count {
                    self.send(CodeEvent::Count(count)).await;
                }
                self.send(CodeEvent::Result(value.data)).await;
                self.has_value = true;
                self.flush_displays().await;
            }
            Body::Display(display) => self.hold(display).await,
            Body::Update(update) => {
                match self.held.iter_mut().rfind(|held| held.transient == update.transient) {
                    Some(held) => {
                        self.held_bytes = self.held_bytes - size(held) + size(&update);
                        *held = update;
                        self.flush_displays_if_due().await;
                    }
                    None => self.hold(update).await,
                }
            }
            Body::Clear(clear) if clear.wait => self.is_clear_pending = true,
            Body::Clear(_) => self.clear_displays(),
            Body::Raised(exception) => self.raise(exception).await,
            Body::Dropped(fault) => self.raise(fault.into()).await,
            Body::Reply(mut reply) => {
                for page in std::mem::take(&mut reply.payload) {
                    self.hold(page).await;
                }
                self.reply = Some(reply);
            }
            Body::Idle | Body::Ended | Body::Other => {}
        }
    }

    async fn send(&mut self, event: CodeEvent) {
        self.cell.reporter.send(event).await;
    }

    async fn raise(&mut self, exception: Exception) {
        self.has_raised = true;
        self.send(CodeEvent::Raised(exception)).await;
    }

    async fn hold(&mut self, display: Rich) {
        self.held_bytes += size(&display);
        self.held.push(display);
        self.flush_displays_if_due().await;
    }

    fn clear_displays(&mut self) {
        self.is_clear_pending = false;
        self.held.clear();
        self.held_bytes = 0;
    }

    async fn flush_displays_if_due(&mut self) {
        if self.has_value || self.held_bytes > self.max_held_bytes {
            self.flush_displays().await;
        }
    }

    pub async fn flush_displays(&mut self) {
        self.held_bytes = 0;
        for display in std::mem::take(&mut self.held).into_iter().filter(|held| !held.data.is_empty()) {
            self.send(CodeEvent::Result(display.data)).await;
        }
    }

    /// Reports a cell that failed or was aborted without an error message from the kernel.
    pub async fn report_silent_failure(mut self) {
        let is_interrupted = self.cell.progress.borrow().is_interrupted;
        let exception = match self.reply.take() {
            _ if self.has_raised => return,
            Some(reply) if reply.status == "error" => reply.exception,
            Some(reply) if !reply.status.starts_with("abort") => return,
            // ipykernel sends no reply if the signal lands just outside the cell's own code.
            _ if is_interrupted => Exception::new("KeyboardInterrupt", ""),
            Some(_) => Exception::new("ExecutionAborted", "the kernel aborted the cell"),
            None => return,
        };
        self.raise(exception).await;
    }
}

fn size(display: &Rich) -> u64 {
    /// About what the smallest map takes.
    const OVERHEAD: usize = 512;
    (OVERHEAD + display.data.iter().map(|(kind, data)| kind.len() + data.get().len()).sum::<usize>()) as u64
}
