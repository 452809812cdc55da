//! Reads the flags, variables and files, and merges them into one `Settings`.

use std::path::{Path, PathBuf};

use crate::files::{ConfigError, Text};
use crate::hiding::{Hiding, hide};
use crate::settings::{Overrides, Settings};
use crate::values::HIDDEN;
use crate::verifier::Verifier;
use crate::{isolation_file, yaml};

/// The YAML file's name, when `--config` gives a directory.
const FILE_IN_DIRECTORY: &str = "execd.yaml";

struct ConfigFile {
    text: Text,
    overrides: Overrides,
    hiding: Hiding,
}

pub struct Sources {
    /// Flags and variables.
    given: Overrides,
    /// In order of precedence, highest first.
    files: Vec<ConfigFile>,
}

impl Sources {
    pub(crate) fn read(
        given: Overrides,
        yaml: Option<&Path>,
        toml: Option<&Path>,
    ) -> Result<Self, ConfigError> {
        let mut files = Vec::new();
        if let Some(path) = yaml {
            let directory = path.is_dir().then(|| absolute(path));
            let file = directory.as_ref().map_or_else(|| absolute(path), |path| path.join(FILE_IN_DIRECTORY));
            let hiding = hide(&file, directory.as_deref());
            let text = Text::read(file)?;
            files.push(ConfigFile { overrides: yaml::parse(&text)?, text, hiding });
        }
        if let Some(file) = toml.map(absolute) {
            let hiding = hide(&file, None);
            let text = Text::read_if_present(file)?;
            files.push(ConfigFile { overrides: isolation_file::parse(&text)?, text, hiding });
        }
        Ok(Self { given, files })
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| file.text.path.as_path())
    }

    fn merge(&self, strongest: Overrides) -> Settings {
        self.files.iter().fold(strongest, |stronger, file| stronger.or(file.overrides.clone())).or_defaults()
    }

    pub fn settings(&self) -> Result<Settings, ConfigError> {
        let mut settings = self.merge(self.given.clone());
        let key = settings.tls_key_file.iter().flat_map(|file| hide(&absolute(file), None).paths);
        settings.sources = self.files.iter().flat_map(|file| file.hiding.paths.clone()).chain(key).collect();
        match (&settings.tls_cert_file, &settings.tls_key_file) {
            (Some(_), None) => return Err(self.blame("tls_cert_file", "it needs tls_key_file too")),
            (None, Some(_)) => return Err(self.blame("tls_key_file", "it needs tls_cert_file too")),
            _ => {}
        }
        let allowlists = [
            ("allowed_writable", Some(&settings.allowed_writable)),
            ("tenant_roots", Some(&settings.tenant_roots)),
            ("allowed_workspaces", settings.allowed_workspaces.as_ref()),
        ];
        for (key, list) in allowlists {
            if let Some(path) = list.and_then(|list| list.iter().find(|path| path.is_relative())) {
                return Err(self.blame(key, format_args!("{path:?} is not an absolute path")));
            }
        }
        for (key, secret) in settings.secrets() {
            let text = secret.expose().unwrap_or_default();
            if text == HIDDEN {
                return Err(self.blame(key, "this is what --print-config shows in place of a secret"));
            }
            if key == "access_token" && Verifier::is_meant(text) {
                text.parse::<Verifier>().map_err(|cause| self.blame(key, cause))?;
                continue;
            }
            let is_sendable = text.trim() == text && !text.contains(char::is_control);
            if matches!(key, "access_token" | "metrics_token") && !is_sendable {
                return Err(self.blame(key, "no header can carry a line break, or a space at either end"));
            }
        }
        Ok(settings)
    }

    /// Whether a flag or a variable sets `key`, so that no file can.
    pub fn is_overridden(&self, key: &str) -> bool {
        self.given.has(key)
    }

    /// Whether any source sets `key`.
    pub fn is_set(&self, key: &str) -> bool {
        self.is_overridden(key) || self.files.iter().any(|file| file.overrides.has(key))
    }

    /// An error that names the file and line from which `key` has its value.
    pub fn blame(&self, key: &str, message: impl std::fmt::Display) -> ConfigError {
        let message = format!("{key}: {message}");
        match self.files.iter().find(|file| file.overrides.has(key) && !self.is_overridden(key)) {
            Some(ConfigFile { text, .. }) => {
                text.error(text.line_of(key).or_else(|| text.line_of(isolation_file::name_of(key))), message)
            }
            None => ConfigError::Value(message),
        }
    }

    /// The files that hold a secret, and that running sessions could read once they are replaced.
    pub fn exposed_files(&self) -> impl Iterator<Item = &Path> {
        let is_exposed = |file: &&ConfigFile| {
            !file.hiding.is_lasting
                && file.overrides.clone().or_defaults().secrets() != Settings::default().secrets()
        };
        self.files.iter().filter(is_exposed).map(|file| file.text.path.as_path())
    }

    pub fn has_same_text(&self, other: &Self) -> bool {
        self.files.iter().map(|file| &file.text).eq(other.files.iter().map(|file| &file.text))
    }

    /// A file that is blank or gone, and was not in `earlier`.
    pub fn emptied_since(&self, earlier: &Self) -> Option<&Path> {
        let is_blank = |file: &ConfigFile| file.text.content.trim().is_empty();
        let mut pairs = self.files.iter().zip(&earlier.files);
        pairs.find(|(now, before)| is_blank(now) && !is_blank(before)).map(|(now, _)| now.text.path.as_path())
    }

    /// The keys that a file has changed since `earlier` to no effect, because of a flag or variable.
    pub fn overridden_changes_since(&self, earlier: &Self) -> Vec<&'static str> {
        let mut keys = self.merge(Overrides::default()).differences(&earlier.merge(Overrides::default()));
        keys.retain(|key| self.is_overridden(key));
        keys
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}
