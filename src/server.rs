//! Accepts connections and hands their requests to the guard, then to the routes.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use execd_actors::tripwire;
use futures_util::FutureExt;
use http_body_util::Either;
use hyper::StatusCode;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warp::Reply;
use warp::reply::Response;

use crate::error::ApiError;
use crate::overload::{Connection, Door, Surplus};
use crate::proxy::{self, Proxy};
use crate::routes::Routes;
use crate::telemetry::RequestTimer;
use crate::{App, guard, routes};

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
    pub async fn accept(&self, mut door: Door) -> Infallible {
        loop {
            let (connection, surplus) = door.next().await;
            self.serve(connection, surplus);
        }
    }

    fn serve(&self, connection: Connection, surplus: Option<Surplus>) {
        let stream = &connection.stream;
        // Events are small, and each should leave at once.
        let _ = stream.set_nodelay(true);
        let (app, routes) = (self.app.clone(), TowerToHyperService::new(warp::service(self.routes.clone())));
        let (Ok(own), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else { return };
        let proxy = self.proxy.clone();
        let origin = guard::Origin::new(own, peer);
        let asked = surplus.as_ref().map(|surplus| (surplus.shortage, Arc::new(AtomicBool::new(false))));
        let has_asked = asked.as_ref().map(|(_, has_asked)| has_asked.clone());
        let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            tracing::debug!(method = %request.method(), path = request.uri().path(), "request");
            let (app, routes, proxy, origin) = (app.clone(), routes.clone(), proxy.clone(), origin.clone());
            let shed = asked.as_ref().and_then(|(shortage, has_asked)| {
                has_asked.store(true, Relaxed);
                shortage.refusal(&request)
            });
            async move {
                let refusal = match shed {
                    Some(shed) => Some(shed.into_response()),
                    None => guard::refusal(&app, &origin, &request).await,
                };
                let destination = proxy::destination(&mut request, own.port());
                let timer = match destination {
                    Ok(None) => RequestTimer::start(request.method(), request.uri().path()),
                    _ => RequestTimer::start_proxied(request.method()),
                };
                let reply = match (refusal, destination) {
                    (Some(refusal), _) => refusal.map(Either::Left),
                    (None, Ok(None)) => {
                        let routing = AssertUnwindSafe(async {
                            tripwire::pass("route");
                            routes.call(request).await
                        });
                        routing.catch_unwind().await.unwrap_or_else(|_| Ok(panicked()))?.map(Either::Left)
                    }
                    (None, Ok(Some(port))) => {
                        match proxy.forward(request, port, peer.ip(), &app.settings.get()).await {
                            Ok(reply) => reply.map(Either::Right),
                            Err(failure) => failure.into_response().map(Either::Left),
                        }
                    }
                    (None, Err(failure)) => failure.into_response().map(Either::Left),
                };
                Ok::<_, Infallible>(timer.until_end_of(reply))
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
                // An idle connection just closes: its client would take a reply for that of its next request.
                Some(Err(error)) if error.is_timeout() => {
                    if let Some(parts) = serving.into_parts().filter(|parts| !parts.read_buf.is_empty()) {
                        drop(parts.io.inner().stream.try_write(late_headers_reply(patience).as_bytes()));
                    }
                }
                Some(_) => {}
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

/// hyper has seen no request, so it sends no reply.
fn late_headers_reply(patience: Duration) -> String {
    let message = format!("the headers took longer than header_timeout ({patience:?})");
    let body = serde_json::json!({ "code": "LIMIT_EXCEEDED", "message": message }).to_string();
    let head = "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: application/json";
    format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}
