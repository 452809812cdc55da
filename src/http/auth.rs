//! Decides whether a request may reach any route.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use execd_actors::Error;
use execd_api::{API_KEY_HEADER, ErrorCode, TOKEN_HEADER, Unauthorized, paths};
use execd_budget::DESCRIPTORS;
use execd_bwrap::Peers;
use execd_conf::Settings;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue, ORIGIN};
use hyper::{Request, StatusCode, Uri};
use subtle::ConstantTimeEq;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use warp::Reply;
use warp::reply::Response;

use super::error::ApiError;
use super::fds;
use super::reply::json_reply;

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

pub async fn refusal(
    settings: &Settings,
    peers: &Arc<Peers>,
    caller: &Caller,
    request: &Request<Incoming>,
) -> Option<Response> {
    let headers = request.headers();
    if let Some(token) = settings.access_token.expose() {
        let matches =
            |name| headers.get(name).is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into());
        return (!matches(TOKEN_HEADER) && !matches(API_KEY_HEADER) && !is_scrape(settings, request))
            .then(|| unauthorized(request.uri().path()));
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
        .find(|name| settings.host.is_loopback() && !headers.get_all(name).iter().all(is_local))?;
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
    json_reply(StatusCode::UNAUTHORIZED, &Unauthorized { error, code, message })
}

/// Prometheus can send a token only as `Authorization: Bearer`. That opens the metrics alone.
fn is_scrape(settings: &Settings, request: &Request<Incoming>) -> bool {
    let authorization = request.headers().get(AUTHORIZATION).map(HeaderValue::as_bytes);
    let Some((scheme, given)) = authorization.and_then(|value| value.split_at_checked("Bearer ".len()))
    else {
        return false;
    };
    let mut tokens =
        [&settings.metrics_token, &settings.access_token].into_iter().flat_map(|token| token.expose());
    scheme.eq_ignore_ascii_case(b"Bearer ")
        && matches!(request.uri().path(), paths::METRICS | paths::METRICS_PROMETHEUS)
        && tokens.any(|token| given.ct_eq(token.as_bytes()).into())
}

fn is_local(value: &HeaderValue) -> bool {
    let Ok(uri) = Uri::try_from(value.as_bytes()) else { return false };
    let host = uri.host().unwrap_or_default();
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
