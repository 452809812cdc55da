//! The HTTP clients, each of which is made when it is first needed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use execd_tls::PemFile;
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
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
    let authorities = match kind {
        Kind::PlainLoopback => Vec::new(),
        _ => execd_tls::authorities(PemFile::given("registry_ca_file", ca_file))
            .map_err(|error| RegistryError::new(ErrorKind::Local, error.to_string()))?,
    };
    // `Repository` follows redirects, since it must decide which of them get the credentials.
    let builder = Client::builder()
        .redirect(Policy::none())
        .user_agent(concat!("execd/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS_PER_HOST)
        .tls_backend_preconfigured(execd_tls::client_config(authorities));
    let built = if kind == Kind::Remote { builder } else { builder.no_proxy() }.build();
    built.map_err(|error| RegistryError::new(ErrorKind::Local, format!("cannot set up TLS: {error:?}")))
}
