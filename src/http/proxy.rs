//! `/proxy/{port}`: passes requests, and upgraded connections, to servers on the loopback of the host
//! or of a session.
//!
//! This runs ahead of warp, which can neither hand over a body untouched nor tunnel an upgrade.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use execd_api::network::TCP_UPGRADE;
use execd_api::{API_KEY_HEADER, TOKEN_HEADER, paths};
use execd_budget::STREAMS;
use execd_conf::Settings;
use execd_http_client::{Client, connect};
use execd_sys::process::{Executor, HostExecutor};
use futures_util::TryFutureExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderName, HeaderValue, TRANSFER_ENCODING, UPGRADE, VIA};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Request, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use warp::Reply;
use warp::reply::{Response, with_status};

use super::credential::Credential;
use super::fds;
use super::reply_body::Producer;

/// How often one request may pass through the proxy of this or another execd.
const MAX_HOPS: usize = 8;
const OUR_VIA: &str = "1.1 execd";
const TUNNEL_BUFFER_BYTES: usize = 32 << 10;
/// These describe one connection, as do the headers that `Connection` names.
const HOP_BY_HOP: [&str; 6] =
    ["connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "upgrade"];

/// Why a request was not passed on. It is answered in plain text.
pub struct ProxyError(StatusCode, String);

impl Reply for ProxyError {
    fn into_response(self) -> Response {
        with_status(self.1 + "\n", self.0).into_response()
    }
}

/// The server that a request is for.
pub struct Destination {
    /// The id of the session on whose loopback it listens. `None` is the host.
    pub session: Option<String>,
    pub port: u16,
}

/// How a request reached the daemon.
#[derive(Clone, Copy)]
pub struct Origin {
    pub address: IpAddr,
    pub uses_tls: bool,
}

/// Takes the proxy's prefixes off `request`. `None` means that it is for this daemon, which then serves
/// it in place, with no second connection.
pub fn destination<B>(request: &mut Request<B>, own_port: u16) -> Result<Option<Destination>, ProxyError> {
    let mut own_hops = 0;
    while let Some(port) = take_port_after(request, 0, own_hops)? {
        if port != own_port {
            return Ok(Some(Destination { session: None, port }));
        }
        own_hops += 1;
    }
    let Some(prefix) = session_prefix(request.uri().path()) else { return Ok(None) };
    let session = prefix.rsplit('/').next().map(String::from);
    let prefix_bytes = prefix.len();
    Ok(take_port(request, prefix_bytes)?.map(|port| Destination { session, port }))
}

/// Whether `path` leads to the host's proxy or to a session's.
pub fn is_proxied(path: &str) -> bool {
    path[session_prefix(path).map_or(0, str::len)..].starts_with("/proxy/")
}

/// The start of `path`, up to the end of a session's id, if `/proxy` follows.
fn session_prefix(path: &str) -> Option<&str> {
    let (id, rest) = path.strip_prefix(paths::CREATE_SESSION)?.strip_prefix('/')?.split_once('/')?;
    (!id.is_empty() && rest.starts_with("proxy")).then(|| &path[..path.len() - rest.len() - 1])
}

/// If `/proxy/{port}` follows the first `prefix_bytes` of the path, this takes both off `request`, which
/// is then ready for `Proxy::forward`, and returns the port.
pub fn take_port<B>(request: &mut Request<B>, prefix_bytes: usize) -> Result<Option<u16>, ProxyError> {
    take_port_after(request, prefix_bytes, 0)
}

fn take_port_after<B>(
    request: &mut Request<B>,
    prefix_bytes: usize,
    own_hops: usize,
) -> Result<Option<u16>, ProxyError> {
    let Some((port, rest)) = split(request.uri(), prefix_bytes)? else { return Ok(None) };
    let vias = list(request.headers(), &VIA).filter(|via| *via == OUR_VIA).count();
    if own_hops + vias >= MAX_HOPS {
        let message = format!("the request has been proxied {MAX_HOPS} times, which looks like a loop");
        return Err(ProxyError(StatusCode::LOOP_DETECTED, message));
    }
    *request.uri_mut() = rest;
    Ok(Some(port))
}

/// The port, and the URL on it. The path and query stay encoded exactly as they came.
fn split(uri: &Uri, prefix_bytes: usize) -> Result<Option<(u16, Uri)>, ProxyError> {
    let target =
        uri.path_and_query().and_then(|target| target.as_str().get(prefix_bytes..)?.strip_prefix("/proxy"));
    let Some(target) = target.filter(|rest| rest.is_empty() || rest.starts_with(['/', '?'])) else {
        return Ok(None);
    };
    let target = target.strip_prefix('/').unwrap_or(target);
    let (digits, rest) = target.split_at(target.find(['/', '?']).unwrap_or(target.len()));
    let invalid = |message| ProxyError(StatusCode::BAD_REQUEST, message);
    let port = digits.parse::<NonZeroU16>().ok().filter(|_| !digits.starts_with('+')).ok_or_else(|| {
        invalid(format!(
            "the path must begin /proxy/{{port}}, with a port from 1 to 65535, not {digits:.32?}"
        ))
    })?;
    let url = format!("http://127.0.0.1:{port}/{}", rest.strip_prefix('/').unwrap_or(rest));
    let url = url.try_into().map_err(|error| invalid(format!("the path cannot be passed on: {error}")))?;
    Ok(Some((port.get(), url)))
}

/// The items of a header that holds a comma-separated list.
fn list<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(HeaderValue::to_str)
        .flat_map(|text| text.split(','))
        .map(str::trim)
}

