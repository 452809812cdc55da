//! `/v1/isolated`: sessions, their runs and their layers.

mod capabilities;
mod create;
mod layers;
mod runs;
mod state;

use std::sync::Arc;

use warp::{Filter, delete, get, path, post};

use super::{Routes, first_of, route, with};
use crate::App;
use crate::request::{body, query};

pub fn routes(app: &Arc<App>) -> Routes {
    // Each path comes before its method, so that an unknown path is a 404 and not a 405.
    let group = first_of([
        route(path!("session").and(post()).and(body(app)).and(with(app)).then(create::create)),
        route(
            path!("session" / String / "run")
                .and(post())
                .and(query())
                .and(body(app))
                .and(with(app))
                .then(runs::start),
        ),
        route(path!("session" / String).and(delete()).and(query()).and(with(app)).then(state::delete)),
        route(path!("session" / String).and(get()).and(with(app)).map(state::get)),
        route(path!("session" / String / "runs" / String).and(get()).and(with(app)).then(runs::status)),
        route(path!("session" / String / "runs" / String).and(delete()).and(with(app)).then(runs::stop)),
        route(
            path!("session" / String / "runs" / String / "logs")
                .and(get())
                .and(query())
                .and(with(app))
                .then(runs::logs),
        ),
        route(path!("session" / String / "diff").and(get()).and(query()).and(with(app)).then(layers::diff)),
        route(
            path!("session" / String / "commit")
                .and(post())
                .and(query())
                .and(body(app))
                .and(with(app))
                .then(layers::commit),
        ),
        route(path!("sessions").and(get()).and(query()).and(with(app)).map(state::list)),
        route(path!("capabilities").and(get()).and(with(app)).map(capabilities::get)),
    ]);
    path!("v1" / "isolated" / ..).and(group).boxed()
}
