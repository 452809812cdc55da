//! The HTTP clients, each of which is made when it is first needed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Url};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::endpoint::is_loopback;
use super::{ErrorKind, RegistryError, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_IDLE_CONNECTIONS_PER_HOST: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// It needs no certificate authorities.
    PlainLoopback,
    Loopback,
    /// Only this one uses the proxies that the environment names.
    Remote,
}

pub struct Clients {
    ca_file: Option<PathBuf>,
    /// One for each `Kind`.
    clients: [OnceCell<Client>; 3],
}

impl Clients {
    pub fn new(ca_file: Option<PathBuf>) -> Self {
        Self { ca_file, clients: Default::default() }
    }

    pub async fn for_url(&self, url: &Url) -> Result<&Client> {
        let kind = match (is_loopback(url), url.scheme()) {
            (true, "http") => Kind::PlainLoopback,
            (true, _) => Kind::Loopback,
            (false, _) => Kind::Remote,
        };
        let ca_file = self.ca_file.clone();
        let make = || async move { spawn_blocking(move || build(kind, ca_file.as_deref())).await? };
        self.clients[kind as usize].get_or_try_init(make).await
    }
}

fn build(kind: Kind, ca_file: Option<&Path>) -> Result<Client> {
    // It fails only if it has been done before.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is far smaller than aws-lc")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = || {
        // `Repository` follows redirects, since it must decide which of them get the credentials.
        let builder = Client::builder()
            .redirect(Policy::none())
            .user_agent(concat!("execd/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS_PER_HOST);
        if kind == Kind::Remote { builder } else { builder.no_proxy() }
    };
    let built = match (kind, ca_file) {
        (Kind::PlainLoopback, _) => builder().tls_certs_only([]).build(),
        (_, Some(path)) => builder().tls_certs_merge(read_authorities(path)?).build(),
        // On a host with no certificate authorities, plain HTTP still works and no certificate is trusted.
        (_, None) => builder().build().or_else(|_| builder().tls_certs_only([]).build()),
    };
    built.map_err(|error| RegistryError::new(ErrorKind::Local, format!("cannot set up TLS: {error:?}")))
}

fn read_authorities(path: &Path) -> Result<Vec<Certificate>> {
    let failed = |cause: &dyn std::fmt::Display| {
        RegistryError::new(ErrorKind::Local, format!("cannot use registry_ca_file {path:?}: {cause}"))
    };
    let text = execd_sys::text::to_utf8(&std::fs::read(path).map_err(|error| failed(&error))?);
    let certificates = Certificate::from_pem_bundle(&text).unwrap_or_default();
    if certificates.is_empty() {
        Err(failed(&"it holds no certificate in PEM form"))
    } else {
        Ok(certificates)
    }
}
