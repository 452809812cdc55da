//! Opens the client's connections.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use execd_sys::process::{BoxFuture, Executor};
use execd_tls::PemFile;
use hyper::Uri;
use hyper::http::uri::Scheme;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tower_service::Service;

use crate::stream::Stream;

/// Loopback answers at once, unless the server's backlog is full.
const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_PORT: u16 = 80;

#[derive(Clone)]
pub enum Connector {
    /// To the URL's host and port, with TLS if it is `https`.
    Any(HttpConnector, Arc<Trust>),
    /// To the URL's port, on this executor's loopback.
    Loopback(Arc<dyn Executor>),
}

/// The certificate authorities of a client. They are read when they are first needed.
pub struct Trust {
    setting: &'static str,
    ca_file: Option<PathBuf>,
    connector: OnceCell<TlsConnector>,
}

impl Trust {
    /// The system's authorities, and those in `ca_file`. Errors call that file by its `setting`.
    pub fn new(setting: &'static str, ca_file: Option<PathBuf>) -> Self {
        Self { setting, ca_file, connector: OnceCell::new() }
    }

    async fn connector(&self) -> io::Result<&TlsConnector> {
        let setting = self.setting;
        let ca_file = self.ca_file.clone();
        let build = move || {
            let authorities = execd_tls::authorities(PemFile::given(setting, ca_file.as_deref()))?;
            Ok(Arc::new(execd_tls::client_config(authorities)).into())
        };
        self.connector.get_or_try_init(|| async { spawn_blocking(build).await? }).await
    }

    async fn secure(&self, host: &str, stream: TcpStream) -> io::Result<Stream> {
        let connected = self.connector().await?.connect(execd_tls::server_name(host)?, stream).await;
        connected.map(Stream::tls).map_err(|error| execd_tls::explain(error, self.setting))
    }
}

/// `Executor::connect`, with a timeout.
pub async fn connect(executor: &dyn Executor, port: u16) -> io::Result<TcpStream> {
    timeout(LOOPBACK_TIMEOUT, executor.connect(port)).await?
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = Box<dyn Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Self::Error>> {
        // So is `HttpConnector`, with its default resolver.
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move {
            Ok(TokioIo::new(match connector {
                Self::Any(mut connector, trust) => {
                    let stream = connector.call(url.clone()).await?.into_inner();
                    if url.scheme() == Some(&Scheme::HTTPS) {
                        trust.secure(url.host().unwrap_or_default(), stream).await?
                    } else {
                        Stream::plain(stream)
                    }
                }
                Self::Loopback(executor) => {
                    Stream::plain(connect(&*executor, url.port_u16().unwrap_or(DEFAULT_PORT)).await?)
                }
            }))
        })
    }
}
