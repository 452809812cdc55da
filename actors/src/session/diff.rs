//! Lists a layer's changes, or exports them as a tar archive or a patch.

use std::io::Write;

use execd_api::isolated as api;
use execd_layers::{Change, Filters, Layer, LayerError, LostWorkspace};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::Session;
use super::admission::Admission;
use crate::error::Error;
use crate::metrics::{Timer, spawn_timed};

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
        self.admission.cancel.token().child_token()
    }

    /// Returns whether the whole diff was written. If not, the transfer must be broken off. This blocks.
    pub fn write_to(self, sink: &mut dyn Write) -> bool {
        let written = (self.write)(sink);
        if let Err(error) = &written {
            // The sink knows only that it was cancelled, and not why.
            let error = self.admission.cancel.reason().map_or_else(|| error.to_string(), Into::into);
            tracing::warn!(id = %self.id, %error, "a diff was broken off");
        }
        self.timer.finish(written.is_ok());
        written.is_ok()
    }
}

impl Session {
    /// The changes to the overlay that holds the filters' `path`, or else to the first that is persisted.
    pub async fn export(&self, filters: &api::Filters, format: DiffFormat) -> Result<Export, Error> {
        let request = self.check_filters(filters).await?;
        let index = self.persisted(request.mount.as_deref())?[0];
        let timer = Timer::start("diff");
        let admission = self.share().await?;
        let layer = admission.layer(index)?;
        let filters = request.for_layer(index, &layer, &admission);
        let shared = self.0.shared.clone();
        let max_bytes = shared.settings.get().diff_max_bytes.ceiling();
        let prepare = move || -> Result<Writer, LayerError> {
            let protected = shared.host.protected(&layer.origin.workspace);
            let lost = check_lost(&layer, &filters)?;
            let layer = if lost.is_some() { layer.without_workspace() } else { layer };
            Ok(match format {
                DiffFormat::Tar if filters.is_empty() => {
                    let export = layer.export(protected, max_bytes)?;
                    Box::new(|sink| export.write_to(sink))
                }
                DiffFormat::Tar => {
                    let export = layer.comparison(protected, filters)?.export(max_bytes)?;
                    Box::new(|sink| export.write_to(sink))
                }
                DiffFormat::Patch => {
                    let patch = layer.comparison(protected, filters)?.patch(max_bytes)?;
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

    /// How the overlay that holds the filters' `path`, or else the first, differs from its workspace.
    pub async fn changes(&self, filters: &api::Filters) -> Result<Vec<Change>, Error> {
        let request = self.check_filters(filters).await?;
        let index = self.overlays(request.mount.as_deref())?[0];
        let session = self.clone();
        spawn_timed("changes", async move {
            let admission = session.share().await?;
            if admission.sandbox.is_none() && !session.spec().mounts[index].persist {
                return Err(session.has_ended());
            }
            let layer = admission.layer(index)?;
            let filters = request.for_layer(index, &layer, &admission);
            let host = session.0.shared.host.clone();
            let list = move || {
                let protected = host.protected(&layer.origin.workspace);
                match check_lost(&layer, &filters)? {
                    Some(_) => layer.recorded_changes(&protected),
                    None => layer.comparison(protected, filters)?.changes(),
                }
            };
            Ok(spawn_blocking(list).await??)
        })
        .await
    }
}

/// Why the layer's workspace is lost, if it is. Filters are refused then, since they need it.
fn check_lost(layer: &Layer, filters: &Filters) -> Result<Option<LostWorkspace>, LayerError> {
    match layer.lost_workspace() {
        Some(lost) if !filters.is_empty() => Err(LayerError::Refused(format!(
            "{lost}; without filters, the session's changes can still be had"
        ))),
        lost => Ok(lost),
    }
}
