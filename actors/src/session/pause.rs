//! Stops a session's processes until a client lets them go on. Meanwhile no work is admitted.

use std::sync::atomic::Ordering::SeqCst;

use super::{Session, Status};
use crate::error::Error;

impl Session {
    pub fn is_paused(&self) -> bool {
        self.0.paused.load(SeqCst) && self.0.summary.borrow().status == Status::Active
    }

    pub fn check_not_paused(&self) -> Result<(), Error> {
        if self.is_paused() {
            Err(Error::Busy("the sandbox is paused; resume it first".into()))
        } else {
            Ok(())
        }
    }

    /// The caller keeps this and `resume` from overlapping, and lets each finish.
    pub(crate) async fn pause(&self) -> Result<(), Error> {
        // A commit or a checkpoint ends by letting the processes go on, so none may be in progress.
        let admission = self.share().await?;
        let sandbox = admission.sandbox.as_ref().ok_or_else(|| self.has_ended())?;
        self.0.paused.store(true, SeqCst);
        Ok(sandbox.pause().await.inspect_err(|_| self.0.paused.store(false, SeqCst))?)
    }

    pub(crate) async fn resume(&self) -> Result<(), Error> {
        self.keep_active().await?.sandbox().resume().await?;
        self.0.paused.store(false, SeqCst);
        Ok(())
    }
}
