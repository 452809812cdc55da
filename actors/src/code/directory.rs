//! A context's working directory.

use std::path::PathBuf;

use execd_conf::is_daemon_variable;

use super::ContextSpec;
use crate::Error;
use crate::host::expand_directory;

/// Expands `~` and variables, and creates the directory.
pub async fn prepare(cwd: &str) -> Result<PathBuf, Error> {
    let cwd = cwd.to_owned();
    tokio::task::spawn_blocking(move || {
        let known = std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_daemon_variable));
        std::path::absolute(expand_directory(&cwd, &known.collect())?)
            .and_then(|path| std::fs::create_dir_all(&path).map(|()| path))
            .and_then(|path| match path.to_str() {
                Some(_) => Ok(path),
                None => Err(std::io::Error::other("Jupyter takes only UTF-8")),
            })
            .map_err(|error| Error::Invalid(format!("cwd {cwd:?}: {error}")))
    })
    .await?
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
