//! `/metrics`, `/metrics/prometheus` and `/metrics/watch`.

use std::sync::Arc;

use execd_actors::Error;
use execd_api::daemon::HostMetrics;
use execd_api::paths;
use futures_util::stream;
use hyper::header::{ACCEPT, CONTENT_TYPE, VARY};
use hyper::{HeaderMap, StatusCode};
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval};
use warp::header::headers_cloned;
use warp::reply::with_header;
use warp::{Filter, Reply};

use super::{Scoped, scoped, with};
use crate::App;
use crate::http::events::{Frames, event_stream};
use crate::http::request::{Query, query};
use crate::http::{Answer, ApiError, Group, Route, json_reply};
use crate::telemetry::{self, PERIOD};

pub fn routes(app: &Arc<App>) -> [Group; 2] {
    const UNREADABLE: &str = "/proc cannot be read";
    let routes = vec![
        Route::get(paths::METRICS, headers_cloned().and(scoped(app)).then(negotiated), |mut doc| {
            let text = "The latest sample, or the Prometheus metrics if `Accept` prefers text";
            let content = json!({
                "application/json": { "schema": doc.schema::<HostMetrics>() },
                "text/plain": { "schema": { "type": "string" } },
            });
            doc.id("getHostMetrics")
                .summary("Get the host's CPU and memory use")
                .accepts_metrics_token()
                .response(200, json!({ "description": text, "content": content }))
                .status(500, UNREADABLE)
        }),
        Route::get(paths::METRICS_WATCH, query().and(scoped(app)).then(watch), |doc| {
            doc.id("watchHostMetrics")
                .summary("Follow the host's CPU and memory use")
                .sse()
                .events::<HostMetrics>(200, "One sample every second")
                .status(400, "A parameter is malformed")
                .status(500, UNREADABLE)
        }),
    ];
    let prometheus =
        Route::get(paths::METRICS_PROMETHEUS, with(app).map(|app: Arc<App>| exposition(&app)), |doc| {
            let content = json!({ "text/plain": { "schema": { "type": "string" } } });
            doc.id("scrapeMetrics")
                .summary("Get the daemon's own metrics")
                .accepts_metrics_token()
                .response(200, json!({ "description": "Prometheus's text format", "content": content }))
        });
    [Group::new("daemon", routes).also_in_sandboxes(), Group::new("daemon", vec![prometheus])]
}

async fn negotiated(headers: HeaderMap, app: Scoped) -> impl Reply {
    let wants_text = quality(&headers, &["text/plain", "application/openmetrics-text"])
        > quality(&headers, &["application/json"]);
    // The daemon's own metrics are not a sandbox's to see.
    let answer = match wants_text && app.sandbox.is_none() {
        true => exposition(&app),
        false => sample(&app).await.map(|sample| json_reply(StatusCode::OK, &sample)),
    };
    with_header(answer, VARY, "Accept")
}

/// How much `Accept` wants the best of `types`, from 0 to 1. A wildcard names none of them.
fn quality(headers: &HeaderMap, types: &[&str]) -> f32 {
    let ranges =
        headers.get_all(ACCEPT).iter().flat_map(|value| value.to_str()).flat_map(|list| list.split(','));
    let weight = |range: &str| {
        let mut parts = range.split(';').map(str::trim);
        parts.next().filter(|name| types.iter().any(|wanted| wanted.eq_ignore_ascii_case(name)))?;
        parts.find_map(|part| part.strip_prefix("q=")).map_or(Some(1.0), |number| number.parse().ok())
    };
    ranges.filter_map(weight).fold(0.0, f32::max)
}

fn exposition(app: &App) -> Answer {
    let text = telemetry::exposition(&app.sessions);
    Ok(with_header(text, CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8").into_response())
}

async fn sample(app: &Scoped) -> Result<HostMetrics, ApiError> {
    let host = app.host_metrics.snapshot().map_err(Error::from)?;
    match &app.sandbox {
        Some(sandbox) => Ok(telemetry::of_sandbox(&sandbox.load().await?, &host)),
        None => Ok(host),
    }
}

/// Each record is taken when the client is ready for it, so none pile up for one that is slow.
async fn watch(query: Query, app: Scoped) -> Answer {
    let frames = Frames::for_query(&query)?;
    sample(&app).await?;
    let mut ticks = interval(PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    Ok(event_stream(stream::unfold((frames, ticks, app), |(mut frames, mut ticks, app)| async move {
        ticks.tick().await;
        frames.record(&sample(&app).await.ok()?);
        Some((frames.take(), (frames, ticks, app)))
    })))
}
