//! The command line, and the merging of all sources into one `Settings`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::files::{ConfigError, IsolationFile, read_yaml};
use crate::settings::{Overrides, Settings};

/// Isolated shell sessions over HTTP.
#[derive(Clone, Debug, Parser)]
#[command(name = "execd", version, args_override_self = true)]
pub struct Cli {
    /// YAML file of settings
    #[arg(long, env = "EXECD_CONFIG")]
    config: Option<PathBuf>,
    /// OpenSandbox's TOML file of isolation settings
    #[arg(long, env = "EXECD_ISOLATION_CONFIG")]
    isolation_config: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// The entrypoint in init mode. Otherwise it is ignored: Docker appends the container's command.
    #[arg(trailing_var_arg = true, hide = true)]
    pub command: Vec<OsString>,
}

impl Cli {
    /// Parses this process's arguments and environment. Exits on `--help` or a usage error.
    pub fn from_process() -> Self {
        // Templates often leave a variable set but empty. That means unset, except that an
        // empty allowlist must keep allowing nothing.
        let command = Self::command().mut_args(|argument| {
            let is_empty =
                argument.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
            if is_empty && !argument.get_id().as_str().starts_with("allowed_") {
                argument.env(None)
            } else {
                argument
            }
        });
        let command = command.mut_args(|argument| {
            let is_switch = argument.get_value_parser().type_id() == clap::value_parser!(bool).type_id();
            if is_switch {
                argument.num_args(0..=1).default_missing_value("true").value_parser(parse_switch)
            } else {
                argument
            }
        });
        let arguments = with_double_dashes(&command, std::env::args_os());
        Self::from_arg_matches(&command.get_matches_from(arguments)).unwrap_or_else(|error| error.exit())
    }

    /// Reads the configuration files and merges every source.
    pub fn settings(&self) -> Result<Settings, ConfigError> {
        let yaml = self.config.as_deref().map(read_yaml).transpose()?.unwrap_or_default();
        let toml = self.isolation_config.as_deref().map(IsolationFile::read).transpose()?.unwrap_or_default();
        let settings = Settings {
            sources: self
                .config
                .iter()
                .chain(&self.isolation_config)
                .map(|file| hiding_place(file))
                .collect(),
            ..self.overrides.clone().or(yaml).or(toml.overrides()).or_defaults()
        };
        let allowlists = [
            ("allowed_writable", Some(&settings.allowed_writable)),
            ("tenant_roots", Some(&settings.tenant_roots)),
            ("allowed_workspaces", settings.allowed_workspaces.as_ref()),
        ];
        for (key, list) in allowlists {
            if let Some(path) = list.and_then(|list| list.iter().find(|path| path.is_relative())) {
                return Err(ConfigError::Value { key, message: format!("{path:?} is not an absolute path") });
            }
        }
        Ok(settings)
    }
}

/// An editor that replaces a file also removes the mask on it, so a directory that is plainly ours
/// is hidden whole.
fn hiding_place(file: &Path) -> PathBuf {
    file.parent().filter(|directory| *directory == "/etc/execd").map_or_else(|| file.into(), Into::into)
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        // OpenSandbox restarts itself for EXECD_CLONE3_COMPAT=reexec. We have no need to.
        "1" | "true" | "yes" | "on" | "reexec" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// Go programs take `-port` as well as `--port`.
fn with_double_dashes(command: &clap::Command, arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let is_flag = |name: &str| {
        command.get_arguments().any(|argument| {
            argument.get_long() == Some(name)
                || argument.get_all_aliases().is_some_and(|all| all.contains(&name))
        })
    };
    let mut past_flags = false;
    arguments
        .map(|argument| {
            past_flags |= argument == "--";
            match argument.to_str().and_then(|text| text.strip_prefix('-')) {
                Some(rest) if !past_flags && rest.split('=').next().is_some_and(is_flag) => {
                    format!("--{rest}").into()
                }
                _ => argument,
            }
        })
        .collect()
}
