//! The daemon's HTTP/1.1 client, for the proxy, Jupyter and OTLP.
//!
//! It follows no redirect and uses no proxy from the environment, since either could leak a token.

mod connector;
mod retry_after;
mod stream;

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use execd_sys::process::Executor;
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, Builder};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use self::connector::Connector;
pub use self::connector::{Trust, connect};
pub use self::retry_after::retry_after;
pub use self::stream::Stream;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_CONNECTIONS_PER_SERVER: usize = 64;

/// `B` is the type of the requests' bodies.
pub struct Client<B = Full<Bytes>>(legacy::Client<Connector, B>);

impl<B> Client<B>
where
    B: Body<Data: Send, Error: Into<Box<dyn StdError + Send + Sync>>> + Send + Unpin + 'static,
{
    /// As `on_loopback`, but keeps idle connections for later requests.
    pub fn pooled_on_loopback(executor: Arc<dyn Executor>) -> Self {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        Self(
            builder
                .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS_PER_SERVER)
                .build(Connector::Loopback(executor)),
        )
    }

    /// Opens a connection for each request, and so holds no fd between them. The caller sets the timeout.
    pub fn unpooled(trust: Trust) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.enforce_http(false);
        Self::without_pool(Connector::Any(connector, Arc::new(trust)))
    }

    /// As `unpooled`, but connects without TLS to the URL's port on the loopback of `executor`, whatever its host.
    pub fn on_loopback(executor: Arc<dyn Executor>) -> Self {
        Self::without_pool(Connector::Loopback(executor))
    }

    fn without_pool(connector: Connector) -> Self {
        Self(Builder::new(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector))
    }

    /// Sends a request with an absolute URL. Returns when the head of the response has arrived.
    pub async fn send(&self, request: Request<B>) -> Result<Response<Incoming>, Error> {
        self.0.request(request).await.map_err(Error)
    }
}

/// The socket behind a 101 response from a [`Client`], and the bytes that were read past its head.
pub async fn upgraded_socket(response: Response<Incoming>) -> hyper::Result<(Stream, Bytes)> {
    let upgraded = hyper::upgrade::on(response).await?;
    let parts = upgraded.downcast::<TokioIo<Stream>>().expect("the client connects with a Stream");
    Ok((parts.io.into_inner(), parts.read_buf))
}

/// No response arrived.
#[derive(Debug)]
pub struct Error(legacy::Error);

impl Error {
    /// The last error in the chain of sources, which is usually the operating system's.
    pub fn root_cause(&self) -> &dyn StdError {
        let chain = std::iter::successors(Some(&self.0 as &dyn StdError), |error| (*error).source());
        chain.last().unwrap_or(&self.0)
    }
}

/// The library's own message, such as "client error (Connect)", names no cause.
impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let cause = self.0.source().filter(|_| !self.0.is_connect()).unwrap_or_else(|| self.root_cause());
        write!(formatter, "{cause}")
    }
}

impl StdError for Error {}
