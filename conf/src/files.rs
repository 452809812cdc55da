//! The two configuration files: our YAML and OpenSandbox's TOML.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::settings::Overrides;
use crate::values::{List, Size};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{path}: {message}")]
    Syntax { path: PathBuf, message: String },
    #[error("{key}: {message}")]
    Value { key: &'static str, message: String },
}

fn read_text(path: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| ConfigError::Read { path: path.into(), cause })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(syntax(path, "the file is larger than 1 MiB"));
    }
    decode(&bytes).ok_or_else(|| syntax(path, "the file is neither UTF-8 nor UTF-16 with a byte order mark"))
}

fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        char::decode_utf16(pairs.iter().copied().map(unit))
            .collect::<Result<_, _>>()
            .ok()
            .filter(|_| odd.is_empty())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

fn syntax(path: &Path, message: impl ToString) -> ConfigError {
    ConfigError::Syntax { path: path.into(), message: message.to_string() }
}

pub(crate) fn read_yaml(path: &Path) -> Result<Overrides, ConfigError> {
    let overrides: Option<Overrides> =
        serde_yaml::from_str(&read_text(path)?).map_err(|error| syntax(path, error))?;
    Ok(overrides.unwrap_or_default())
}

/// OpenSandbox's isolation file. Unknown keys are ignored, as they are there.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct IsolationFile {
    upper_root: Option<PathBuf>,
    allowed_writable: Option<List<PathBuf>>,
    upper_max_bytes: Option<Size>,
    diff_max_bytes: Option<Size>,
    seccomp: Section,
    hardening: Section,
    landlock: Section,
    ebpf: Section,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Section {
    enabled: bool,
    deny: Option<List<String>>,
    keep_capabilities: Option<List<String>>,
    extra_writable: Option<List<PathBuf>>,
    extra_readable: Option<List<PathBuf>>,
    observe: Option<List<String>>,
    audit_file: Option<PathBuf>,
}

impl IsolationFile {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        match read_text(path) {
            Err(ConfigError::Read { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => {
                Ok(Self::default())
            }
            text => toml::from_str(&text?).map_err(|error| syntax(path, error)),
        }
    }

    pub fn overrides(self) -> Overrides {
        Overrides {
            upper_root: self.upper_root,
            allowed_writable: self.allowed_writable,
            upper_max_bytes: self.upper_max_bytes,
            diff_max_bytes: self.diff_max_bytes,
            seccomp_deny: self.seccomp.deny,
            hardening: Some(self.hardening.enabled),
            keep_capabilities: self.hardening.keep_capabilities,
            landlock: Some(self.landlock.enabled),
            landlock_extra_writable: self.landlock.extra_writable,
            landlock_extra_readable: self.landlock.extra_readable,
            audit: Some(self.ebpf.enabled),
            audit_observe: self.ebpf.observe,
            audit_file: self.ebpf.audit_file.filter(|path| !path.as_os_str().is_empty()),
            ..Overrides::default()
        }
    }
}
