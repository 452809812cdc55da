//! Chooses whose files a request works on, and runs that work on a thread of its own.

use std::any::Any;
use std::sync::Arc;

use execd_actors::host_writes;
use execd_api::MAX_UNIX_ID;
use execd_budget::BodyCharge;
use execd_files::FileOps;
use hyper::Method;
use warp::Filter;
use warp::filters::BoxedFilter;

use crate::App;
use crate::http::transfer::ResponseWriter;
use crate::http::{Answer, ApiError, Params, params};
use crate::routes::{Scoped, scoped};

/// What the path has before `/files` or `/directories`.
pub enum Prefix {
    None,
    Identity(String, String),
    Session(String),
}

/// Whose files a request works on.
pub struct Target {
    pub prefix: Prefix,
    /// Whether the request may change files.
    writes: bool,
    pub app: Scoped,
}

pub fn target(app: &Arc<App>) -> BoxedFilter<(Target,)> {
    let prefix =
        params().map(|params: Params| match ["session_id", "uid", "gid"].map(|name| params.get(name)) {
            [Some(id), ..] => Prefix::Session(id.into()),
            [None, Some(uid), Some(gid)] => Prefix::Identity(uid.into(), gid.into()),
            _ => Prefix::None,
        });
    let writes = warp::method().map(|method: Method| !method.is_safe());
    prefix.and(writes).and(scoped(app)).map(|prefix, writes, app| Target { prefix, writes, app }).boxed()
}

impl Target {
    /// Has `work` answer the request. It runs on a thread of its own, where it may block.
    pub async fn serve(
        self,
        work: impl FnOnce(&FileOps, &mut ResponseWriter) -> Answer + Send + 'static,
    ) -> Answer {
        let mut session = self.app.scope.session().cloned();
        let fs_target = match &self.prefix {
            Prefix::None => self.app.scope.files(None).await?,
            Prefix::Identity(uid, gid) => {
                self.app.scope.files(Some((id("uid", uid)?, id("gid", gid)?))).await?
            }
            Prefix::Session(id) => session.insert(self.app.sessions.get(id)?).files().await?,
        };
        let (mut writer, answer) =
            ResponseWriter::new(fs_target.cancellation(), self.app.settings.get().stall_timeout.0);
        let slot = execd_budget::FILE_REQUESTS.try_reserve(1)?;
        // The parsed body stays charged until the thread is done with it, even if the client leaves.
        let body = BodyCharge::current();
        fs_target.spawn(reserve_for_listing, move |ops| {
            let outcome = ops.map_err(Into::into).and_then(|ops| work(&ops, &mut writer));
            drop(body);
            match session {
                _ if !self.writes => {}
                Some(session) => session.record_host_writes(),
                // A symlink in the path may have led into any workspace.
                None => host_writes::record_anywhere(),
            }
            writer.close(outcome);
            drop(slot);
        })?;
        answer
            .await
            .map_err(|_| execd_files::Error::Io(std::io::Error::other("the file operation failed")))?
    }
}

/// Charges for the names that a listing keeps in memory until its client has read them.
fn reserve_for_listing(bytes: u64) -> Result<Box<dyn Any>, String> {
    match execd_budget::STREAMS.try_reserve(bytes) {
        Ok(reservation) => Ok(Box::new(reservation)),
        Err(error) => Err(error.to_string()),
    }
}

fn id(role: &str, text: &str) -> Result<u32, ApiError> {
    let id = text.parse().ok().filter(|id| *id <= MAX_UNIX_ID && !text.starts_with('+'));
    id.ok_or_else(|| {
        ApiError::invalid(format!("{role} must be a number from 0 to {MAX_UNIX_ID}, not {text:?}"))
    })
}
