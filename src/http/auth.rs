//! Decides whether a request may reach any route.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use execd_actors::Error;
use execd_api::{API_KEY_HEADER, ErrorCode, TOKEN_HEADER, Unauthorized, paths};
use execd_budget::DESCRIPTORS;
use execd_bwrap::Peers;
use execd_conf::Settings;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue, ORIGIN, WWW_AUTHENTICATE};
use hyper::{Request, StatusCode, Uri};
use serde_json::json;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use warp::Reply;
use warp::reply::{Response, with_header};

use super::credential::Credential;
use super::error::ApiError;
use super::fds;
use super::reply::json_reply;
use crate::runtime_init::Readiness;

/// The most that `Peers::may_be_session` has open at once. Without them it says yes.
const PEER_CHECK_FDS: usize = 2;

/// Where a connection comes from. It is checked once, at its first request.
#[derive(Clone)]
pub struct Caller {
    own: SocketAddr,
    peer: SocketAddr,
    may_be_session: Arc<OnceCell<bool>>,
}

impl Caller {
    pub fn new(own: SocketAddr, peer: SocketAddr) -> Self {
        Self { own, peer, may_be_session: Arc::default() }
    }

    /// Fails if it cannot tell for lack of descriptors. The next request is then checked again.
    async fn may_be_session(&self, peers: &Arc<Peers>) -> Result<bool, Error> {
        let check = async || {
            let peers = peers.clone();
            let Self { own, peer, .. } = *self;
            let may_be_session = peers.is_watching()
                && spawn_blocking(move || peers.may_be_session(own, peer)).await.unwrap_or(true);
            if may_be_session && !fds::can_open(PEER_CHECK_FDS) {
                return Err(DESCRIPTORS.refuse().into());
            }
            Ok(may_be_session)
        };
        self.may_be_session.get_or_try_init(check).await.copied()
    }
}

/// Until a runtime init has succeeded, only the routes for a control plane are served, whatever the token.
pub fn gate_refusal(path: &str) -> Option<Response> {
    if Readiness::current() != Readiness::Gated || matches!(path, paths::PING | paths::READY | paths::INIT) {
        return None;
    }
    let error = format!("the daemon is waiting for a runtime init to succeed: POST {}", paths::INIT);
    // A control plane reads `error`, and other clients the usual two fields.
    let body = json!({ "error": error, "code": ErrorCode::ServiceUnavailable, "message": error });
    Some(json_reply(StatusCode::SERVICE_UNAVAILABLE, &body))
}

pub async fn refusal(
    settings: &Settings,
    peers: &Arc<Peers>,
    caller: &Caller,
    request: &Request<Incoming>,
) -> Option<Response> {
    let headers = request.headers();
    let path = request.uri().path();
    let credential = Credential::in_force(settings);
    // A control plane that sets a verifier or the gate probes with no token.
    let is_ping_open = settings.runtime_init || matches!(credential, Some(Credential::Verifier(_)));
    if path == paths::READY || path == paths::PING && is_ping_open {
        return None;
    }
    if let Some(credential) = credential {
        if credential.find_in(headers).is_some() || is_scrape(settings, credential, request) {
            return None;
        }
        // An open init goes on to the checks of a daemon that has no token.
        if !(path == paths::INIT && settings.runtime_init && !settings.init_auth) {
            return Some(unauthorized(path));
        }
    }
    let may_be_session = match caller.may_be_session(peers).await {
        Ok(verdict) => verdict,
        Err(refusal) => return Some(ApiError::from(refusal).into_response()),
    };
    if may_be_session {
        let message =
            "this connection may come from an isolated session; if it does not, set an access token";
        return Some(ApiError::of(ErrorCode::Forbidden, message).into_response());
    }
    // Any web page can make a browser call loopback, or point its own name there.
    let foreign = [HOST, ORIGIN]
        .into_iter()
        .find(|name| settings.host.is_loopback() && !headers.get_all(name).iter().all(is_local))
        // Only a browser sends this, and none is a control plane.
        .or_else(|| (path == paths::INIT && headers.contains_key(ORIGIN)).then_some(ORIGIN))?;
    let message = format!("the {foreign} header names another site; set an access token to allow that");
    Some(ApiError::of(ErrorCode::Forbidden, message).into_response())
}

/// The SDKs read an error of the lifecycle API from `code` and `message`.
fn unauthorized(path: &str) -> Response {
    let error = format!("the {TOKEN_HEADER} header is missing or wrong");
    let is_lifecycle = paths::is_lifecycle(path);
    let message =
        is_lifecycle.then(|| format!("the {API_KEY_HEADER} or {TOKEN_HEADER} header is missing or wrong"));
    let code = is_lifecycle.then(|| "INVALID_API_KEY".into());
    let reply = json_reply(StatusCode::UNAUTHORIZED, &Unauthorized { error, code, message });
    with_header(reply, WWW_AUTHENTICATE, format!(r#"ApiKey realm="execd", header="{TOKEN_HEADER}""#))
        .into_response()
}

/// Prometheus can send a token only as `Authorization: Bearer`. That opens the metrics alone.
fn is_scrape(settings: &Settings, credential: Credential, request: &Request<Incoming>) -> bool {
    let authorization = request.headers().get(AUTHORIZATION).map(HeaderValue::as_bytes);
    let Some((scheme, given)) = authorization.and_then(|value| value.split_at_checked("Bearer ".len()))
    else {
        return false;
    };
    let mut credentials =
        settings.metrics_token.expose().map(Credential::Token).into_iter().chain([credential]);
    scheme.eq_ignore_ascii_case(b"Bearer ")
        && matches!(request.uri().path(), paths::METRICS | paths::METRICS_PROMETHEUS)
        && credentials.any(|credential| credential.accepts(given))
}

fn is_local(value: &HeaderValue) -> bool {
    let Ok(uri) = Uri::try_from(value.as_bytes()) else { return false };
    let host = uri.host().unwrap_or_default();
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
