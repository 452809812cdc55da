//! Reads a request's JSON body and query. Errors become replies, not warp rejections, which name no cause.

mod receive;

use std::convert::Infallible;
use std::str::FromStr;

use execd_api::ErrorCode;
use execd_conf::LiveSettings;
use serde::de::DeserializeOwned;
use warp::{Filter, Rejection};

pub use self::receive::{BodyReader, reserve};
use super::error::ApiError;

/// A whole body, or why it could not be read.
pub struct Body(Result<Vec<u8>, ApiError>);

pub fn json_body(settings: LiveSettings) -> impl Filter<Extract = (Body,), Error = Rejection> + Clone {
    warp::header::optional("content-length").and(warp::body::stream()).then(move |length, stream| {
        let settings = settings.get();
        async move { Body(receive::read_json(stream, length, &settings).await) }
    })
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
        self.get(key).ok_or_else(|| ApiError::of(ErrorCode::MissingQuery, format!("the query lacks `{key}`")))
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
