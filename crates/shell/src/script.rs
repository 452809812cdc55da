//! The code of one run, with its variables, directory and input.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// One run, as its caller gave it.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub code: String,
    pub envs: BTreeMap<String, String>,
    /// A relative path is resolved against the workspace.
    pub cwd: Option<PathBuf>,
    /// Whether the directory in which the run ends is kept even if `cwd` was given.
    pub keeps_cwd: bool,
    pub stdin: Option<String>,
    pub separate_stderr: bool,
}

impl Script {
    /// Refuses invalid variable names and NUL characters, which no shell could take.
    pub fn check(&self) -> Result<(), String> {
        if let Some(name) = self.envs.keys().find(|name| !is_variable_name(name)) {
            return Err(format!("envs: {name:?} is not a valid variable name"));
        }
        let cwd = self.cwd.as_deref().and_then(Path::to_str);
        let texts = [("code", self.code.as_str())].into_iter().chain(cwd.map(|cwd| ("cwd", cwd)));
        match texts
            .chain(self.envs.values().map(|value| ("envs", value.as_str())))
            .find(|(_, text)| text.contains('\0'))
        {
            Some((field, _)) => Err(format!("{field} holds a NUL character")),
            None => Ok(()),
        }
    }

    /// Whether the shell may refuse it, and so first answers `ready` or `refused`.
    pub fn has_conditions(&self) -> bool {
        self.cwd.is_some() || !self.envs.is_empty()
    }

    /// Explains a `refused` line, which gives the index of the variable or else of `cwd`.
    pub fn refusal(&self, index: usize) -> String {
        match (self.envs.keys().nth(index), &self.cwd) {
            (Some(name), _) => format!("envs: {name} is read-only in this shell"),
            (None, cwd) => format!(
                "cwd {:?} is not a directory that the session can enter",
                cwd.clone().unwrap_or_default()
            ),
        }
    }
}

/// Whether a run may use `name` for a variable.
pub fn is_variable_name(name: &str) -> bool {
    let starts_well =
        name.starts_with(|first: char| !first.is_ascii_digit()) && !name.starts_with("__execd_");
    starts_well && name.bytes().all(|byte| byte == b'_' || byte.is_ascii_alphanumeric())
}
