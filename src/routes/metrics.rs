//! `/metrics` and `/metrics/watch`.

use std::sync::Arc;

use execd_actors::Error;
use futures_util::stream;
use hyper::StatusCode;
use tokio::time::{MissedTickBehavior, interval};
use warp::{Filter, get, path};

use super::{Answer, Routes, first_of, json_reply, route, with};
use crate::App;
use crate::events::{Frames, event_stream};
use crate::host_metrics::PERIOD;
use crate::request::{Query, query};

pub fn routes(app: &Arc<App>) -> Routes {
    first_of([
        route(path!("metrics").and(get()).and(with(app)).map(snapshot)),
        route(path!("metrics" / "watch").and(get()).and(query()).and(with(app)).map(watch)),
    ])
}

fn snapshot(app: Arc<App>) -> Answer {
    Ok(json_reply(StatusCode::OK, &app.host_metrics.snapshot().map_err(Error::from)?))
}

/// Each record is taken when the client is ready for it, so none pile up for one that is slow.
fn watch(query: Query, app: Arc<App>) -> Answer {
    let frames = Frames::for_query(&query)?;
    app.host_metrics.snapshot().map_err(Error::from)?;
    let mut ticks = interval(PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    Ok(event_stream(stream::unfold((frames, ticks, app), |(mut frames, mut ticks, app)| async move {
        ticks.tick().await;
        frames.record(&app.host_metrics.snapshot().ok()?);
        Some((frames.take(), (frames, ticks, app)))
    })))
}
