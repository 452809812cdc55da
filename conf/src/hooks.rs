//! Where the hooks of the daemon's own container come from: a variable, or the copy that was saved of it.

use std::ffi::OsString;
use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::files::{ConfigError, Text};

const VARIABLE: &str = "OPENSANDBOX_LIFECYCLE";
const FILE_IN_HOME: &str = ".execd/lifecycle.toml";

/// The hooks of the daemon's own container.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HooksConfig {
    /// 1. 0 or none means the same.
    pub version: Option<u64>,
    /// Must succeed before the entrypoint starts.
    pub pre_start: Option<HookConfig>,
    pub periodic: Option<Vec<HookConfig>>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct HookConfig {
    /// A periodic hook needs one.
    pub name: Option<String>,
    /// A periodic hook needs one: cron's five fields, a shorthand such as `@hourly`, or `@every 30s`.
    pub schedule: Option<String>,
    pub command: Vec<String>,
    /// 0 or none means 60.
    #[serde(rename(deserialize = "timeoutSeconds"), alias = "timeout_seconds")]
    pub timeout_seconds: Option<u64>,
}

/// All of its methods block.
pub struct HooksSource {
    variable: Option<OsString>,
    file: Option<PathBuf>,
    is_named: bool,
}

impl HooksSource {
    pub(crate) fn find(named: Option<&Path>) -> Self {
        let file = named.map(Into::into).or_else(|| Some(std::env::home_dir()?.join(FILE_IN_HOME)));
        Self {
            variable: std::env::var_os(VARIABLE).filter(|text| !text.to_string_lossy().trim().is_empty()),
            file: file.map(|file| std::path::absolute(&file).unwrap_or(file)),
            is_named: named.is_some(),
        }
    }

    /// The saved copy, if there is one.
    pub fn saved_file(&self) -> Option<&Path> {
        self.file.as_deref().filter(|file| file.is_file())
    }

    pub fn read(&self) -> Result<HooksConfig, ConfigError> {
        if let Some(text) = &self.variable {
            let text = text.to_str().ok_or_else(|| self.blame("it is not UTF-8".into()))?;
            return from_json(text).map_err(|cause| self.blame(cause));
        }
        // A home that this user cannot enter has no hooks either.
        let Some(file) = self.file.clone().filter(|file| self.is_named || file.exists() && !is_in_use(file))
        else {
            return Ok(HooksConfig::default());
        };
        let text = Text::read_if_present(file)?;
        if text.content.trim_start().starts_with('{') {
            return from_json(&text.content).map_err(|cause| text.error(None, cause));
        }
        toml::from_str(&text.content).map_err(|error: toml::de::Error| {
            let before = error.span().and_then(|span| text.content.get(..span.start));
            text.error(before.map(|before| before.matches('\n').count() + 1), error.message().into())
        })
    }

    /// An error that names the variable or the file.
    pub fn blame(&self, message: String) -> ConfigError {
        match (&self.variable, &self.file) {
            (None, Some(file)) => ConfigError::File { path: file.clone(), line: None, message },
            _ => ConfigError::Value(format!("{VARIABLE}: {message}")),
        }
    }

    /// Marks the saved copy as this daemon's, until the result is dropped. A daemon that a command starts has
    /// the same home, and must not run the container's hooks again.
    pub fn claim(&self) -> Option<File> {
        File::open(self.saved_file()?).ok().filter(|file| file.try_lock().is_ok())
    }

    /// If `hooks` came from the variable, keeps them for a start that lacks it.
    pub fn save(&self, hooks: &HooksConfig) -> Result<(), ConfigError> {
        let cause = match (&self.variable, &self.file) {
            (None, _) => return Ok(()),
            (_, None) => "there is no home directory to save it in".into(),
            (_, Some(file)) => match write_atomically(file, hooks) {
                Ok(()) => return Ok(()),
                Err(error) => format!("cannot save it as {file:?}: {error}"),
            },
        };
        Err(self.blame(format!("{cause}; set EXECD_LIFECYCLE_CONFIG to a writable path, or to /dev/null")))
    }
}

fn is_in_use(file: &Path) -> bool {
    File::open(file).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn from_json(text: &str) -> Result<HooksConfig, String> {
    // Serde would also read a struct from an array.
    let object: serde_json::Map<_, _> = serde_json::from_str(text).map_err(|error| error.to_string())?;
    serde_path_to_error::deserialize(serde_json::Value::Object(object)).map_err(|error| error.to_string())
}

fn write_atomically(file: &Path, hooks: &HooksConfig) -> io::Result<()> {
    // The rename would replace `/dev/null`.
    if file.metadata().is_ok_and(|meta| meta.file_type().is_char_device()) {
        return Ok(());
    }
    let text =
        toml::to_string(&HooksConfig { version: Some(1), ..hooks.clone() }).map_err(io::Error::other)?;
    let directory = file.parent().ok_or(io::ErrorKind::IsADirectory)?;
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    // Its mode is 0600.
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(file).map(drop)?)
}
