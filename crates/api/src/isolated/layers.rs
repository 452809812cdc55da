//! Listing, watching and committing a session's changes.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Failure, never_null};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileType {
    File,
    Directory,
    Symlink,
    Fifo,
    Device,
    Socket,
}

/// The query parameters that choose what `changes`, `diff` and `commit` hold. They combine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filters {
    /// A checkpoint's id, or [`Filters::SINCE_FORK`]. A commit refuses it.
    pub since: Option<String>,
    /// The absolute path of a directory in an overlay. Names and patterns are relative to it.
    pub path: Option<String>,
    /// Patterns in gitignore syntax.
    pub exclude: Vec<String>,
    /// Only what `git add -A` would stage.
    pub git: bool,
}

impl Filters {
    /// The value of `since` that means the state in which the session began.
    pub const SINCE_FORK: &str = "fork";

    /// Each parameter and its value, not yet percent-encoded.
    pub fn query_pairs(&self) -> Vec<(&'static str, &str)> {
        let mut pairs = Vec::new();
        pairs.extend(self.since.as_deref().map(|since| ("since", since)));
        pairs.extend(self.path.as_deref().map(|path| ("path", path)));
        pairs.extend(self.exclude.iter().map(|pattern| ("exclude", pattern.as_str())));
        pairs.extend(self.git.then_some(("git", "true")));
        pairs
    }
}

/// For a deletion, `type` and `size` describe what was deleted.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Change {
    /// Relative to the `path` parameter, or else to the workspace.
    pub path: String,
    pub change: ChangeKind,
    pub r#type: FileType,
    pub size: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ChangeList {
    pub changes: Vec<Change>,
}

/// `init` comes first. After `missed`, list the changes again. `error` is last.
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
#[schemars(transform = never_null)]
pub enum WatchEvent {
    Init {
        /// The session's id.
        text: String,
    },
    Ping {
        text: String,
    },
    Change {
        change: ChangeKind,
        /// Absent for a deletion.
        #[serde(skip_serializing_if = "Option::is_none")]
        file_type: Option<FileType>,
        /// Relative to the workspace.
        path: String,
    },
    Missed {
        /// Why changes were missed.
        reason: String,
    },
    Error {
        error: Failure,
    },
}

/// `overwrite` is the default. `fail-on-conflict` writes nothing if a path has changed in the workspace
/// since the session began, was reset, or last committed that path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    #[default]
    Overwrite,
    SkipExisting,
    FailOnConflict,
}

/// An unknown field is refused, because a misspelt one could turn a careful commit into a full one.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct CommitRequest {
    pub strategy: Option<Strategy>,
    /// Only these, relative to the `path` parameter, or else to the workspace.
    #[schemars(length(min = 1))]
    pub paths: Option<Vec<PathBuf>>,
    /// Starts an empty layer afterwards.
    pub reset_upper_after: Option<bool>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct CommitReport {
    pub added: u64,
    pub deleted: u64,
    /// What was left out, such as a setuid bit.
    pub dropped: Vec<Dropped>,
    pub modified: u64,
    pub skipped: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Dropped {
    pub path: String,
    pub what: String,
}
