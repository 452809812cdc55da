//! The OTLP/HTTP endpoint that the settings name. There is no default one.

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use execd_conf::Settings;
use execd_http_client::{Client, Trust, retry_after};
use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderName, HeaderValue};
use hyper::{HeaderMap, Method, Request, Uri};
use percent_encoding::percent_decode_str;
use prost::Message;
use tokio::time::timeout;

use super::options::Options;
use super::proto::{ExportRequest, ExportResponse};

const MAX_REPLY_BYTES: usize = 64 << 10;
/// OTLP forbids sending data again after any other status.
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];

pub struct Collector {
    client: Client<BoxBody<Bytes, Infallible>>,
    url: Uri,
    headers: HeaderMap,
}

pub struct Failure {
    pub cause: String,
    /// The least wait before the data may be sent again. `None` if it was refused, or may have been counted.
    pub retry_after: Option<Duration>,
}

/// The body of a request. This blocks.
pub fn encode(request: &ExportRequest, options: &Options) -> Vec<u8> {
    let plain = request.encode_to_vec();
    if !options.uses_gzip {
        return plain;
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&plain).and_then(|()| encoder.finish()).expect("memory takes any write")
}

impl Collector {
    /// An error gives the key at fault and the cause. It quotes nothing, since a URL may hold a secret.
    pub fn find(settings: &Settings) -> Result<Option<Self>, (&'static str, &'static str)> {
        let given =
            |url: &Option<String>| Some(url.as_ref()?.trim().to_owned()).filter(|url| !url.is_empty());
        let (key, url) = match (given(&settings.otlp_metrics_endpoint), given(&settings.otlp_endpoint)) {
            (Some(whole), _) => ("otlp_metrics_endpoint", whole),
            (None, Some(base)) => ("otlp_endpoint", format!("{}/v1/metrics", base.trim_end_matches('/'))),
            (None, None) => return Ok(None),
        };
        let malformed = (key, "it is not a URL such as http://collector:4318");
        let url: Uri = url.parse().map_err(|_| malformed)?;
        let authority = match (url.scheme_str(), url.authority()) {
            (_, Some(authority)) if authority.as_str().contains('@') => {
                return Err((key, "credentials belong in otlp_headers"));
            }
            (Some("http" | "https"), Some(authority)) if !authority.host().is_empty() => authority,
            _ => return Err(malformed),
        };
        let (headers_key, headers) = match settings.otlp_metrics_headers.expose() {
            Some(list) => ("otlp_metrics_headers", list),
            None => ("otlp_headers", settings.otlp_headers.expose().unwrap_or_default()),
        };
        let mut headers =
            parse_headers(headers).ok_or((headers_key, "it is not a list such as name=value,name=value"))?;
        headers.insert(HOST, authority.as_str().parse().map_err(|_| malformed)?);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        if authority.as_str() != authority.host() && authority.port_u16().is_none() {
            return Err(malformed);
        }
        let for_metrics = std::env::var_os("OTEL_EXPORTER_OTLP_METRICS_CERTIFICATE");
        let ca_file =
            for_metrics.filter(|path| !path.is_empty()).map(Into::into).or(settings.otlp_ca_file.clone());
        Ok(Some(Self { client: Client::unpooled(Trust::new("otlp_ca_file", ca_file)), url, headers }))
    }

    /// Exports are a minute apart as a rule, so each has a connection of its own.
    pub async fn send(&self, body: Vec<u8>, options: &Options) -> Result<(), Failure> {
        let mut headers = self.headers.clone();
        headers.insert(CONTENT_LENGTH, body.len().into());
        if options.uses_gzip {
            headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let was_sent = Arc::new(AtomicBool::new(false));
        let mark = was_sent.clone();
        let body = Full::from(body).map_frame(move |frame| {
            mark.store(true, Ordering::Relaxed);
            frame
        });
        let mut request = Request::new(body.boxed());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.url.clone();
        *request.headers_mut() = headers;
        let unanswered = |cause| Failure {
            cause,
            retry_after: (!was_sent.load(Ordering::Relaxed)).then_some(Duration::ZERO),
        };
        let (head, reply) = match timeout(options.timeout, self.client.send(request)).await {
            Ok(response) => response.map_err(|error| unanswered(error.to_string()))?.into_parts(),
            Err(_) => return Err(unanswered("the collector did not answer".into())),
        };
        if !head.status.is_success() {
            return Err(Failure {
                cause: format!("the collector answered {}", head.status),
                retry_after: RETRYABLE.contains(&head.status.as_u16()).then(|| retry_after(&head.headers)),
            });
        }
        // The status has said that the export is accepted, so a reply that cannot be read changes nothing.
        let reply = timeout(options.timeout, Limited::new(reply, MAX_REPLY_BYTES).collect()).await;
        let reply = reply.ok().and_then(|reply| ExportResponse::decode(reply.ok()?.to_bytes()).ok());
        match reply.and_then(|reply| reply.partial_success) {
            Some(partial) if partial.rejected_data_points > 0 => Err(Failure {
                cause: format!(
                    "the collector rejected {} points: {:.200}",
                    partial.rejected_data_points, partial.error_message
                ),
                retry_after: None,
            }),
            _ => Ok(()),
        }
    }
}

/// Values are percent-encoded, as OpenTelemetry's variable has them.
fn parse_headers(list: &str) -> Option<HeaderMap> {
    let header = |entry: &str| {
        let (name, value) = entry.split_once('=')?;
        let value: Vec<_> = percent_decode_str(value.trim()).collect();
        Some((HeaderName::try_from(name.trim()).ok()?, HeaderValue::try_from(value).ok()?))
    };
    list.split(',').filter(|entry| !entry.trim().is_empty()).map(header).collect()
}
