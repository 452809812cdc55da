//! `/proxy/{port}`: passes requests, and upgraded connections, to servers on loopback.
//!
//! This runs ahead of warp, which can neither hand over a body untouched nor tunnel an upgrade.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::time::Duration;

use execd_api::{API_KEY_HEADER, TOKEN_HEADER};
use execd_budget::STREAMS;
use execd_conf::Settings;
use execd_http_client::Client;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_LENGTH, HeaderName, HeaderValue, TRANSFER_ENCODING, UPGRADE, VIA};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Request, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use warp::Reply;
use warp::reply::{Response, with_status};

use super::fds;
use super::reply_body::Producer;

/// How often one request may pass through the proxy of this or another execd.
const MAX_HOPS: usize = 8;
const OUR_VIA: &str = "1.1 execd";
/// Loopback answers at once, unless the server's backlog is full.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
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

/// Takes the `/proxy/{port}` prefixes off `request`, and returns the port that it is for. `None` means
/// that it is for this daemon, which then serves it in place, with no second connection.
pub fn destination<B>(request: &mut Request<B>, own_port: u16) -> Result<Option<u16>, ProxyError> {
    let mut own_hops = 0;
    while let Some((port, rest)) = split(request.uri())? {
        let vias = list(request.headers(), &VIA).filter(|via| *via == OUR_VIA).count();
        if own_hops + vias >= MAX_HOPS {
            let message = format!("the request has been proxied {MAX_HOPS} times, which looks like a loop");
            return Err(ProxyError(StatusCode::LOOP_DETECTED, message));
        }
        *request.uri_mut() = rest;
        if port != own_port {
            return Ok(Some(port));
        }
        own_hops += 1;
    }
    Ok(None)
}

/// The port, and the URL on it. The path and query stay encoded exactly as they came.
fn split(uri: &Uri) -> Result<Option<(u16, Uri)>, ProxyError> {
    let target = uri.path_and_query().and_then(|target| target.as_str().strip_prefix("/proxy"));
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

pub struct Proxy(Client<Incoming>);

impl Proxy {
    pub fn new() -> Self {
        Self(Client::pooled(CONNECT_TIMEOUT))
    }

    /// Passes on a request that `destination` has pointed at `port`. Both bodies are streamed.
    pub async fn forward(
        &self,
        mut request: Request<Incoming>,
        port: u16,
        peer: IpAddr,
        settings: &Settings,
    ) -> Result<hyper::Response<Incoming>, ProxyError> {
        STREAMS.check().map_err(|refusal| ProxyError(StatusCode::TOO_MANY_REQUESTS, refusal.to_string()))?;
        let client_side = strip_hop_by_hop(request.headers_mut()).then(|| hyper::upgrade::on(&mut request));
        set_forwarding_headers(request.headers_mut(), peer, settings);
        *request.version_mut() = Version::HTTP_11;

        let upstream_error = |cause: &str| match fds::refusal_for(cause) {
            Some(refusal) => ProxyError(StatusCode::TOO_MANY_REQUESTS, refusal),
            None => ProxyError(StatusCode::BAD_GATEWAY, format!("no reply from 127.0.0.1:{port}: {cause}")),
        };
        let sent = self.0.send(request).await;
        let mut response = sent.map_err(|error| upstream_error(&error.root_cause().to_string()))?;
        strip_hop_by_hop(response.headers_mut());
        response.extensions_mut().insert(Producer::Proxy);
        // An HTTP/1.0 server must not cost the client its own persistent connection.
        *response.version_mut() = Version::HTTP_11;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let client_side = client_side.ok_or_else(|| upstream_error("it switched protocols unasked"))?;
            tokio::spawn(tunnel(client_side, hyper::upgrade::on(&mut response)));
        }
        Ok(response)
    }
}

/// Tells the server who is calling, and keeps the daemon's token from it.
fn set_forwarding_headers(headers: &mut HeaderMap, peer: IpAddr, settings: &Settings) {
    for name in [TOKEN_HEADER, API_KEY_HEADER] {
        let is_token =
            |value: &HeaderValue| settings.access_token.expose().is_some_and(|token| value == token);
        if headers.get_all(name).iter().any(is_token) {
            headers.remove(name);
        }
    }
    let forwarded_for = HeaderName::from_static("x-forwarded-for");
    let peer = peer.to_canonical().to_string();
    let chain = list(headers, &forwarded_for).chain([peer.as_str()]).collect::<Vec<_>>().join(", ");
    if let Ok(chain) = HeaderValue::try_from(chain) {
        headers.insert(forwarded_for, chain);
    }
    headers.insert("x-forwarded-proto", HeaderValue::from_static("http"));
    headers.remove("x-forwarded-host");
    headers.append(VIA, HeaderValue::from_static(OUR_VIA));
}

async fn tunnel(client_side: OnUpgrade, server_side: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client_side, server_side) {
        let _buffers = STREAMS.charge(2 * TUNNEL_BUFFER_BYTES as u64);
        let mut client = TokioIo::new(client);
        let mut server = TokioIo::new(server);
        let size = TUNNEL_BUFFER_BYTES;
        let _ = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, size, size).await;
    }
}
