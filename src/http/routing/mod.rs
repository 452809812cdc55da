//! The form in which routes are declared. One list of them gives the router, the labels of the request
//! metrics, the `Allow` header and the OpenAPI document.

mod document;
mod operation;
mod parameters;
mod table;

use hyper::Method;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Rejection, Reply};

pub use self::document::document;
pub use self::operation::Operation;
pub use self::parameters::{Params, param, params};
pub use self::table::Table;

/// It is called only for the document, and at the first request with a query, so descriptions take no heap.
type Describe = fn(Operation) -> Operation;

/// A method and a path, with the filter that answers it and its description.
#[derive(Clone)]
pub struct Route {
    method: Method,
    path: &'static str,
    /// It extracts what its handler needs and calls it. The table has matched the method and the path.
    filter: BoxedFilter<(Response,)>,
    describe: Describe,
    file_operation: Option<&'static str>,
}

/// A warp filter that ends in a handler.
pub trait Handler {
    fn boxed_reply(self) -> BoxedFilter<(Response,)>;
}

impl<F, R> Handler for F
where
    F: Filter<Extract = (R,)> + Clone + Send + Sync + 'static,
    F::Error: Into<Rejection>,
    R: Reply + 'static,
{
    fn boxed_reply(self) -> BoxedFilter<(Response,)> {
        self.map(Reply::into_response).boxed()
    }
}

impl Route {
    pub fn get(path: &'static str, handler: impl Handler, describe: Describe) -> Self {
        Self::new(Method::GET, path, handler.boxed_reply(), describe)
    }

    pub fn post(path: &'static str, handler: impl Handler, describe: Describe) -> Self {
        Self::new(Method::POST, path, handler.boxed_reply(), describe)
    }

    pub fn put(path: &'static str, handler: impl Handler, describe: Describe) -> Self {
        Self::new(Method::PUT, path, handler.boxed_reply(), describe)
    }

    pub fn patch(path: &'static str, handler: impl Handler, describe: Describe) -> Self {
        Self::new(Method::PATCH, path, handler.boxed_reply(), describe)
    }

    pub fn delete(path: &'static str, handler: impl Handler, describe: Describe) -> Self {
        Self::new(Method::DELETE, path, handler.boxed_reply(), describe)
    }

    fn new(method: Method, path: &'static str, filter: BoxedFilter<(Response,)>, describe: Describe) -> Self {
        Self { method, path, filter, describe, file_operation: None }
    }

    /// Also times the route in the metric of file operations, under this label.
    pub fn file_operation(self, label: &'static str) -> Self {
        Self { file_operation: Some(label), ..self }
    }
}

/// Routes that share an OpenAPI tag, and perhaps a prefix and some responses.
pub struct Group {
    tag: &'static str,
    prefix: &'static str,
    id_suffix: &'static str,
    describe: Describe,
    routes: Vec<Route>,
    serves_sandboxes: bool,
}

impl Group {
    pub fn new(tag: &'static str, routes: Vec<Route>) -> Self {
        Self {
            tag,
            prefix: "",
            id_suffix: "",
            describe: |operation| operation,
            routes,
            serves_sandboxes: false,
        }
    }

    /// Also serves the routes at each sandbox's API endpoint, to anyone who has that sandbox's token. So their
    /// handlers must reach nothing outside the request's scope.
    pub fn also_in_sandboxes(self) -> Self {
        Self { serves_sandboxes: true, ..self }
    }

    /// Puts `prefix` before each path, and `id_suffix` after each operation's id.
    pub fn under(self, prefix: &'static str, id_suffix: &'static str) -> Self {
        Self { prefix, id_suffix, ..self }
    }

    /// Describes what all the routes have in common. A route's own description of a status wins.
    pub fn describe(self, describe: Describe) -> Self {
        Self { describe, ..self }
    }
}
