//! `/files` and `/directories`: for the host, for a chosen identity, and for an isolated session.

mod download;
mod edits;
mod listing;
mod upload;

use std::any::Any;
use std::sync::Arc;

use execd_actors::host_writes;
use execd_budget::BodyCharge;
use execd_files::{FileOps, FsTarget};
use hyper::Method;
use warp::filters::BoxedFilter;
use warp::header::headers_cloned;
use warp::{Filter, delete, get, path, post};

use super::{first_of, route, with};
use crate::App;
use crate::http::request::{body, query};
use crate::http::transfer::ResponseWriter;
use crate::http::{Answer, ApiError, Routes};

pub fn routes(app: &Arc<App>) -> Routes {
    let files = || target(app).and(path("files"));
    let directories = || target(app).and(path("directories"));
    first_of([
        route(files().and(path!("info")).and(get()).and(query()).then(listing::info)),
        route(files().and(path!("search")).and(get()).and(query()).then(listing::search)),
        route(
            files()
                .and(path!("download"))
                .and(get())
                .and(query())
                .and(headers_cloned())
                .then(download::download),
        ),
        route(
            files()
                .and(path!("upload"))
                .and(post())
                .and(headers_cloned())
                .and(warp::body::stream())
                .then(upload::upload),
        ),
        route(files().and(path!("mv")).and(post()).and(body(app)).then(edits::rename)),
        route(files().and(path!("permissions")).and(post()).and(body(app)).then(edits::set_permissions)),
        route(files().and(path!("replace")).and(post()).and(query()).and(body(app)).then(edits::replace)),
        route(files().and(path::end()).and(delete()).and(query()).then(edits::remove_files)),
        route(directories().and(path!("list")).and(get()).and(query()).then(listing::list)),
        route(directories().and(path::end()).and(post()).and(body(app)).then(edits::make_directories)),
        route(directories().and(path::end()).and(delete()).and(query()).then(edits::remove_trees)),
    ])
}

enum Prefix {
    None,
    Identity(String, String),
    Session(String),
}

/// The files that a request is aimed at.
struct Target {
    prefix: Prefix,
    /// Whether the request may change files.
    writes: bool,
    app: Arc<App>,
}

fn target(app: &Arc<App>) -> BoxedFilter<(Target,)> {
    let identity = path!("v1" / "filesystem" / String / String / ..).map(Prefix::Identity);
    let session = path!("v1" / "isolated" / "session" / String / ..).map(Prefix::Session);
    let prefix = identity.or(session).unify().or(warp::any().map(|| Prefix::None)).unify();
    let writes = warp::method().map(|method: Method| !method.is_safe());
    prefix.and(writes).and(with(app)).map(|prefix, writes, app| Target { prefix, writes, app }).boxed()
}

impl Target {
    /// Has `work` answer the request. It runs on a thread of its own, where it may block.
    async fn serve(
        self,
        work: impl FnOnce(&FileOps, &mut ResponseWriter) -> Answer + Send + 'static,
    ) -> Answer {
        let mut session = None;
        let site = match &self.prefix {
            Prefix::None => FsTarget::Host,
            Prefix::Identity(uid, gid) => FsTarget::Identity { uid: id("uid", uid)?, gid: id("gid", gid)? },
            Prefix::Session(id) => session.insert(self.app.sessions.get(id)?).files().await?,
        };
        let (mut writer, answer) =
            ResponseWriter::new(site.cancellation(), self.app.settings.get().stall_timeout.0);
        let slot = execd_budget::FILE_REQUESTS.try_reserve(1)?;
        // The thread keeps what was parsed from the body, even if the client leaves.
        let body = BodyCharge::current();
        site.spawn(reserve_for_listing, move |tree| {
            let outcome = tree.map_err(Into::into).and_then(|tree| work(&tree, &mut writer));
            drop(body);
            match session {
                _ if !self.writes => {}
                Some(session) => session.record_host_writes(),
                // A symlink on the way may have led anywhere.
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

/// A listing holds its names for as long as its client takes to read them.
fn reserve_for_listing(bytes: u64) -> Result<Box<dyn Any>, String> {
    match execd_budget::STREAMS.try_reserve(bytes) {
        Ok(reservation) => Ok(Box::new(reservation)),
        Err(error) => Err(error.to_string()),
    }
}

fn id(role: &str, text: &str) -> Result<u32, ApiError> {
    // To the kernel, the largest number means "no change".
    let id = text.parse().ok().filter(|id| *id != u32::MAX && !text.starts_with('+'));
    id.ok_or_else(|| ApiError::invalid(format!("{role} must be a number from 0 to 4294967294, not {text:?}")))
}
