//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::files::ConfigError;
use crate::hooks::HooksSource;
use crate::settings::Overrides;
use crate::sources::Sources;

/// Isolated shell sessions over HTTP.
#[derive(Clone, Debug, Parser)]
#[command(name = "execd", version, args_override_self = true)]
pub struct Cli {
    /// YAML file of settings, or a directory that holds execd.yaml and is hidden from sessions
    #[arg(long, env = "EXECD_CONFIG")]
    config: Option<PathBuf>,
    /// OpenSandbox's TOML file of isolation settings
    #[arg(long, env = "EXECD_ISOLATION_CONFIG")]
    isolation_config: Option<PathBuf>,
    /// File of the container's hooks, where OPENSANDBOX_LIFECYCLE is saved [default: ~/.execd/lifecycle.toml]
    #[arg(long, env = "EXECD_LIFECYCLE_CONFIG")]
    lifecycle_config: Option<PathBuf>,
    /// For bootstrap.sh: the process that gets SIGUSR1 once the entrypoint may start.
    #[arg(long, hide = true, value_parser = clap::value_parser!(i32).range(1..))]
    pub notify_pid: Option<i32>,
    /// Check the settings, with FILE in place of --config if it is given, and exit
    #[arg(long, value_name = "FILE")]
    pub check_config: Option<Option<PathBuf>>,
    /// Check the settings likewise, print them as YAML with secrets hidden, and exit
    #[arg(long, value_name = "FILE", conflicts_with = "check_config")]
    pub print_config: Option<Option<PathBuf>>,
    #[command(flatten)]
    overrides: Overrides,
    /// The entrypoint in init mode. Otherwise it is ignored: Docker appends the container's command.
    #[arg(trailing_var_arg = true, hide = true)]
    pub command: Vec<OsString>,
    /// A warning for each variable that was taken to be another program's.
    #[arg(skip)]
    pub warnings: Vec<String>,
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
        let mut warnings = Vec::new();
        let command = command.mut_args(|argument| match why_foreign(&argument) {
            Some(warning) => {
                warnings.push(warning);
                argument.env(None)
            }
            None => argument,
        });
        let arguments = with_double_dashes(&command, std::env::args_os());
        let parsed = Self::from_arg_matches(&command.get_matches_from(arguments));
        Self { warnings, ..parsed.unwrap_or_else(|error| error.exit()) }
    }

    /// This blocks.
    pub fn hooks(&self) -> HooksSource {
        HooksSource::find(self.lifecycle_config.as_deref())
    }

    /// Reads the configuration files as they are now. This blocks.
    pub fn read(&self) -> Result<Sources, ConfigError> {
        let inspected = self.check_config.iter().chain(&self.print_config).flatten();
        let yaml = inspected.chain(&self.config).next().map(PathBuf::as_path);
        Sources::read(self.overrides.clone(), yaml, self.isolation_config.as_deref())
    }
}

/// The daemon shares its environment with the workload, and a variable that was set for that must not stop it.
/// The warning quotes no value, which may be a secret.
fn why_foreign(argument: &clap::Arg) -> Option<String> {
    let name = argument.get_env()?.to_str()?;
    let value = std::env::var_os(name)?;
    if name == "EXECD_PORT" && value.to_string_lossy().contains("://") {
        return Some(format!("{name} is ignored: it is the URL of a Service or a link named execd"));
    }
    let is_invalid =
        || clap::Command::new("execd").arg(argument.clone()).try_get_matches_from(["execd"]).is_err();
    (!name.starts_with("EXECD_") && is_invalid())
        .then(|| format!("{name} is ignored: it is no valid value for {}", argument.get_id()))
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
