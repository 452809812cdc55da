//! A context's working directory.

use std::path::PathBuf;

use execd_conf::is_daemon_variable;
use execd_shell::env::expand_directory;

use crate::error::Error;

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
