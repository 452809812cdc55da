//! The routes. Each module declares its rows beside their handlers, and `groups` lists them all.

mod code;
mod command;
mod daemon;
mod files;
mod images;
mod isolated;
mod metrics;
mod outcome;
mod pty;
mod runtime_init;
mod sandboxes;
mod scoped;
mod snapshots;

use std::convert::Infallible;
use std::sync::Arc;

use warp::{Filter, Rejection};

use self::scoped::{Scoped, scoped};
use crate::App;
use crate::http::request::{self, Body};
use crate::http::{Group, Table};

pub fn table(app: &Arc<App>) -> Table {
    Table::new(groups(app))
}

/// The table is searched in this order, so the routes of sessions come first.
fn groups(app: &Arc<App>) -> Vec<Group> {
    let mut groups = isolated::routes(app);
    groups.extend([daemon::routes(app), sandboxes::routes(app), metrics::routes(app)].into_iter().flatten());
    groups.extend([
        command::routes(app),
        command::shell_routes(app),
        code::routes(app),
        pty::routes(app),
        images::routes(app),
        snapshots::routes(app),
        runtime_init::routes(app),
    ]);
    groups.extend(files::routes(app));
    groups
}

fn with(app: &Arc<App>) -> impl Filter<Extract = (Arc<App>,), Error = Infallible> + Clone + use<> {
    let app = app.clone();
    warp::any().map(move || app.clone())
}

fn body(app: &App) -> impl Filter<Extract = (Body,), Error = Rejection> + Clone + use<> {
    request::json_body(app.settings.clone())
}
