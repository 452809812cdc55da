//! Reads the port's certificate and key, and reads them again when they are renewed. All of it blocks.

use std::io;
use std::sync::Arc;

use execd_conf::Settings;
use execd_tls::PemFile;
use rustls::ServerConfig;
use tokio::sync::watch;

use super::watch::ConfigWatcher;

pub type LiveCertificate = watch::Receiver<Arc<ServerConfig>>;

fn files(settings: &Settings) -> Option<(PemFile<'_>, PemFile<'_>)> {
    PemFile::given("tls_cert_file", settings.tls_cert_file.as_deref())
        .zip(PemFile::given("tls_key_file", settings.tls_key_file.as_deref()))
}

/// `None` if the port takes no TLS.
pub fn read(settings: &Settings) -> io::Result<Option<Arc<ServerConfig>>> {
    files(settings).map(|(chain, key)| execd_tls::server_config(chain, key).map(Arc::new)).transpose()
}

/// As `read`, and starts a thread that keeps the result current.
pub fn follow(settings: Arc<Settings>) -> io::Result<Option<LiveCertificate>> {
    let Some((chain, key)) = files(&settings) else { return Ok(None) };
    // The watch begins before the first reading, so that no change is missed.
    let mut watcher =
        ConfigWatcher::new(vec![std::path::absolute(chain.path)?, std::path::absolute(key.path)?]);
    let (current, live) = watch::channel(Arc::new(execd_tls::server_config(chain, key)?));
    std::thread::Builder::new().name("certificate".into()).spawn(move || {
        loop {
            watcher.wait();
            match read(&settings) {
                Ok(Some(renewed)) => {
                    current.send_replace(renewed);
                    tracing::info!("certificate reloaded");
                }
                Ok(None) => return,
                Err(error) => tracing::warn!(%error, "keeping the old certificate"),
            }
        }
    })?;
    Ok(Some(live))
}