/// Leaves only the headers that are meant for the far end. Returns whether they ask for an upgrade.
fn strip_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let named: Vec<HeaderName> = list(headers, &CONNECTION).flat_map(str::parse).collect();
    let upgrade = headers.get(UPGRADE).filter(|_| named.contains(&UPGRADE)).cloned();
    for name in named.iter().map(HeaderName::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let Some(protocol) = upgrade else { return false };
    headers.extend([(CONNECTION, HeaderValue::from_static("Upgrade")), (UPGRADE, protocol)]);
    true
}

/// Whose loopback a request is for.
#[derive(Clone)]
pub enum Loopback {
    Host,
    /// An executor's, with a guard that is held until the reply or the tunnel ends.
    Of {
        executor: Arc<dyn Executor>,
        _guard: Arc<dyn Send + Sync>,
    },
}

/// The body of a proxied reply.
pub struct ProxyBody {
    /// Absent for a plain TCP tunnel, whose reply is the proxy's own.
    upstream: Option<Incoming>,
    _loopback: Loopback,
}

impl Body for ProxyBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        self.upstream.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.upstream.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.upstream.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

/// Only connections to the host's servers are pooled: an idle session should hold no descriptor.
pub struct Proxy(Client<Incoming>);

impl Proxy {
    pub fn new() -> Self {
        Self(Client::pooled_on_loopback(Arc::new(HostExecutor)))
    }

    /// Passes on a request that `take_port` has pointed at `port`. Both bodies are streamed.
    pub async fn forward(
        &self,
        mut request: Request<Incoming>,
        loopback: Loopback,
        port: u16,
        origin: Origin,
        settings: &Settings,
    ) -> Result<hyper::Response<ProxyBody>, ProxyError> {
        STREAMS.check().map_err(|refusal| ProxyError(StatusCode::TOO_MANY_REQUESTS, refusal.to_string()))?;
        let upstream_error = |cause: &str| match fds::refusal_for(cause) {
            Some(refusal) => ProxyError(StatusCode::TOO_MANY_REQUESTS, refusal),
            None => ProxyError(StatusCode::BAD_GATEWAY, format!("no reply from 127.0.0.1:{port}: {cause}")),
        };
        let mut client_side =
            strip_hop_by_hop(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));

