//! OpenSandbox's TOML file. Unknown keys are ignored, as they are there.

use std::path::PathBuf;

use serde::Deserialize;

use crate::files::{ConfigError, Text};
use crate::settings::Overrides;
use crate::values::{List, Size};

pub(crate) fn parse(file: &Text) -> Result<Overrides, ConfigError> {
    let failure = |key: String, error: &toml::de::Error| {
        let before = error.span().and_then(|span| file.content.as_bytes().get(..span.start));
        let line = before.map(|before| before.split(|byte| *byte == b'\n').count());
        file.error(line, key + error.message())
    };
    let document =
        toml::Deserializer::parse(&file.content).map_err(|error| failure(String::new(), &error))?;
    serde_path_to_error::deserialize(document)
        .map(IsolationFile::overrides)
        .map_err(|error| failure(format!("{}: ", error.path()), error.inner()))
}

/// What this file calls a setting, inside its table.
pub(crate) fn name_of(key: &str) -> &str {
    ["seccomp_", "landlock_", "audit_"].iter().find_map(|table| key.strip_prefix(table)).unwrap_or(key)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IsolationFile {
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
    fn overrides(self) -> Overrides {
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
