//! Reads certificates and keys, and sets up TLS for every client and for the daemon's own port.
//!
//! Whatever reads a file here blocks.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

/// Many times the size of a system's whole bundle.
const MAX_FILE_BYTES: u64 = 4 << 20;
const HTTP_1_1: &[u8] = b"http/1.1";

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is far smaller than aws-lc")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A PEM file, and the setting or option that names it.
#[derive(Clone, Copy)]
pub struct PemFile<'a> {
    pub setting: &'static str,
    pub path: &'a Path,
}

impl<'a> PemFile<'a> {
    pub fn given(setting: &'static str, path: Option<&'a Path>) -> Option<Self> {
        path.map(|path| Self { setting, path })
    }

    fn unusable(self, cause: impl Display) -> io::Error {
        io::Error::other(format!("cannot use {} {:?}: {cause}", self.setting, self.path))
    }

    fn read(self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read =
            File::open(self.path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|error| self.unusable(error))? as u64 > MAX_FILE_BYTES {
            return Err(self.unusable(format_args!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
        }
        Ok(execd_sys::text::to_utf8(&bytes))
    }

    fn certificates(self) -> io::Result<Vec<CertificateDer<'static>>> {
        match CertificateDer::pem_slice_iter(&self.read()?).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if certificates.is_empty() => {
                Err(self.unusable("it holds no certificate in PEM form"))
            }
            Ok(certificates) => Ok(certificates),
            Err(_) => Err(self.unusable("a certificate in it is cut short or damaged")),
        }
    }

    /// The parser's own error is left out, since it may quote the key.
    fn key(self) -> io::Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(&self.read()?)
            .map_err(|_| self.unusable("it holds no unencrypted private key in PEM form"))
    }
}

/// The system's certificate authorities, which may be none, and those in `extra`.
pub fn authorities(extra: Option<PemFile>) -> io::Result<Vec<CertificateDer<'static>>> {
    let mut all = Vec::new();
    if let Some(file) = extra {
        all = file.certificates()?;
        let (_, unusable) = RootCertStore::empty().add_parsable_certificates(all.iter().cloned());
        if unusable > 0 {
            return Err(file.unusable("a certificate in it is damaged"));
        }
    }
    all.extend(rustls_native_certs::load_native_certs().certs);
    Ok(all)
}

/// For an HTTP/1.1 client that trusts `authorities`.
pub fn client_config(authorities: Vec<CertificateDer<'static>>) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring has the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1_1.into()];
    config
}

/// What a certificate must name for `host`, as a URL writes it.
pub fn server_name(host: &str) -> io::Result<ServerName<'static>> {
    ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
        .map_err(|_| io::Error::other(format!("no certificate can name {host:?}")))
}

/// Puts the usual failures of a client's handshake in plain words. `setting` names its file of authorities.
pub fn explain(error: io::Error, setting: &str) -> io::Error {
    use rustls::Error::{InvalidCertificate, InvalidMessage};
    io::Error::other(match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
            format!("its certificate is from no trusted authority; name the authority's file in {setting}")
        }
        // rustls gives this cause no variant of its own.
        Some(InvalidCertificate(cause)) if format!("{cause:?}").contains("CaUsedAsEndEntity") => {
            "its certificate is that of an authority; make one with basicConstraints=CA:FALSE".into()
        }
        Some(InvalidMessage(_)) => "it does not answer in TLS; try http://".into(),
        _ => return error,
    })
}

/// For an HTTP/1.1 server. `chain` begins with the server's own certificate.
pub fn server_config(chain: PemFile, key: PemFile) -> io::Result<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring has the default versions")
        .with_no_client_auth()
        .with_single_cert(chain.certificates()?, key.key()?)
        .map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                key.unusable(format_args!("it is not the key of the first certificate in {:?}", chain.path))
            }
            rustls::Error::InvalidCertificate(cause) => chain.unusable(cause),
            error => key.unusable(error),
        })?;
    config.alpn_protocols = vec![HTTP_1_1.into()];
    Ok(config)
}
