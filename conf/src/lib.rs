//! Typed settings and profiles.
//!
//! A setting comes from the first of: flag, environment variable, YAML file, OpenSandbox's TOML
//! file, default.

mod cli;
mod files;
mod hiding;
mod hooks;
mod isolation_file;
mod live;
mod profile;
mod settings;
mod sources;
mod table;
mod values;
mod verifier;
mod yaml;

pub use self::cli::Cli;
pub use self::files::ConfigError;
pub use self::hooks::{HookConfig, HooksConfig, HooksSource};
pub use self::live::LiveSettings;
pub use self::profile::{EnvMode, Profile, UidMode, WorkspaceMode, is_daemon_variable, is_secret_variable};
pub use self::settings::Settings;
pub use self::sources::Sources;
pub use self::values::{IsolatorChoice, LineEndings, LogFormat, LogLevel, Size, Span, UnenforcedLimits};

pub const DEFAULT_SECCOMP_PROFILE: &str = "/etc/execd/seccomp.bpf";
pub use self::verifier::Verifier;
