//! Listing a session's changes, and following them as they happen.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use execd_actors::{Error, WatchEvent};
use execd_layers::{Change, ChangeKind, EntryKind};
use futures_util::{StreamExt, stream};
use hyper::StatusCode;
use serde::Serialize;
use serde_json::json;
use tokio::task::spawn_blocking;

use crate::App;
use crate::http::events::{Frames, event_stream};
use crate::http::request::Query;
use crate::http::{Answer, json_reply};

#[derive(Serialize)]
struct Listed<'a> {
    path: Cow<'a, str>,
    change: ChangeKind,
    r#type: EntryKind,
    size: u64,
}

#[derive(Serialize)]
struct List<'a> {
    changes: Vec<Listed<'a>>,
}

pub async fn list(id: String, query: Query, app: Arc<App>) -> Answer {
    let changes = app.sessions.get(&id)?.changes(query.get("path").map(Path::new)).await?;
    let reply = move || {
        let listed = changes.iter().map(|&Change { ref path, change, kind, size }| Listed {
            path: path.to_string_lossy(),
            change,
            r#type: kind,
            size,
        });
        json_reply(StatusCode::OK, &List { changes: listed.collect() })
    };
    Ok(spawn_blocking(reply).await.map_err(Error::from)?)
}

pub async fn watch(id: String, query: Query, app: Arc<App>) -> Answer {
    let (session, mut frames) = (app.sessions.get(&id)?, Frames::for_query(&query)?);
    let watch = session.watch(query.get("path").map(Path::new)).await?;
    let (pings, opening) = (frames.open(&id), frames.take());
    let rest = stream::unfold(Some((watch, frames, pings)), |state| async {
        let (mut watch, mut frames, mut pings) = state?;
        tokio::select! {
            events = watch.next() => match events {
                Ok(events) => events.into_iter().for_each(|event| frame(&mut frames, event)),
                Err(error) => {
                    let error = json!({ "ename": "RuntimeError", "evalue": error.to_string(), "traceback": [] });
                    frames.event("error", json!({ "error": error }));
                    return Some((frames.take(), None));
                }
            },
            _ = pings.tick() => frames.ping(),
        }
        Some((frames.take(), Some((watch, frames, pings))))
    });
    Ok(event_stream(stream::iter([opening]).chain(rest)))
}

fn frame(frames: &mut Frames, event: WatchEvent) {
    match event {
        WatchEvent::Change { path, change, kind } => {
            let mut fields = json!({ "path": path.to_string_lossy(), "change": change });
            if let Some(kind) = kind {
                fields["file_type"] = json!(kind);
            }
            frames.event("change", fields);
        }
        WatchEvent::Missed(reason) => frames.event("missed", json!({ "reason": reason })),
    }
}
