//! A sandbox's endpoints, below `/v1/sandboxes/{id}/proxy/{port}`. The daemon serves two of the ports itself.

use std::sync::Arc;

use execd_actors::{ManagedSandbox, Sandboxes, Scope};
use execd_api::lifecycle::{API_PORT, POLICY_PORT};
use execd_api::{ErrorCode, TOKEN_HEADER, paths};
use hyper::{Method, Request};
use subtle::ConstantTimeEq;
use warp::Reply;
use warp::reply::Response;

use super::error::ApiError;
use super::proxy::{Destination, take_port};

/// The start of each path that OpenSandbox has and this daemon refuses, and what it is called.
const UNSUPPORTED: [(&str, &str); 2] =
    [("/v1/templates", "templates"), ("/credential-vault", "the credential vault")];

/// In the extensions of a request for the top-level API of a sandbox.
#[derive(Clone)]
pub struct InSandbox {
    pub sandbox: Arc<ManagedSandbox>,
    pub scope: Scope,
}

/// The sandbox's id, and what follows it, if `path` leads to an endpoint.
fn split(path: &str) -> Option<(&str, &str)> {
    let below = path.strip_prefix(paths::SANDBOXES)?.strip_prefix('/')?;
    Some(below.split_at(below.find('/')?)).filter(|(_, rest)| rest.starts_with("/proxy/"))
}

/// What `path` asks of a sandbox's top-level API, if it leads to one of its endpoints, and otherwise itself.
pub fn within_sandbox(path: &str) -> &str {
    let Some((_, rest)) = split(path) else { return path };
    rest.strip_prefix(&format!("/proxy/{API_PORT}")).filter(|route| route.starts_with('/')).unwrap_or(rest)
}

/// Whether `request` is for an endpoint, and has the token of that sandbox.
pub fn has_own_token<B>(request: &Request<B>, sandboxes: &Sandboxes) -> bool {
    let sandbox = split(request.uri().path()).and_then(|(id, _)| sandboxes.find(id));
    sandbox.is_some_and(|sandbox| has_token_of(&sandbox, request))
}

fn has_token_of<B>(sandbox: &ManagedSandbox, request: &Request<B>) -> bool {
    let mut given = request.headers().get_all(TOKEN_HEADER).iter();
    given.any(|given| given.as_bytes().ct_eq(sandbox.token().as_bytes()).into())
}

/// Takes an endpoint's prefix off `request`. `None` means that a route answers it, as for `proxy::destination`.
#[allow(clippy::result_large_err, reason = "it is the reply")]
pub fn destination<B>(
    request: &mut Request<B>,
    sandboxes: &Sandboxes,
) -> Result<Option<Destination>, Response> {
    let path = request.uri().path();
    let Some((id, rest)) = split(path) else { return Ok(None) };
    let prefix_bytes = path.len() - rest.len();
    let sandbox = sandboxes.find(id).ok_or_else(|| ApiError::no_sandbox(id).into_response())?;
    let scope = sandbox.scope().map_err(|error| match sandbox.start_failure() {
        // At any other status, an SDK would go on polling, and then report only its timeout.
        Some(cause) => ApiError::of(ErrorCode::Forbidden, format!("the sandbox did not start: {cause}")),
        None => error.into(),
    });
    let scope = scope.map_err(Reply::into_response)?;
    if has_token_of(&sandbox, request) {
        // With it, a server in the sandbox could change its own policy.
        request.headers_mut().remove(TOKEN_HEADER);
    }
    let mut port = take_port(request, prefix_bytes).map_err(Reply::into_response)?;
    while port == Some(API_PORT) {
        port = take_port(request, 0).map_err(Reply::into_response)?;
    }
    match port {
        None => drop(request.extensions_mut().insert(InSandbox { sandbox, scope })),
        Some(POLICY_PORT) => point_at_policy(request, &sandbox).map_err(Reply::into_response)?,
        Some(port) => return Ok(Some(Destination { session: Some(sandbox.id.to_string()), port })),
    }
    Ok(None)
}

fn point_at_policy<B>(request: &mut Request<B>, sandbox: &ManagedSandbox) -> Result<(), ApiError> {
    let path = request.uri().path();
    if path != "/policy" {
        let missing = || ApiError::of(ErrorCode::NotFound, format!("port {POLICY_PORT} has only /policy"));
        return Err(unsupported(path, false).unwrap_or_else(missing));
    }
    // A whole policy has `host_ports`, which a sandbox's token must not open.
    if ![Method::GET, Method::PATCH, Method::DELETE].contains(request.method()) {
        return Err(ApiError::of(ErrorCode::MethodNotAllowed, "/policy takes GET, PATCH and DELETE"));
    }
    let path = paths::fill(paths::SANDBOX_POLICY, &[&sandbox.id.to_string()]);
    let target = format!("{path}?{}", request.uri().query().unwrap_or_default());
    *request.uri_mut() = target.parse().map_err(|_| ApiError::invalid("the query is too long"))?;
    Ok(())
}

/// Names the feature of OpenSandbox's that a path with no route belongs to.
pub fn unsupported(path: &str, is_in_sandbox: bool) -> Option<ApiError> {
    let feature = match UNSUPPORTED.iter().find(|(start, _)| path.starts_with(start)) {
        Some((_, feature)) => feature,
        None if is_in_sandbox && path.starts_with("/v1/isolated") => "/v1/isolated inside a sandbox",
        None if path.starts_with(paths::SANDBOXES) && path.contains("/diagnostics/") => "diagnostics",
        None => return None,
    };
    Some(ApiError::not_implemented(feature))
}
