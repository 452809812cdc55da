//! Accepts connections and hands their requests to the guard, then to the routes.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use execd_budget::BodyCharge;
use execd_sys::failpoint;
use futures_util::FutureExt;
use http_body_util::Either;
use hyper::StatusCode;
use hyper::body::Body;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warp::Reply;
use warp::reply::Response;

use super::accept::{Acceptor, OverLimit};
use super::auth;
use super::connection::{Connection, MIN_READ_BYTES};
use super::error::ApiError;
use super::proxy::{self, Proxy};
use super::reply::Routes;
use super::reply_body::{self, ReplyBody};
use crate::telemetry::RequestTimer;
use crate::{App, routes};

/// For the headers of a surplus connection's one request.
const SURPLUS_HEADER_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Server {
    app: Arc<App>,
    routes: Routes,
    proxy: Arc<Proxy>,
    connections: TaskTracker,
    closing: CancellationToken,
}

impl Server {
    pub fn new(app: Arc<App>) -> Self {
        Self {
            routes: routes::all(&app),
            proxy: Arc::new(Proxy::new()),
            app,
            connections: TaskTracker::new(),
            closing: CancellationToken::new(),
        }
    }

    /// Serves until it is dropped.
    pub async fn accept(&self, mut acceptor: Acceptor) -> Infallible {
        loop {
            let (connection, surplus) = acceptor.next().await;
            self.serve(connection, surplus);
        }
    }

    fn serve(&self, connection: Connection, surplus: Option<OverLimit>) {
        let stream = &connection.stream;
        // Events are small, and each should leave at once.
        let _ = stream.set_nodelay(true);
        let (app, routes) = (self.app.clone(), TowerToHyperService::new(warp::service(self.routes.clone())));
        let (Ok(own), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else { return };
        let proxy = self.proxy.clone();
        let origin = auth::Origin::new(own, peer);
        let asked = surplus.as_ref().map(|surplus| (surplus.shortage, Arc::new(AtomicBool::new(false))));
        let has_asked = asked.as_ref().map(|(_, has_asked)| has_asked.clone());
        let state = connection.state.clone();
        let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            tracing::debug!(method = %request.method(), path = request.uri().path(), "request");
            let (app, routes, proxy, origin) = (app.clone(), routes.clone(), proxy.clone(), origin.clone());
            let shed = asked.as_ref().and_then(|(shortage, has_asked)| {
                has_asked.store(true, Relaxed);
                shortage.refusal(&request)
            });
            let state = state.clone();
            state.in_request.store(true, Relaxed);
            state.header_bytes.store(0, Relaxed);
            let body_bytes = request.body().size_hint().exact().unwrap_or(u64::MAX);
            let is_safe = request.method().is_safe();
            async move {
                let refusal = match shed {
                    Some(shed) => Some(shed.into_response()),
                    None => auth::refusal(&app, &origin, &request).await,
                };
                let destination = proxy::destination(&mut request, own.port());
                let timer = match destination {
                    Ok(None) => RequestTimer::start(request.method(), request.uri().path()),
                    _ => RequestTimer::start_proxied(request.method()),
                };
                let mut reply = match (refusal, destination) {
                    (Some(refusal), _) => refusal.map(Either::Left),
                    (None, Ok(None)) => {
                        let routing = AssertUnwindSafe(async {
                            failpoint::hit("route");
                            BodyCharge::scope(routes.call(request)).await
                        });
                        let reply = routing.catch_unwind().await.unwrap_or_else(|_| Ok(panicked()))?;
                        let reply = if is_safe { reply_body::admit(reply) } else { reply };
                        reply.map(Either::Left)
                    }
                    (None, Ok(Some(port))) => {
                        match proxy.forward(request, port, peer.ip(), &app.settings.get()).await {
                            Ok(reply) => reply.map(Either::Right),
                            Err(failure) => failure.into_response().map(Either::Left),
                        }
                    }
                    (None, Err(failure)) => failure.into_response().map(Either::Left),
                };
                // An error may come before the body is read. hyper skips only what it has of it already.
                let may_be_unread = body_bytes > 0 && reply.status().as_u16() >= 400;
                state.must_drain.store(may_be_unread, Relaxed);
                if may_be_unread && body_bytes > MIN_READ_BYTES as u64 {
                    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(timer.until_end_of(ReplyBody::wrap(reply, state)))
            }
        });
        let patience = match surplus {
            Some(_) => SURPLUS_HEADER_TIMEOUT,
            None => self.app.settings.get().header_timeout.0,
        };
        let closing = self.closing.clone();
        self.connections.spawn(async move {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).keep_alive(surplus.is_none());
            builder.header_read_timeout(Some(patience).filter(|patience| !patience.is_zero()));
            let mut serving = builder.serve_connection(TokioIo::new(connection), service).with_upgrades();
            let dismissed = surplus.map_or(closing, |surplus| surplus.displaced);
            match dismissed.run_until_cancelled(&mut serving).await {
                None if has_asked.is_some_and(|has_asked| !has_asked.load(Relaxed)) => {}
                None => {
                    Pin::new(&mut serving).graceful_shutdown();
                    drop(serving.await);
                }
                Some(outcome) => {
                    let Some(http1::Parts { io, read_buf, .. }) = serving.into_parts() else { return };
                    let connection = io.into_inner();
                    // An idle connection just closes: its client would take a reply for that of its next request.
                    if outcome.as_ref().is_err_and(hyper::Error::is_timeout) && !read_buf.is_empty() {
                        let message = format!("the headers took longer than header_timeout ({patience:?})");
                        connection.refuse("408 Request Timeout", &message);
                    }
                    drop(read_buf);
                    if connection.state.must_drain.load(Relaxed)
                        || outcome.is_err_and(|error| error.is_parse())
                    {
                        dismissed.run_until_cancelled(connection.drain()).await;
                    }
                }
            }
        });
    }

    /// Closes idle connections, and waits up to `patience` for the replies in progress.
    pub async fn drain(&self, patience: Duration) {
        self.closing.cancel();
        self.connections.close();
        drop(tokio::time::timeout(patience, self.connections.wait()).await);
    }
}

fn panicked() -> Response {
    let message = "the request met an internal error, which the daemon's standard error describes";
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "RUNTIME_ERROR", message).into_response()
}
