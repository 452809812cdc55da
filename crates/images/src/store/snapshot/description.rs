//! What is written down about a snapshot: in its record, and in the config of one that is saved or pushed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{ImageError, invalid};
use crate::oci;

/// The field of an image's config that holds `Exported`.
pub(super) const CONFIG_FIELD: &str = "execd_snapshot";
const MAX_NAME_BYTES: usize = 256;
/// As many as a session has.
const MAX_OVERLAYS: usize = 32;
/// Each snapshot of a chain may add those of one request.
const MAX_HIDDEN: usize = 4096;
/// The start of the year 10000, which RFC 3339 cannot write.
const END_OF_TIME: Duration = Duration::from_secs(253_402_300_800);

#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    pub id: Uuid,
    pub name: Option<String>,
    pub session_id: Uuid,
    pub created_at: SystemTime,
    /// The reference of the image on which it builds. Without one, its sessions have the host's root.
    pub image: Option<String>,
    /// Those beside the image.
    pub overlays: Vec<OverlayFacts>,
    /// What its session could not see of layers that it shares. Its sessions cannot either.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hide: Vec<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OverlayFacts {
    pub path: PathBuf,
    pub map_owner: bool,
}

/// Shell code, with the name of the variable that it sets.
pub type Statement = (Option<String>, Vec<u8>);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredStatement {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variable: Option<String>,
    code: Code,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
enum Code {
    Text(String),
    Bytes(Vec<u8>),
}

impl StoredStatement {
    pub fn text(&self) -> Cow<'_, str> {
        match &self.code {
            Code::Text(text) => text.into(),
            Code::Bytes(bytes) => String::from_utf8_lossy(bytes),
        }
    }
}

impl From<Statement> for StoredStatement {
    fn from((variable, code): Statement) -> Self {
        Self {
            variable,
            code: String::from_utf8(code).map_or_else(|error| Code::Bytes(error.into_bytes()), Code::Text),
        }
    }
}

impl From<StoredStatement> for Statement {
    fn from(StoredStatement { variable, code }: StoredStatement) -> Self {
        match code {
            Code::Text(text) => (variable, text.into_bytes()),
            Code::Bytes(bytes) => (variable, bytes),
        }
    }
}

/// The part of an image's record that only a snapshot which was made here has. The rest is its image's.
#[derive(Serialize, Deserialize)]
pub(crate) struct OwnRecord {
    pub description: Description,
    /// The names of lower layers, as in `Snapshot`.
    pub generations: Vec<Vec<String>>,
    pub overlays: Vec<Vec<String>>,
    pub variables: BTreeMap<String, Option<String>>,
    pub user: Option<String>,
    pub shell: Vec<StoredStatement>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Exported {
    pub description: Description,
    /// How many layers it has. An image that was built on it has more, and is no snapshot.
    pub layers: usize,
    /// For each overlay, the index of the layer that holds it, and its directory there.
    pub places: Vec<(usize, PathBuf)>,
    pub shell: Vec<StoredStatement>,
}

pub fn check_snapshot_name(name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(format!("a snapshot's name has 1 to {MAX_NAME_BYTES} bytes, and no control character"));
    }
    Ok(())
}

fn is_plain(relative: &Path) -> bool {
    relative.file_name().is_some() && relative.components().all(|part| matches!(part, Component::Normal(_)))
}

impl Exported {
    /// Reads it from an image's config, which is untrusted.
    pub fn find(config: &[u8]) -> Result<Option<Self>, ImageError> {
        #[derive(Deserialize)]
        struct Document {
            execd_snapshot: Option<Exported>,
            rootfs: RootFs,
        }
        #[derive(Deserialize)]
        struct RootFs {
            #[serde(default, deserialize_with = "oci::or_default")]
            diff_ids: Vec<IgnoredAny>,
        }
        let Document { execd_snapshot, rootfs } = oci::parse("image's config", config)?;
        let Some(exported) = execd_snapshot.filter(|found| found.layers == rootfs.diff_ids.len()) else {
            return Ok(None);
        };
        let Description { name, created_at, overlays, image, hide, .. } = &exported.description;
        name.as_deref().map_or(Ok(()), check_snapshot_name).map_err(ImageError::Invalid)?;
        if *created_at >= SystemTime::UNIX_EPOCH + END_OF_TIME {
            invalid!("the snapshot's time is past the year 9999");
        }
        if overlays.len() > MAX_OVERLAYS || overlays.len() != exported.places.len() {
            invalid!("a snapshot has at most {MAX_OVERLAYS} overlays, and a layer for each");
        }
        if hide.len() > MAX_HIDDEN {
            invalid!("a snapshot has at most {MAX_HIDDEN} hidden paths");
        }
        if let Some(path) = hide.iter().find(|path| !path.strip_prefix("/").is_ok_and(is_plain)) {
            invalid!("the snapshot's hidden path {path:?} is no plain path below the root");
        }
        if overlays.is_empty() && image.is_none() {
            invalid!("the snapshot has neither an image nor an overlay");
        }
        for (OverlayFacts { path, .. }, (_, directory)) in overlays.iter().zip(&exported.places) {
            if !path.strip_prefix("/").is_ok_and(is_plain) || !is_plain(directory) {
                invalid!("the snapshot's overlay {path:?} in {directory:?} has no plain path below the root");
            }
        }
        Ok(Some(exported))
    }
}
