//! Typed settings and profiles.
//!
//! A setting comes from the first of: flag, environment variable, YAML file, OpenSandbox's TOML
//! file, default.

mod cli;
mod files;
mod hiding;
mod isolation_file;
mod profile;
mod settings;
mod sources;
mod table;
mod values;
mod yaml;

pub use cli::Cli;
pub use files::ConfigError;
pub use profile::{Defaults, EnvMode, Profile, RequestForm, UidMode, WorkspaceMode};
pub use profile::{is_daemon_variable, is_secret_variable};
pub use settings::Settings;
pub use sources::Sources;
pub use values::{IsolatorChoice, LineEndings, List, LogFormat, LogLevel, Secret, Size, Span};
