//! Reads a request's JSON body and query. Errors become replies, not warp rejections, which name no cause.

mod ignored;
mod known_fields;
mod receive;

use std::convert::Infallible;
use std::str::FromStr;

use execd_api::ErrorCode;
use execd_conf::LiveSettings;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use warp::{Filter, Rejection};

pub use self::ignored::{IgnoredFields, ignored_fields};
pub use self::receive::{BodyReader, reserve};
use super::error::ApiError;

pub struct Body {
    /// The whole body, or why it could not be read.
    bytes: Result<Vec<u8>, ApiError>,
    ignored: IgnoredFields,
}

pub fn json_body(settings: LiveSettings) -> impl Filter<Extract = (Body,), Error = Rejection> + Clone {
    let parts = warp::header::optional("content-length").and(warp::body::stream()).and(ignored_fields());
    parts.then(move |length, stream, ignored| {
        let settings = settings.get();
        async move { Body { bytes: receive::read_json(stream, length, &settings).await, ignored } }
    })
}

impl Body {
    /// A part of a form.
    pub fn part(bytes: Vec<u8>, ignored: IgnoredFields) -> Self {
        Self { bytes: Ok(bytes), ignored }
    }

    /// For a route with a limit of its own.
    pub fn at_most(self, limit: usize) -> Self {
        match &self.bytes {
            Ok(bytes) if bytes.len() > limit => {
                Self { bytes: Err(ApiError::too_large(format!("the body exceeds {limit} bytes"))), ..self }
            }
            _ => self,
        }
    }

    /// Takes any content type. An empty body reads as `{}`. The reply will name the fields that `T` lacks.
    pub fn json<T: DeserializeOwned + JsonSchema + 'static>(self) -> Result<T, ApiError> {
        let bytes = self.bytes?;
        let text = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes) {
            blank if blank.trim_ascii().is_empty() => b"{}",
            text => text,
        };
        known_fields::note_unknown::<T>(text, &self.ignored);
        let mut parser = serde_json::Deserializer::from_slice(text);
        let invalid =
            |error: &dyn std::fmt::Display| ApiError::invalid(format!("invalid JSON body: {error}"));
        let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| invalid(&error))?;
        parser.end().map(|()| value).map_err(|error| invalid(&error))
    }

    /// For a route that takes no body. The reply will name any fields that were sent, and nothing is refused.
    pub fn ignore(self) {
        let _ = self.json::<NoFields>();
    }
}

/// The type of a body that has no fields.
#[derive(serde::Deserialize, JsonSchema)]
#[schemars(extend("properties" = {}))]
struct NoFields {}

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
