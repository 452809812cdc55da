//! The file routes.

use std::collections::BTreeMap;
use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;

/// Octal digits written as a decimal number, so 755 is rwxr-xr-x. In a request, 0 changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "i64", into = "i64")]
#[schemars(extend("minimum" = 0, "maximum" = 7777))]
pub struct Mode {
    pub bits: u32,
}

impl TryFrom<i64> for Mode {
    type Error = String;

    fn try_from(digits: i64) -> Result<Self, String> {
        match u32::from_str_radix(&digits.to_string(), 8) {
            Ok(bits @ ..=0o7777) => Ok(Self { bits }),
            _ => Err(format!("must be up to four octal digits, such as 644, not {digits}")),
        }
    }
}

impl From<Mode> for i64 {
    fn from(Mode { bits }: Mode) -> Self {
        [9, 6, 3, 0].iter().fold(0, |digits, shift| digits * 10 + Self::from(bits >> shift & 7))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EntryType {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Entry {
    pub path: String,
    pub r#type: EntryType,
    pub size: u64,
    pub modified_at: Time,
    /// The last change of status (ctime).
    pub created_at: Time,
    // The entries of a listing share these names.
    pub owner: Rc<str>,
    pub group: Rc<str>,
    pub mode: Mode,
}

/// By each path as it was given.
pub type EntriesByPath = BTreeMap<String, Entry>;

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct Permissions {
    /// A name or a number.
    pub owner: Option<String>,
    /// A name or a number.
    pub group: Option<String>,
    pub mode: Option<Mode>,
}

pub type PermissionsByPath = BTreeMap<String, Option<Permissions>>;

/// The `metadata` part of an upload.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct UploadMetadata {
    // Optional here so that its absence gets the same message as an empty one.
    #[schemars(required, length(min = 1))]
    pub path: Option<String>,
    #[serde(flatten)]
    pub permissions: Permissions,
}

/// The two parts may repeat. The nth `metadata` goes with the nth `file`, and comes first.
// The form is read part by part, so this type only describes it.
#[derive(JsonSchema)]
pub struct UploadForm {
    pub metadata: UploadMetadata,
    #[schemars(extend("format" = "binary"))]
    pub file: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct Move {
    pub src: String,
    pub dest: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct Replacement {
    #[schemars(length(min = 1))]
    pub old: String,
    pub new: Option<String>,
}

/// By path.
pub type Replacements = BTreeMap<String, Replacement>;

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplacementCount {
    pub replaced_count: u64,
}

/// By path.
pub type ReplacementCounts = BTreeMap<String, ReplacementCount>;
