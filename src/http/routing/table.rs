//! Finds the route of a request, and runs it.

use std::sync::OnceLock;

use execd_api::ErrorCode;
use hyper::body::Incoming;
use hyper::header::ALLOW;
use hyper::service::Service;
use hyper::{Method, Request};
use hyper_util::service::TowerToHyperService;
use schemars::SchemaGenerator;
use warp::Reply;
use warp::filters::BoxedFilter;
use warp::reply::{Response, with_header};

use super::parameters::{self, Params};
use super::{Describe, Group, Operation};
use crate::http::endpoints::unsupported;
use crate::http::error::ApiError;
use crate::http::request::IgnoredFields;

/// Where two routes match a request, the earlier one gets it.
pub struct Table(Vec<TableEntry>);

pub struct TableEntry {
    method: Method,
    pattern: &'static str,
    serves_sandboxes: bool,
    filter: BoxedFilter<(Response,)>,
    /// The group's description and the route's.
    describe: [Describe; 2],
    /// The query parameters that the descriptions have. Any other counts as ignored.
    query_names: OnceLock<Vec<String>>,
    /// The route's name in the request metrics.
    pub label: &'static str,
    pub file_operation: Option<&'static str>,
}

impl Table {
    /// The strings that it makes are never freed, so make only one.
    pub fn new(groups: Vec<Group>) -> Self {
        let entries =
            groups.into_iter().flat_map(|Group { prefix, routes, describe, serves_sandboxes, .. }| {
                routes.into_iter().map(move |route| {
                    let pattern = [prefix, route.path].concat().leak();
                    TableEntry {
                        method: route.method,
                        label: parameters::label(pattern).leak(),
                        pattern,
                        serves_sandboxes,
                        filter: route.filter,
                        describe: [describe, route.describe],
                        query_names: OnceLock::new(),
                        file_operation: route.file_operation,
                    }
                })
            });
        Self(entries.collect())
    }

    pub fn find(&self, method: &Method, path: &str, is_in_sandbox: bool) -> Option<&TableEntry> {
        // hyper leaves the body out of the reply to a HEAD.
        let method = if method == Method::HEAD { &Method::GET } else { method };
        let mut served = self.0.iter().filter(|entry| entry.serves_sandboxes || !is_in_sandbox);
        served.find(|entry| entry.method == method && parameters::matches(entry.pattern, path))
    }

    /// The reply to a request for which `find` has no route.
    pub fn unmatched(&self, path: &str, is_in_sandbox: bool) -> Response {
        let methods = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
        let allowed = methods.iter().filter(|method| self.find(method, path, is_in_sandbox).is_some());
        let allowed = Vec::from_iter(allowed.map(Method::as_str)).join(", ");
        if allowed.is_empty() {
            let missing = || ApiError::of(ErrorCode::NotFound, "there is no such route");
            return unsupported(path, is_in_sandbox).unwrap_or_else(missing).into_response();
        }
        let error = ApiError::of(ErrorCode::MethodNotAllowed, "this route takes another method");
        with_header(error, ALLOW, allowed).into_response()
    }
}

impl TableEntry {
    pub async fn answer(&self, mut request: Request<Incoming>) -> Response {
        let params = Params::new(self.pattern, request.uri().clone());
        request.extensions_mut().insert(params);
        let ignored = IgnoredFields::default();
        if let Some(query) = request.uri().query() {
            ignored.note_query(query, self.query_names());
        }
        request.extensions_mut().insert(ignored.clone());
        let Ok(mut reply) = TowerToHyperService::new(warp::service(self.filter.clone())).call(request).await;
        ignored.write_header(reply.headers_mut());
        reply
    }

    fn query_names(&self) -> &[String] {
        self.query_names.get_or_init(|| {
            let blank = Operation::new("", SchemaGenerator::default());
            self.describe.iter().fold(blank, |operation, describe| describe(operation)).query_names()
        })
    }
}
