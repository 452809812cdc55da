//! A context's working directory.

use std::path::PathBuf;

use super::ContextSpec;
use crate::Error;

/// Expands `~` and variables, and creates the directory.
pub async fn prepare(cwd: &str) -> Result<PathBuf, Error> {
    let invalid = |cause: &dyn std::fmt::Display| Error::Invalid(format!("cwd {cwd:?}: {cause}"));
    let variable = |name: &str| match std::env::var(name) {
        Ok(value) if !execd_conf::is_daemon_variable(name) => Ok(Some(value)),
        _ => Err("it is not set"),
    };
    let expanded = shellexpand::full_with_context(cwd, || std::env::var("HOME").ok(), variable)
        .map_err(|error| invalid(&format_args!("${} is not set", error.var_name)))?;
    let path = std::path::absolute(&*expanded).map_err(|error| invalid(&error))?;
    tokio::task::spawn_blocking(|| std::fs::create_dir_all(&path).map(|()| path))
        .await?
        .map_err(|error| invalid(&error))
}

/// Code that enters the directory. Jupyter alone gets there only if its own root is `/`.
pub fn change_directory(spec: &ContextSpec) -> Option<String> {
    let path = spec.cwd.as_ref()?.to_str()?;
    match spec.language.as_str() {
        // A JSON string is also a Python string.
        "python" => Some(format!("__import__('os').chdir({})", serde_json::Value::from(path))),
        // The kernel types this at a terminal, where even a quoted tab has a meaning.
        "bash" => Some(format!(
            "cd -- $'{}'",
            path.bytes().map(|byte| format!("\\x{byte:02x}")).collect::<String>()
        )),
        _ => None,
    }
}
