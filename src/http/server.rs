//! Accepts connections and hands their requests to `auth`, then to the proxy or a route.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use execd_actors::{Sandboxes, Sessions};
use execd_api::{ErrorCode, paths};
use execd_budget::BodyCharge;
use execd_conf::LiveSettings;
use execd_sys::failpoint;
use futures_util::FutureExt;
use http_body_util::Either;
use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warp::Reply;
use warp::reply::Response;

use super::accept::{Acceptor, OverLimit};
use super::auth;
use super::connection::{Connection, MIN_READ_BYTES};
use super::endpoints::{self, InSandbox};
use super::error::ApiError;
use super::proxy::{self, Destination, Loopback, Origin, Proxy, ProxyBody};
use super::reply_body::{self, ReplyBody};
use super::request_id::RequestId;
use super::routing::Table;
use super::self_wake::repoll_on_self_wake;
use super::socket::Socket;
use crate::runtime_init::revocation::{self, Revoked};
use crate::telemetry::RequestTimer;

/// For the headers of the one request that a connection over the limit may make.
const OVER_LIMIT_HEADER_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Server {
    context: Arc<RequestContext>,
    connections: TaskTracker,
    closing: CancellationToken,
}

/// What the requests of all connections use.
struct RequestContext {
    settings: LiveSettings,
    sessions: Arc<Sessions>,
    sandboxes: Arc<Sandboxes>,
    table: Table,
    proxy: Proxy,
}

impl RequestContext {
    #[allow(clippy::result_large_err, reason = "either is the reply")]
    async fn forward(
        &self,
        request: Request<Incoming>,
        Destination { session, port }: Destination,
        origin: Origin,
    ) -> Result<hyper::Response<ProxyBody>, Response> {
        let refuse = |error| ApiError::from(error).into_response();
        let loopback = match session {
            None => Loopback::Host,
            Some(id) => {
                let session = self.sessions.get(&id).map_err(refuse)?;
                session.check_not_paused().map_err(refuse)?;
                let activity = session.keep_active().await.map_err(refuse)?;
                Loopback::Of { executor: activity.executor(), _guard: Arc::new(activity) }
            }
        };
        let settings = self.settings.get();
        self.proxy.forward(request, loopback, port, origin, &settings).await.map_err(Reply::into_response)
    }
}

impl Server {
    pub fn new(
        settings: LiveSettings,
        sessions: Arc<Sessions>,
        sandboxes: Arc<Sandboxes>,
        table: Table,
    ) -> Self {
        Self {
            context: Arc::new(RequestContext { settings, sessions, sandboxes, table, proxy: Proxy::new() }),
            connections: TaskTracker::new(),
            closing: CancellationToken::new(),
        }
    }

    /// Serves until it is dropped.
    pub async fn accept(&self, mut acceptor: Acceptor) -> Infallible {
        loop {
            let (socket, over_limit) = acceptor.next().await;
            self.serve(socket, acceptor.tls(), over_limit);
        }
    }

