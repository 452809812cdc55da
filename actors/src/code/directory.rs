//! A context's working directory.

use std::path::PathBuf;

use execd_conf::is_daemon_variable;
use execd_shell::env::expand_directory;

use crate::error::Error;
use crate::scope::Scope;

/// Expands `~` and variables, and creates the directory.
pub async fn prepare(scope: &Scope, cwd: &str) -> Result<PathBuf, Error> {
    let (place, _admission) = scope.enter().await?;
    let (known, base) = match place.session() {
        Some((session, activity)) => (activity.shell().1.into_iter().collect(), session.start_directory()),
        None => {
            let known = execd_sys::environment::variables()
                .into_iter()
                .filter(|(name, _)| !name.to_str().is_some_and(is_daemon_variable));
            (known.collect(), PathBuf::from("."))
        }
    };
    let given = cwd.to_owned();
    let expand = move || Ok::<_, Error>(std::path::absolute(base.join(expand_directory(&given, &known)?))?);
    let path = tokio::task::spawn_blocking(expand).await??;
    if path.to_str().is_none() {
        return Err(Error::Invalid(format!("cwd {cwd:?}: Jupyter takes only UTF-8")));
    }
    place.make_directory(&path).await?;
    Ok(path)
}