        let asks_for_tcp = request.headers().get(UPGRADE).is_some_and(|protocol| protocol == TCP_UPGRADE);
        if let Some(client_side) = client_side.take_if(|_| asks_for_tcp) {
            let executor: &dyn Executor = match &loopback {
                Loopback::Host => &HostExecutor,
                Loopback::Of { executor, .. } => &**executor,
            };
            let server = connect(executor, port).await.map_err(|error| upstream_error(&error.to_string()))?;
            tokio::spawn(tunnel(client_side, async { Ok(server) }, loopback.clone()));
            let mut response = hyper::Response::new(ProxyBody { upstream: None, _loopback: loopback });
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
            response.headers_mut().insert(UPGRADE, HeaderValue::from_static(TCP_UPGRADE));
            response.extensions_mut().insert(Producer::Proxy);
            return Ok(response);
        }

        set_forwarding_headers(request.headers_mut(), origin, settings);
        *request.version_mut() = Version::HTTP_11;
        let sent = match &loopback {
            Loopback::Host => self.0.send(request).await,
            Loopback::Of { executor, .. } => Client::on_loopback(executor.clone()).send(request).await,
        };
        let mut response = sent.map_err(|error| upstream_error(&error.root_cause().to_string()))?;
        strip_hop_by_hop(response.headers_mut());
        response.extensions_mut().insert(Producer::Proxy);
        if matches!(loopback, Loopback::Of { .. }) && Credential::in_force(settings).is_none() {
            // With the daemon's origin, a session's page could have a browser run commands on the host.
            let policy = HeaderValue::from_static("sandbox allow-scripts allow-forms");
            response.headers_mut().append(hyper::header::CONTENT_SECURITY_POLICY, policy);
        }
        // An HTTP/1.0 server must not cost the client its own persistent connection.
        *response.version_mut() = Version::HTTP_11;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let client_side = client_side.ok_or_else(|| upstream_error("it switched protocols unasked"))?;
            let server_side = hyper::upgrade::on(&mut response).map_ok(TokioIo::new);
            tokio::spawn(tunnel(client_side, server_side, loopback.clone()));
        }
        Ok(response.map(|body| ProxyBody { upstream: Some(body), _loopback: loopback }))
    }
}

/// Tells the server who is calling, and keeps the daemon's token from it.
fn set_forwarding_headers(headers: &mut HeaderMap, origin: Origin, settings: &Settings) {
    let credential = Credential::in_force(settings);
    for name in [TOKEN_HEADER, API_KEY_HEADER] {
        let is_token = |value: &HeaderValue| credential.is_some_and(|own| own.accepts(value.as_bytes()));
        if headers.get_all(name).iter().any(is_token) {
            headers.remove(name);
        }
    }
    let forwarded_for = HeaderName::from_static("x-forwarded-for");
    let peer = origin.address.to_canonical().to_string();
    let chain = list(headers, &forwarded_for).chain([peer.as_str()]).collect::<Vec<_>>().join(", ");
    if let Ok(chain) = HeaderValue::try_from(chain) {
        headers.insert(forwarded_for, chain);
    }
    headers.insert(
        "x-forwarded-proto",
        HeaderValue::from_static(if origin.uses_tls { "https" } else { "http" }),
    );
    headers.remove("x-forwarded-host");
    headers.append(VIA, HeaderValue::from_static(OUR_VIA));
}

async fn tunnel<S: AsyncRead + AsyncWrite + Unpin>(
    client_side: OnUpgrade,
    server_side: impl Future<Output = hyper::Result<S>>,
    _loopback: Loopback,
) {
    if let Ok((client, mut server)) = tokio::try_join!(client_side, server_side) {
        let _buffers = STREAMS.charge(2 * TUNNEL_BUFFER_BYTES as u64);
        let mut client = TokioIo::new(client);
        let size = TUNNEL_BUFFER_BYTES;
        let _ = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, size, size).await;
    }
}
