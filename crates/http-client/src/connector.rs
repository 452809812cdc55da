//! Opens the client's connections.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use execd_sys::process::{BoxFuture, Executor};
use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tower_service::Service;

/// Loopback answers at once, unless the server's backlog is full.
const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_PORT: u16 = 80;

#[derive(Clone)]
pub enum Connector {
    /// To the URL's host and port.
    Any(HttpConnector),
    /// To the URL's port, on this executor's loopback.
    Loopback(Arc<dyn Executor>),
}

/// `Executor::connect`, with a timeout.
pub async fn connect(executor: &dyn Executor, port: u16) -> io::Result<TcpStream> {
    timeout(LOOPBACK_TIMEOUT, executor.connect(port)).await?
}

impl Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = Box<dyn Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Self::Error>> {
        // So is `HttpConnector`, with its default resolver.
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move {
            Ok(match connector {
                Self::Any(mut connector) => connector.call(url).await?,
                Self::Loopback(executor) => {
                    TokioIo::new(connect(&*executor, url.port_u16().unwrap_or(DEFAULT_PORT)).await?)
                }
            })
        })
    }
}
