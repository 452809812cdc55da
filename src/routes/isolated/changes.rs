//! Listing a session's changes, and following them as they happen.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_actors::{Error, WatchEvent};
use execd_api::{Event, Failure, isolated as api};
use execd_layers::{Change, ChangeKind, EntryKind};
use futures_util::stream;
use hyper::StatusCode;
use tokio::task::spawn_blocking;

use super::layers::filters;
use crate::App;
use crate::http::events::{Frames, pinged_stream};
use crate::http::request::Query;
use crate::http::{Answer, json_reply};

pub async fn list(id: String, query: Query, app: Arc<App>) -> Answer {
    let changes = app.sessions.get(&id)?.changes(&filters(&query)?).await?;
    let reply = move || {
        let changes = changes.into_iter().map(describe_change).collect();
        json_reply(StatusCode::OK, &api::ChangeList { changes })
    };
    Ok(spawn_blocking(reply).await.map_err(Error::from)?)
}

pub async fn watch(id: String, query: Query, app: Arc<App>) -> Answer {
    let session = app.sessions.get(&id)?;
    let frames = Frames::for_query(&query)?;
    let watch = session.watch(query.get("path").map(Path::new)).await?;
    let batches = stream::unfold(Some(watch), |watch| async {
        let mut watch = watch?;
        Some(match watch.next().await {
            Ok(events) => (events.into_iter().map(describe_event).collect(), Some(watch)),
            Err(error) => (vec![api::WatchEvent::Error { error: Failure::new("RuntimeError", error) }], None),
        })
    });
    Ok(pinged_stream(frames, Event::init(&id), batches))
}

fn describe_change(Change { path, change, kind, size }: Change) -> api::Change {
    api::Change { path: path_text(path), change: change_kind(change), r#type: file_type(kind), size }
}

fn describe_event(event: WatchEvent) -> api::WatchEvent {
    match event {
        WatchEvent::Change { path, change, kind } => api::WatchEvent::Change {
            change: change_kind(change),
            file_type: kind.map(file_type),
            path: path_text(path),
        },
        WatchEvent::Missed(reason) => api::WatchEvent::Missed { reason },
    }
}

/// A list can hold very many paths, so one that is UTF-8 is not copied.
fn path_text(path: PathBuf) -> String {
    path.into_os_string().into_string().unwrap_or_else(|path| path.to_string_lossy().into_owned())
}

fn change_kind(kind: ChangeKind) -> api::ChangeKind {
    match kind {
        ChangeKind::Added => api::ChangeKind::Added,
        ChangeKind::Modified => api::ChangeKind::Modified,
        ChangeKind::Deleted => api::ChangeKind::Deleted,
    }
}

fn file_type(kind: EntryKind) -> api::FileType {
    match kind {
        EntryKind::File => api::FileType::File,
        EntryKind::Directory => api::FileType::Directory,
        EntryKind::Symlink => api::FileType::Symlink,
        EntryKind::Fifo => api::FileType::Fifo,
        EntryKind::Socket => api::FileType::Socket,
        EntryKind::Device => api::FileType::Device,
    }
}
