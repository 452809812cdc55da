//! The routes about the daemon itself: whether it answers, and what it serves.

use std::sync::Arc;

use execd_actors::Error;
use execd_api::paths;
use hyper::header::CONTENT_TYPE;
use serde_json::{Map, Value};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use warp::reply::with_header;
use warp::{Filter, Reply};

use super::with;
use crate::App;
use crate::http::{self, Answer, Group, Route};

pub fn routes(app: &Arc<App>) -> [Group; 2] {
    let ping = Route::get(paths::PING, warp::any().map(warp::reply), |doc| {
        doc.id("ping").summary("Check that the daemon answers").status(200, "It does").never_over_limit()
    });
    let description = Route::get(paths::OPENAPI, with(app).then(describe_api), |doc| {
        doc.id("describeApi")
            .summary("Get this description")
            .json::<Map<String, Value>>(200, "An OpenAPI document")
    });
    [Group::new("daemon", vec![ping]).also_in_sandboxes(), Group::new("daemon", vec![description])]
}

/// The document is made for each request, so that an idle daemon does not hold it.
async fn describe_api(app: Arc<App>) -> Answer {
    // Making it takes far more memory than its text does, so requests take turns.
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    let make = move || {
        let _turn = turn;
        http::document(&super::groups(&app)).to_string()
    };
    let text = spawn_blocking(make).await.map_err(Error::from)?;
    Ok(with_header(text, CONTENT_TYPE, "application/json").into_response())
}
