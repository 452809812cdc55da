//! `/v1/images`: the stored images, and their way to and from registries.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Failure, Time, never_null};

/// An image's reference, such as `python:3.12`, alone or with the credentials for its registry.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum ImageRequest {
    Reference(String),
    Detailed(PullRequest),
}

impl ImageRequest {
    pub fn uri(&self) -> &str {
        match self {
            Self::Reference(uri) | Self::Detailed(PullRequest { uri, .. }) => uri,
        }
    }

    pub fn auth(&self) -> Option<&RegistryAuth> {
        match self {
            Self::Reference(_) => None,
            Self::Detailed(request) => request.auth.as_ref(),
        }
    }
}

/// A derived implementation would not say which field of the object is wrong.
impl<'de> Deserialize<'de> for ImageRequest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = ImageRequest;
            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("an image's reference, or an object of `uri` and `auth`")
            }
            fn visit_str<E: de::Error>(self, uri: &str) -> Result<ImageRequest, E> {
                Ok(ImageRequest::Reference(uri.into()))
            }
            fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<ImageRequest, M::Error> {
                PullRequest::deserialize(MapAccessDeserializer::new(map)).map(ImageRequest::Detailed)
            }
        }
        deserializer.deserialize_any(Either)
    }
}

/// It is used for this request only, and is never stored.
#[derive(Clone, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct RegistryAuth {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for RegistryAuth {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("<hidden>")
    }
}

/// serde's own errors quote a value of the wrong type, such as `"auth": "user:password"`.
impl<'de> Deserialize<'de> for RegistryAuth {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        match (value["username"].as_str(), value["password"].as_str()) {
            (Some(username), Some(password)) => {
                Ok(Self { username: username.into(), password: password.into() })
            }
            _ => Err(de::Error::custom("expected an object of the strings `username` and `password`")),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with a `uri`")]
pub struct PullRequest {
    /// A reference, such as `python:3.12` or `registry.example.org/task@sha256:…`
    pub uri: String,
    /// By default, what the daemon's `registry_auth_file` has for the registry
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<RegistryAuth>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object of `source` and `uri`")]
pub struct PushRequest {
    /// A stored image, or a snapshot's id or name
    pub source: String,
    /// The reference that it gets in the registry
    pub uri: String,
    /// By default, what the daemon's `registry_auth_file` has for the registry
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<RegistryAuth>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Image {
    /// The whole reference, with its registry
    pub uri: String,
    /// Of the manifest
    pub digest: String,
    /// Unpacked. A layer that images share counts in each
    pub size_bytes: u64,
    pub last_used_at: Time,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
pub struct ImageList {
    pub images: Vec<Image>,
}

/// `init` comes first, and `execution_complete` or `error` last. A `ping` comes every 3 s
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(transform = never_null)]
pub enum TransferEvent {
    Init {
        /// The whole reference
        text: String,
    },
    Ping {
        text: String,
    },
    Progress(LayerProgress),
    ExecutionComplete {
        uri: String,
        /// Of the manifest
        digest: String,
        /// Milliseconds
        execution_time: u64,
    },
    /// `ename` is one of the codes of an error reply
    Error {
        error: Failure,
    },
    /// What a client reads if a newer daemon sends a type that is not listed here.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct LayerProgress {
    /// The digest of the layer's blob
    pub layer: String,
    pub state: LayerState,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

/// `present` means that the other side had the layer already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LayerState {
    Waiting,
    Transferring,
    Done,
    Present,
}
