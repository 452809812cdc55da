//! `/code`: cells in Jupyter kernels, SQL, and the contexts that keep a kernel's state.

mod contexts;
mod run;

use std::sync::Arc;

use warp::{Filter, delete, get, path, post};

use super::{first_of, route, with};
use crate::App;
use crate::http::Routes;
use crate::http::request::{body, query};

pub fn routes(app: &Arc<App>) -> Routes {
    let group = first_of([
        route(path::end().and(post()).and(query()).and(body(app)).and(with(app)).then(run::start)),
        route(path::end().and(delete()).and(query()).and(with(app)).then(super::command::interrupt)),
        route(path!("context").and(post()).and(body(app)).and(with(app)).then(contexts::create)),
        route(path!("contexts").and(get()).and(query()).and(with(app)).map(contexts::list)),
        route(path!("contexts").and(delete()).and(query()).and(with(app)).then(contexts::delete_all)),
        route(path!("contexts" / String).and(get()).and(with(app)).map(contexts::get)),
        route(path!("contexts" / String).and(delete()).and(with(app)).then(contexts::delete)),
    ]);
    path("code").and(group).boxed()
}
