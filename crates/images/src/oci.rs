//! An image's JSON documents, in the OCI and the Docker format. Only the fields in use are read, since
//! builders disagree about the rest. See <https://github.com/opencontainers/image-spec>.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::digest::Digest;
use crate::error::{ImageError, invalid};

pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";

/// The most layers in an image that is pulled or loaded. Docker has the same limit.
pub const MAX_LAYERS: usize = 127;
/// The largest index, manifest or config.
pub const MAX_DOCUMENT_BYTES: u64 = 16 << 20;

/// This machine's architecture, by Go's name for it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

/// Go writes an empty list or map as null.
pub(crate) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, ImageError> {
    serde_json::from_slice(bytes)
        .map_err(|error| ImageError::Invalid(format!("the {what} is malformed: {error}")))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self { media_type: media_type.into(), digest, size, platform: None, annotations: BTreeMap::new() }
    }

    pub fn of(media_type: &str, content: &[u8]) -> Self {
        Self::new(media_type, Digest::of(content), content.len() as u64)
    }

    pub fn is_index(&self) -> bool {
        matches!(self.media_type.as_str(), OCI_INDEX | DOCKER_INDEX)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub variant: String,
}

impl Platform {
    /// Some tools leave the fields empty.
    pub(crate) fn is_this_one(&self) -> bool {
        let architectures = ["", architecture(), std::env::consts::ARCH];
        matches!(self.os.as_str(), "" | "linux") && architectures.contains(&self.architecture.as_str())
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

/// A list of manifests, usually one for each platform.
#[derive(Debug, Deserialize)]
pub struct Index {
    pub manifests: Vec<Descriptor>,
}

impl Index {
    pub fn parse(bytes: &[u8]) -> Result<Self, ImageError> {
        parse("image's index", bytes)
    }

    /// Prefers the entry that asks least of the processor, such as `amd64` to `amd64/v3`.
    pub fn for_this_platform(&self) -> Result<&Descriptor, ImageError> {
        let fitting =
            self.manifests.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_this_one));
        let rank = |entry: &&Descriptor| {
            (entry.platform.is_none(), entry.platform.as_ref().map(|platform| platform.variant.clone()))
        };
        fitting.min_by_key(rank).ok_or_else(|| {
            let platforms = self.manifests.iter().flat_map(|entry| &entry.platform);
            let offered: Vec<_> =
                platforms.filter(|platform| platform.os != "unknown").map(Platform::name).collect();
            ImageError::Invalid(format!(
                "the image has no manifest for this machine's architecture, linux/{}; it has [{}]",
                architecture(),
                offered.join(", ")
            ))
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    #[serde(default)]
    schema_version: u32,
    #[serde(default = "oci_manifest")]
    pub media_type: String,
    pub config: Descriptor,
    /// Bottom first.
    #[serde(default, deserialize_with = "or_default")]
    pub layers: Vec<Descriptor>,
}

fn oci_manifest() -> String {
    OCI_MANIFEST.into()
}

impl Manifest {
    /// Refuses what is not a container image, and one with too many layers.
    pub fn parse(bytes: &[u8]) -> Result<Self, ImageError> {
        #[derive(Deserialize)]
        struct Version {
            #[serde(rename = "schemaVersion")]
            number: Option<u32>,
        }
        if parse::<Version>("image's manifest", bytes)?.number == Some(1) {
            invalid!("the image's manifest has Docker's schema 1, which is not supported");
        }
        let manifest: Self = parse("image's manifest", bytes)?;
        if !matches!(manifest.config.media_type.as_str(), "" | OCI_CONFIG | DOCKER_CONFIG) {
            invalid!("this is not a container image: its config is {:?}", manifest.config.media_type);
        }
        if manifest.config.size > MAX_DOCUMENT_BYTES {
            return Err(ImageError::TooLarge(format!(
                "the image's config exceeds {MAX_DOCUMENT_BYTES} bytes"
            )));
        }
        if manifest.layers.iter().any(|layer| layer.media_type.ends_with("+encrypted")) {
            invalid!("the image has an encrypted layer, which is not supported");
        }
        check_layer_count(manifest.layers.len())?;
        Ok(manifest)
    }

    /// The bytes of an OCI manifest for these parts.
    pub(crate) fn write(config: &[u8], layers: Vec<Descriptor>) -> Vec<u8> {
        let config = Descriptor::of(OCI_CONFIG, config);
        let manifest = Self { schema_version: 2, media_type: oci_manifest(), config, layers };
        serde_json::to_vec(&manifest).expect("its keys are strings")
    }
}

pub(crate) fn check_layer_count(count: usize) -> Result<(), ImageError> {
    if count > MAX_LAYERS {
        return Err(ImageError::TooLarge(format!("the image has {count} layers; the most is {MAX_LAYERS}")));
    }
    Ok(())
}

/// How an image's processes are to be run. What the image does not set is empty.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    /// Each is `NAME=value`.
    #[serde(deserialize_with = "or_default")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub working_dir: String,
    #[serde(deserialize_with = "or_default")]
    pub user: String,
    #[serde(deserialize_with = "or_default")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub cmd: Vec<String>,
}

impl Config {
    /// Reads it from an image's config document. Refuses an image for another platform.
    pub fn parse(bytes: &[u8]) -> Result<Self, ImageError> {
        Ok(ConfigDocument::parse(bytes)?.config)
    }
}

#[derive(Deserialize)]
pub(crate) struct ConfigDocument {
    #[serde(flatten)]
    platform: Platform,
    #[serde(default, deserialize_with = "or_default")]
    pub config: Config,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    /// The digest of each layer's tar, bottom first.
    #[serde(default, deserialize_with = "or_default")]
    pub diff_ids: Vec<Digest>,
}

impl ConfigDocument {
    pub fn parse(bytes: &[u8]) -> Result<Self, ImageError> {
        let document: Self = parse("image's config", bytes)?;
        if !document.platform.is_this_one() {
            invalid!(
                "the image is for {}, but this machine's architecture is linux/{}",
                document.platform.name(),
                architecture()
            );
        }
        Ok(document)
    }
}