    fn serve(&self, socket: Socket, tls: Option<Arc<ServerConfig>>, over_limit: Option<OverLimit>) {
        let stream = &socket.stream;
        // Events are small, and each should leave at once.
        let _ = stream.set_nodelay(true);
        let context = self.context.clone();
        let (Ok(own), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else { return };
        let caller = auth::Caller::new(own, peer);
        let origin = Origin { address: peer.ip(), uses_tls: tls.is_some() };
        let asked =
            over_limit.as_ref().map(|over_limit| (over_limit.shortage, Arc::new(AtomicBool::new(false))));
        let has_asked = asked.as_ref().map(|(_, has_asked)| has_asked.clone());
        let state = socket.state.clone();
        let service = service_fn(move |mut request: Request<Incoming>| {
            tracing::debug!(method = %request.method(), path = request.uri().path(), "request");
            let context = context.clone();
            let caller = caller.clone();
            let overload = asked.as_ref().and_then(|(shortage, has_asked)| {
                has_asked.store(true, Relaxed);
                shortage.refusal(&request)
            });
            let state = state.clone();
            state.in_request.store(true, Relaxed);
            state.header_bytes.store(0, Relaxed);
            let body_bytes = request.body().size_hint().exact().unwrap_or(u64::MAX);
            let is_safe = request.method().is_safe();
            async move {
                let RequestContext { settings, sessions, sandboxes, table, .. } = &*context;
                let request_id = RequestId::of(&request);
                // Runtime inits take turns, so one does not end another.
                let revoked =
                    (request.uri().path() != paths::INIT).then(revocation::signal).unwrap_or_default();
                let refusal = overload.map(Reply::into_response);
                let refusal = match refusal.or_else(|| auth::gate_refusal(request.uri().path())) {
                    Some(refusal) => Some(refusal),
                    None if endpoints::has_own_token(&request, sandboxes) => None,
                    None => auth::refusal(&settings.get(), sessions.peers(), &caller, &request).await,
                };
                let destination = match proxy::destination(&mut request, own.port()) {
                    Ok(None) => endpoints::destination(&mut request, sandboxes),
                    elsewhere => elsewhere.map_err(Reply::into_response),
                };
                let is_in_sandbox = request.extensions().get::<InSandbox>().is_some();
                let route = table.find(request.method(), request.uri().path(), is_in_sandbox);
                let timer = match (&destination, route) {
                    (Ok(None), Some(route)) => {
                        RequestTimer::start(request.method(), route.label, route.file_operation)
                    }
                    (Ok(None), None) => RequestTimer::start_unmatched(request.method()),
                    _ => RequestTimer::start_proxied(request.method()),
                };
                let answer = async {
                    match (refusal, destination) {
                        (Some(refusal), _) => refusal.map(Either::Left),
                        (None, Ok(None)) => {
                            let routing = AssertUnwindSafe(async {
                                failpoint::hit("route");
                                match route {
                                    Some(route) => BodyCharge::scope(route.answer(request)).await,
                                    None => table.unmatched(request.uri().path(), is_in_sandbox),
                                }
                            });
                            let reply = routing.catch_unwind().await.unwrap_or_else(|_| panicked());
                            let reply = if is_safe { reply_body::admit(reply) } else { reply };
                            reply.map(Either::Left)
                        }
                        (None, Ok(Some(destination))) => {
                            match context.forward(request, destination, origin).await {
                                Ok(reply) => reply.map(Either::Right),
                                Err(failure) => failure.map(Either::Left),
                            }
                        }
                        (None, Err(failure)) => failure.map(Either::Left),
                    }
                };
                let mut reply = tokio::select! {
                    biased;
                    () = revoked.cancelled() => ApiError::from(Revoked).into_response().map(Either::Left),
                    reply = answer => reply,
                };
                request_id.write_to(reply.headers_mut());
                // An error may come before the body is read. hyper skips only what it has of it already.
                let may_be_unread = body_bytes > 0 && reply.status().as_u16() >= 400;
                state.must_drain.store(may_be_unread, Relaxed);
                if may_be_unread && body_bytes > MIN_READ_BYTES as u64 {
                    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(timer.until_end_of(ReplyBody::wrap(reply, state)))
            }
        });
        let header_timeout = match over_limit {
            Some(_) => OVER_LIMIT_HEADER_TIMEOUT,
            None => self.context.settings.get().header_timeout.0,
        };
        let closing = self.closing.clone();
        self.connections.spawn(async move {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).keep_alive(over_limit.is_none());
            builder.header_read_timeout(Some(header_timeout).filter(|timeout| !timeout.is_zero()));
            let close = over_limit.map_or(closing, |over_limit| over_limit.displaced);
            let connection = match tls {
                None => Connection::plain(socket),
                // The box keeps the handshake's state out of the task of every connection.
                Some(config) => match Box::pin(handshake(socket, config, header_timeout, &close)).await {
                    Some(connection) => connection,
                    None => return,
                },
            };
            let mut serving = builder.serve_connection(TokioIo::new(connection), service).with_upgrades();
            match close.run_until_cancelled(repoll_on_self_wake(&mut serving)).await {
                None if has_asked.is_some_and(|has_asked| !has_asked.load(Relaxed)) => {}
                None => {
                    Pin::new(&mut serving).graceful_shutdown();
                    let _ = serving.await;
                }
                Some(outcome) => {
                    let Some(http1::Parts { io, read_buf, .. }) = serving.into_parts() else { return };
                    let mut connection = io.into_inner();
                    // An idle connection just closes: its client would take a reply for that of its next request.
                    if outcome.as_ref().is_err_and(hyper::Error::is_timeout) && !read_buf.is_empty() {
                        let message =
                            format!("the headers took longer than header_timeout ({header_timeout:?})");
                        connection.refuse("408 Request Timeout", ErrorCode::LimitExceeded, &message);
                    }
                    drop(read_buf);
                    if connection.state.must_drain.load(Relaxed)
                        || outcome.is_err_and(|error| error.is_parse())
                    {
                        close.run_until_cancelled(connection.drain()).await;
                    }
                }
            }
        });
    }

    /// Closes idle connections, and waits up to `grace` for the replies in progress.
    pub async fn drain(&self, grace: Duration) {
        self.closing.cancel();
        self.connections.close();
        let _ = tokio::time::timeout(grace, self.connections.wait()).await;
    }
}

/// `None` if the handshake fails, outlasts a `limit` other than zero, or is cut short by `close`.
async fn handshake(
    socket: Socket,
    config: Arc<ServerConfig>,
    limit: Duration,
    close: &CancellationToken,
) -> Option<Connection> {
    let limit = if limit.is_zero() { Duration::MAX } else { limit };
    let secured = tokio::time::timeout(limit, Connection::secure(socket, config));
    let secured = close.run_until_cancelled(secured).await?.unwrap_or_else(|late| Err(late.into()));
    secured.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok()
}

fn panicked() -> Response {
    let message = "the request met an internal error, which the daemon's standard error describes";
    ApiError::runtime(message).into_response()
}
