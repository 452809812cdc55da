//! Credentials for a registry, and where the daemon finds its own.

use std::io;
use std::path::{Path, PathBuf};

use docker_credential::{CredentialRetrievalError as Fault, DockerCredential, get_credential_from_reader};
use execd_sys::process::host::Claim;

use crate::reference::DOCKER_HUB;

/// The name under which `docker login` keeps the credentials for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Credentials {
    Password {
        username: String,
        password: String,
    },
    /// An OAuth refresh token.
    IdentityToken(String),
}

impl Credentials {
    pub(super) fn secret(&self) -> &str {
        match self {
            Self::Password { password: secret, .. } | Self::IdentityToken(secret) => secret,
        }
    }
}

fn dockers_file() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    Some(variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker")))?.join("config.json"))
}

/// Looks in `file`, or else in Docker's. It reads the file each time, since passwords are rotated.
/// This blocks, and may run one of Docker's credential helpers.
pub fn look_up(file: Option<&Path>, registry: &str) -> Result<Option<Credentials>, String> {
    let Some(path) = file.map(PathBuf::from).or_else(dockers_file) else { return Ok(None) };
    let text = match std::fs::read(&path) {
        Err(error) if file.is_none() && error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| format!("cannot read {path:?}: {error}"))?,
    };
    find(&execd_sys::text::to_utf8(&text), registry).map_err(|cause| format!("cannot use {path:?}: {cause}"))
}

fn find(config: &[u8], registry: &str) -> Result<Option<Credentials>, String> {
    // In init mode, the reaper would otherwise take the exit status of a helper.
    let _claim = Claim::before_start();
    for key in (registry == DOCKER_HUB).then_some(DOCKER_HUB_KEY).into_iter().chain([registry]) {
        return match get_credential_from_reader(config, key) {
            Ok(DockerCredential::UsernamePassword(username, password)) => {
                Ok(Some(Credentials::Password { username, password }))
            }
            Ok(DockerCredential::IdentityToken(token)) => Ok(Some(Credentials::IdentityToken(token))),
            Err(Fault::NoCredentialConfigured) => continue,
            Err(Fault::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => continue,
            // What a helper prints may hold a secret.
            Err(Fault::HelperFailure { helper, .. }) => Err(format!("{helper} failed")),
            Err(Fault::HelperCommunicationError) => Err("its credential helper cannot be run".into()),
            Err(Fault::ConfigReadError) => Err("it is not JSON in the form of Docker's config.json".into()),
            Err(fault) => Err(fault.to_string().to_lowercase()),
        };
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn docker_hub_is_found_under_each_of_its_names_and_for_no_other_registry() {
        for key in [DOCKER_HUB_KEY, "docker.io", "index.docker.io"] {
            let config = format!(r#"{{"auths": {{"{key}": {{"auth": "dXNlcjpwYXNzOndvcmQ="}}}}}}"#);
            let secret =
                |registry| find(config.as_bytes(), registry).unwrap().map(|found| found.secret().to_owned());
            assert_eq!(secret("docker.io").as_deref(), Some("pass:word"));
            assert_eq!(secret("docker.io.test"), None);
        }
    }
}
