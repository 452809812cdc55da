//! Finds the route of a request, and runs it.

use execd_api::ErrorCode;
use hyper::body::Incoming;
use hyper::header::ALLOW;
use hyper::service::Service;
use hyper::{Method, Request};
use hyper_util::service::TowerToHyperService;
use warp::Reply;
use warp::filters::BoxedFilter;
use warp::reply::{Response, with_header};

use super::Group;
use super::parameters::{self, Params};
use crate::http::error::ApiError;

/// Where two routes match a request, the earlier one gets it.
pub struct Table(Vec<TableEntry>);

pub struct TableEntry {
    method: Method,
    pattern: &'static str,
    filter: BoxedFilter<(Response,)>,
    /// The route's name in the request metrics.
    pub label: &'static str,
    pub file_operation: Option<&'static str>,
}

impl Table {
    /// The strings that it makes are never freed, so make only one.
    pub fn new(groups: Vec<Group>) -> Self {
        let entries = groups.into_iter().flat_map(|Group { prefix, routes, .. }| {
            routes.into_iter().map(move |route| {
                let pattern = [prefix, route.path].concat().leak();
                TableEntry {
                    method: route.method,
                    label: parameters::label(pattern).leak(),
                    pattern,
                    filter: route.filter,
                    file_operation: route.file_operation,
                }
            })
        });
        Self(entries.collect())
    }

    pub fn find(&self, method: &Method, path: &str) -> Option<&TableEntry> {
        self.0.iter().find(|entry| entry.method == method && parameters::matches(entry.pattern, path))
    }

    /// The reply to a request for which `find` has no route.
    pub fn unmatched(&self, path: &str) -> Response {
        let methods = [Method::GET, Method::POST, Method::DELETE];
        let allowed = methods.iter().filter(|method| self.find(method, path).is_some());
        let allowed = Vec::from_iter(allowed.map(Method::as_str)).join(", ");
        if allowed.is_empty() {
            return ApiError::of(ErrorCode::NotFound, "there is no such route").into_response();
        }
        let error = ApiError::of(ErrorCode::MethodNotAllowed, "this route takes another method");
        with_header(error, ALLOW, allowed).into_response()
    }
}

impl TableEntry {
    pub async fn answer(&self, mut request: Request<Incoming>) -> Response {
        let params = Params::new(self.pattern, request.uri().clone());
        request.extensions_mut().insert(params);
        let Ok(reply) = TowerToHyperService::new(warp::service(self.filter.clone())).call(request).await;
        reply
    }
}
