//! Pulls and pushes, as streams of events.

use std::sync::Arc;
use std::time::Instant;

use execd_actors::Transfer;
use execd_api::images::{self as api, TransferEvent};
use execd_api::{Event, Failure, milliseconds};
use execd_images::registry::{LayerProgress, LayerState};
use futures_util::stream;
use warp::reply::Response;

use crate::App;
use crate::http::events::{Frames, pinged_stream};
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError};

pub async fn pull(query: Query, body: Body, app: Arc<App>) -> Answer {
    let frames = Frames::for_query(&query)?;
    let api::PullRequest { uri, auth } = body.json()?;
    Ok(follow(frames, app.sessions.images().pull(&uri, auth.as_ref())?))
}

pub async fn push(query: Query, body: Body, app: Arc<App>) -> Answer {
    let frames = Frames::for_query(&query)?;
    let api::PushRequest { source, uri, auth } = body.json()?;
    Ok(follow(frames, app.sessions.images().push(&source, &uri, auth.as_ref())?))
}

fn follow(frames: Frames, transfer: Transfer) -> Response {
    let began = Instant::now();
    let init = Event::init(&transfer.uri);
    let events = stream::unfold(Some((transfer, Vec::new())), move |state| async move {
        let (mut transfer, reported): (Transfer, Vec<LayerProgress>) = state?;
        let outcome = transfer.next_update().await;
        let layers = transfer.layers();
        let changed = layers.iter().enumerate().filter(|(index, layer)| reported.get(*index) != Some(layer));
        let mut events: Vec<_> = changed.map(|(_, layer)| progress_event(layer)).collect();
        let Some(outcome) = outcome else { return Some((events, Some((transfer, layers)))) };
        events.push(match outcome.map_err(ApiError::from) {
            Ok(digest) => TransferEvent::ExecutionComplete {
                uri: transfer.uri,
                digest,
                execution_time: milliseconds(began.elapsed()),
            },
            Err(error) => TransferEvent::Error { error: Failure::new(&error.code_name(), error.message()) },
        });
        Some((events, None))
    });
    pinged_stream(frames, init, events)
}

fn progress_event(layer: &LayerProgress) -> TransferEvent {
    TransferEvent::Progress(api::LayerProgress {
        layer: layer.digest.to_string(),
        state: match layer.state {
            LayerState::Waiting => api::LayerState::Waiting,
            LayerState::Transferring => api::LayerState::Transferring,
            LayerState::Done => api::LayerState::Done,
            LayerState::Present => api::LayerState::Present,
        },
        done_bytes: layer.done_bytes,
        total_bytes: layer.total_bytes,
    })
}
