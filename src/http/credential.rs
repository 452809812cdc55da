//! What a request's token is checked against. Whatever compares, withholds or hands out the token asks here.

use execd_api::{API_KEY_HEADER, TOKEN_HEADER};
use execd_conf::{Settings, Verifier};
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::runtime_init::Binding;

#[derive(Clone, Copy)]
pub enum Credential<'a> {
    Token(&'a str),
    Verifier(Verifier),
}

impl<'a> Credential<'a> {
    /// The verifier of a runtime init, or else `access_token`. `None` means that no token is needed.
    pub fn in_force(settings: &'a Settings) -> Option<Self> {
        if let Some(verifier) = Binding::current_verifier() {
            return Some(Self::Verifier(verifier));
        }
        // Settings with a malformed verifier are never applied.
        let text = settings.access_token.expose()?;
        Some(match Verifier::is_meant(text) {
            true => Self::Verifier(text.parse().expect("the settings were checked")),
            false => Self::Token(text),
        })
    }

    /// Compares in constant time.
    pub fn accepts(self, given: &[u8]) -> bool {
        match self {
            Self::Token(token) => given.ct_eq(token.as_bytes()).into(),
            Self::Verifier(Verifier(hash)) => Sha256::digest(given)[..].ct_eq(&hash[..]).into(),
        }
    }

    /// The token, if `headers` have it.
    pub fn find_in(self, headers: &HeaderMap) -> Option<&HeaderValue> {
        let mut given = [TOKEN_HEADER, API_KEY_HEADER].into_iter().filter_map(|name| headers.get(name));
        given.find(|given| self.accepts(given.as_bytes()))
    }
}
