//! Accepts connections and hands their requests to the guard, then to the routes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Either;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use warp::Reply;

use crate::proxy::{self, Proxy};
use crate::routes::Routes;
use crate::telemetry::RequestTimer;
use crate::{App, guard, routes};

/// For a request's headers to arrive. It also ends idle connections, so it exceeds the time for
/// which clients and proxies keep them.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// An accept fails when descriptors run out, and no event says when they are back.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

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
    pub async fn accept(&self, listener: TcpListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.serve(stream),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    fn serve(&self, stream: TcpStream) {
        // Events are small, and each should leave at once.
        let _ = stream.set_nodelay(true);
        let (app, routes) = (self.app.clone(), TowerToHyperService::new(warp::service(self.routes.clone())));
        let (Ok(own), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else { return };
        let proxy = self.proxy.clone();
        let origin = guard::Origin::new(own, peer);
        let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            tracing::debug!(method = %request.method(), path = request.uri().path(), "request");
            let (app, routes, proxy, origin) = (app.clone(), routes.clone(), proxy.clone(), origin.clone());
            async move {
                let refusal = guard::refusal(&app, &origin, &request).await;
                let destination = proxy::destination(&mut request, own.port());
                let timer = match destination {
                    Ok(None) => RequestTimer::start(request.method(), request.uri().path()),
                    _ => RequestTimer::start_proxied(request.method()),
                };
                let reply = match (refusal, destination) {
                    (Some(refusal), _) => refusal.map(Either::Left),
                    (None, Ok(None)) => routes.call(request).await?.map(Either::Left),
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
        let closing = self.closing.clone();
        self.connections.spawn(async move {
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
            let mut connection =
                std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
            if closing.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                drop(connection.await);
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
