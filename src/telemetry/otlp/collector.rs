//! The OTLP/HTTP endpoint that the settings name. There is no default one.

use std::time::Duration;

use anyhow::{Context, ensure};
use execd_conf::Settings;
use execd_http_client::Client;
use hyper::header::{CONTENT_TYPE, HOST, HeaderName, HeaderValue};
use hyper::{HeaderMap, Request, Uri};
use percent_encoding::percent_decode_str;

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Collector {
    url: Uri,
    headers: HeaderMap,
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
            (Some("https"), _) => {
                return Err((key, "execd has no TLS; export over http to a collector nearby"));
            }
            (_, Some(authority)) if authority.as_str().contains('@') => {
                return Err((key, "credentials belong in otlp_headers"));
            }
            (Some("http"), Some(authority)) if !authority.host().is_empty() => authority,
            _ => return Err(malformed),
        };
        let mut headers = parse_headers(settings.otlp_headers.expose().unwrap_or_default())
            .ok_or(("otlp_headers", "it is not a list such as name=value,name=value"))?;
        headers.insert(HOST, authority.as_str().parse().map_err(|_| malformed)?);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        let has_bad_port = authority.as_str() != authority.host() && authority.port_u16().is_none();
        if has_bad_port { Err(malformed) } else { Ok(Some(Self { url, headers })) }
    }

    /// Exports are a minute apart as a rule, so each has a connection of its own.
    pub async fn send(&self, body: Vec<u8>) -> anyhow::Result<()> {
        let exchange = async {
            let mut request = Request::post(&self.url).body(body.into())?;
            *request.headers_mut() = self.headers.clone();
            let status = <Client>::unpooled().send(request).await?.status();
            ensure!(status.is_success(), "the collector answered {status}");
            Ok(())
        };
        tokio::time::timeout(TIMEOUT, exchange).await.context("the collector did not answer")?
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
