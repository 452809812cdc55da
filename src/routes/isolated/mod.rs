//! `/v1/isolated`: sessions, their runs and their layers.

mod branches;
mod capabilities;
mod changes;
mod create;
mod layers;
mod one_shot;
mod runs;
mod state;

use std::sync::Arc;

use warp::{Filter, delete, get, path, post};

use super::{first_of, route, with};
use crate::App;
use crate::http::Routes;
use crate::http::request::{body, query};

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
        route(path!("session" / String).and(get()).and(with(app)).then(state::get)),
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
        route(
            path!("session" / String / "changes").and(get()).and(query()).and(with(app)).then(changes::list),
        ),
        route(
            path!("session" / String / "watch").and(get()).and(query()).and(with(app)).then(changes::watch),
        ),
        route(path!("session" / String / "refresh").and(post()).and(with(app)).then(branches::refresh)),
        route(path!("session" / String / "reset").and(post()).and(with(app)).then(branches::reset)),
        route(
            path!("session" / String / "checkpoints").and(post()).and(with(app)).then(branches::checkpoint),
        ),
        route(path!("session" / String / "checkpoints").and(get()).and(with(app)).then(branches::list)),
        route(
            path!("session" / String / "checkpoints" / String)
                .and(delete())
                .and(with(app))
                .then(branches::delete),
        ),
        route(
            path!("session" / String / "rollback")
                .and(post())
                .and(body(app))
                .and(with(app))
                .then(branches::rollback),
        ),
        route(
            path!("session" / String / "fork").and(post()).and(body(app)).and(with(app)).then(branches::fork),
        ),
        route(path!("run").and(post()).and(query()).and(body(app)).and(with(app)).then(one_shot::run)),
        route(path!("sessions").and(get()).and(query()).and(with(app)).then(state::list)),
        route(path!("capabilities").and(get()).and(with(app)).map(capabilities::get)),
    ]);
    path!("v1" / "isolated" / ..).and(group).boxed()
}
