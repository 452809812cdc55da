//! Reads a request's JSON body and query. Errors become replies, not warp rejections: a rejection
//! would try the next route, with the body already spent.

use std::convert::Infallible;
use std::pin::pin;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use execd_conf::Settings;
use futures_util::{Stream, StreamExt};
use hyper::StatusCode;
use serde::de::DeserializeOwned;
use warp::{Filter, Rejection};

use crate::App;
use crate::error::ApiError;

/// A whole body, or why it could not be read.
pub struct Body(Result<Vec<u8>, ApiError>);

pub fn body(app: &Arc<App>) -> impl Filter<Extract = (Body,), Error = Rejection> + Clone + use<> {
    let app = app.clone();
    warp::body::stream().then(move |stream| {
        let app = app.clone();
        async move { Body(collect(stream, &app.settings.get()).await) }
    })
}

async fn collect(
    stream: impl Stream<Item = Result<impl Buf, warp::Error>>,
    settings: &Settings,
) -> Result<Vec<u8>, ApiError> {
    let (mut stream, mut bytes, limit) = (pin!(stream), Vec::new(), settings.max_body_bytes.ceiling());
    while let Some(chunk) = next_chunk(&mut stream, settings.stall_timeout.0).await? {
        bytes.put(chunk);
        if bytes.len() as u64 > limit {
            let message = format!("the body exceeds max_body_bytes ({limit})");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "LIMIT_EXCEEDED", message));
        }
    }
    if nests_deeper(&bytes, settings.max_json_depth) {
        let message = format!("the body nests deeper than max_json_depth ({})", settings.max_json_depth);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "LIMIT_EXCEEDED", message));
    }
    Ok(bytes)
}

/// The parser's own limit is fixed, and does not cover the fields that it skips.
fn nests_deeper(json: &[u8], limit: usize) -> bool {
    if memchr::memchr2_iter(b'[', b'{', json).nth(limit).is_none() {
        return false;
    }
    let (mut depth, mut in_string, mut bytes) = (0_usize, false, json.iter());
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => drop(bytes.next()),
            (b'[' | b'{', false) if depth == limit => return true,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

pub async fn next_chunk(
    stream: &mut (impl Stream<Item = Result<impl Buf, warp::Error>> + Unpin),
    patience: Duration,
) -> Result<Option<Bytes>, ApiError> {
    let stalled =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "INVALID_REQUEST_BODY", "the body stopped arriving");
    let chunk = tokio::time::timeout(patience, stream.next()).await.map_err(stalled)?.transpose();
    let chunk = chunk.map_err(|error| ApiError::invalid(format!("cannot read the body: {error}")))?;
    Ok(chunk.map(|mut chunk| chunk.copy_to_bytes(chunk.remaining())))
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Ok(bytes))
    }
}

impl Body {
    /// Takes any content type. An empty body reads as `{}`.
    pub fn json<T: DeserializeOwned>(self) -> Result<T, ApiError> {
        let bytes = self.0?;
        let text = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes) {
            blank if blank.trim_ascii().is_empty() => b"{}",
            text => text,
        };
        let mut parser = serde_json::Deserializer::from_slice(text);
        let invalid =
            |error: &dyn std::fmt::Display| ApiError::invalid(format!("invalid JSON body: {error}"));
        let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| invalid(&error))?;
        parser.end().map(|()| value).map_err(|error| invalid(&error))
    }
}

pub struct Query(Vec<(String, String)>);

pub fn query() -> impl Filter<Extract = (Query,), Error = Infallible> + Clone {
    let raw = warp::query::raw().or(warp::any().map(String::new)).unify();
    raw.map(|raw: String| Query(form_urlencoded::parse(raw.as_bytes()).into_owned().collect()))
}

impl Query {
    /// The first value of `key`, unless it is empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value.as_str())
            .filter(|value| !value.is_empty())
    }

    pub fn required(&self, key: &str) -> Result<&str, ApiError> {
        self.get(key)
            .ok_or_else(|| ApiError::invalid(format!("the query lacks `{key}`")).with_code("MISSING_QUERY"))
    }

    /// Every value of `key`.
    pub fn all(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// `expected` completes "must be …" in the error.
    pub fn parse<T: FromStr>(&self, key: &str, expected: &str) -> Result<Option<T>, ApiError> {
        let parse = |text: &str| {
            text.parse().map_err(|_| ApiError::invalid(format!("{key} must be {expected}, not {text:?}")))
        };
        self.get(key).map(parse).transpose()
    }
}
