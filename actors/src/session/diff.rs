//! Lists a layer's changes, or streams them from a blocking thread in constant memory.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use execd_layers::{Change, LayerError};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::Session;
use super::admission::Admission;
use crate::error::Error;
use crate::metrics::{Timer, spawn_timed};

const CHUNK_BYTES: usize = 128 << 10;
const CHUNKS_IN_FLIGHT: usize = 2;

#[derive(Clone, Copy)]
pub enum DiffFormat {
    Tar,
    Patch,
}

type Writer = Box<dyn FnOnce(&mut dyn Write) -> Result<(), LayerError> + Send>;

/// A diff that has been checked and is ready to be written. It keeps exclusive work out until then.
pub struct Export {
    write: Writer,
    admission: Admission,
    timer: Timer,
    id: Uuid,
}

impl Export {
    /// Cancelled when the session needs the export to stop. The sink must then fail.
    pub fn cancellation(&self) -> CancellationToken {
        self.admission.deleted.child_token()
    }

    /// Returns whether the whole diff was written. If not, the transfer must be broken off. This blocks.
    pub fn write_to(self, sink: &mut dyn Write) -> bool {
        let written = (self.write)(sink);
        if let Err(error) = &written {
            tracing::warn!(id = %self.id, %error, "a diff was broken off");
        }
        self.timer.finish(written.is_ok());
        written.is_ok()
    }
}

/// An export in pieces.
pub struct Diff {
    chunks: mpsc::Receiver<Bytes>,
    verdict: oneshot::Receiver<Result<(), Error>>,
}

impl Diff {
    /// `None` only after the whole of it. After an error, the transfer must be broken off.
    pub async fn next(&mut self) -> Option<Result<Bytes, Error>> {
        match self.chunks.recv().await {
            Some(chunk) => Some(Ok(chunk)),
            None if self.verdict.is_terminated() => None,
            None => (&mut self.verdict)
                .await
                .unwrap_or_else(|_| Err(io::Error::other("the export failed").into()))
                .err()
                .map(Err),
        }
    }
}

struct Sink {
    chunks: mpsc::Sender<Bytes>,
    deleted: CancellationToken,
    stall_timeout: Duration,
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let send = self.chunks.send_timeout(Bytes::copy_from_slice(bytes), self.stall_timeout);
        match Handle::current().block_on(self.deleted.run_until_cancelled(send)) {
            Some(Ok(())) => Ok(bytes.len()),
            Some(Err(_)) => {
                // The buffer in front of this retries when dropped, and should not wait again.
                self.deleted.cancel();
                Err(io::Error::other("the client stopped reading"))
            }
            None => Err(io::Error::other("the session was deleted")),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Session {
    /// The changes to the overlay at `path`, or else to the first that is persisted.
    pub async fn export(&self, path: Option<&Path>, format: DiffFormat) -> Result<Export, Error> {
        let index = self.persisted(path)?[0];
        let timer = Timer::start("diff");
        let admission = self.share().await?;
        let layer = admission.layer(index)?;
        let shared = self.0.shared.clone();
        let max_bytes = shared.settings.get().diff_max_bytes.ceiling();
        let prepare = move || -> Result<Writer, LayerError> {
            let protected = shared.host.protected(&layer.origin.workspace);
            let lost = layer.lost_workspace();
            let layer = if lost.is_some() { layer.without_workspace() } else { layer };
            Ok(match format {
                DiffFormat::Tar => {
                    let export = layer.export(protected, max_bytes)?;
                    Box::new(|sink| export.write_to(sink))
                }
                DiffFormat::Patch => {
                    let patch = layer.patch(protected, max_bytes)?;
                    Box::new(|sink| {
                        if let Some(lost) = lost {
                            writeln!(
                                sink,
                                "# {lost}: each file is given as new, and deletions are left out"
                            )?;
                        }
                        patch.write_to(sink)
                    })
                }
            })
        };
        let write = spawn_blocking(prepare).await??;
        Ok(Export { write, admission, timer, id: self.id() })
    }

    pub async fn diff(&self, path: Option<&Path>, format: DiffFormat) -> Result<Diff, Error> {
        let export = self.export(path, format).await?;
        let stall_timeout = self.0.shared.settings.get().stall_timeout.0;
        let (sender, chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (judge, verdict) = oneshot::channel();
        let sink = Sink { chunks: sender, deleted: export.cancellation(), stall_timeout };
        spawn_blocking(move || {
            if export.write_to(&mut BufWriter::with_capacity(CHUNK_BYTES, sink)) {
                let _ = judge.send(Ok(()));
            }
        });
        Ok(Diff { chunks, verdict })
    }

    /// How the overlay at `path`, or else the first, differs from its workspace.
    pub async fn changes(&self, path: Option<&Path>) -> Result<Vec<Change>, Error> {
        let (index, session) = (self.overlays(path)?[0], self.clone());
        spawn_timed("changes", async move {
            let admission = session.share().await?;
            if admission.sandbox.is_none() && !session.spec().mounts[index].persist {
                return Err(session.has_ended());
            }
            let (layer, host) = (admission.layer(index)?, session.0.shared.host.clone());
            let list = move || {
                let protected = host.protected(&layer.origin.workspace);
                match layer.lost_workspace() {
                    Some(_) => layer.recorded_changes(&protected),
                    None => layer.changes(&protected),
                }
            };
            Ok(spawn_blocking(list).await??)
        })
        .await
    }
}
