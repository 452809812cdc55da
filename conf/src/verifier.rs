//! A verifier: the SHA-256 of a token, which checks the token without revealing it.

use std::str::FromStr;

const PREFIX: &str = "sha256:";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Verifier(pub [u8; 32]);

impl Verifier {
    /// Whether `text` is meant as a verifier, even a malformed one, and so must never count as a token.
    pub fn is_meant(text: &str) -> bool {
        text.trim_start().starts_with(PREFIX)
    }
}

impl FromStr for Verifier {
    /// It quotes nothing, since the text may be a token after all.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.trim().strip_prefix(PREFIX).map(|rest| Vec::from_iter(rest.split(':')));
        let hex = match parts.as_deref() {
            Some([hex]) => hex,
            // The key's id and the nonce matter only to the control plane.
            Some([key_id, nonce, hex]) if !key_id.is_empty() && !nonce.is_empty() => hex,
            _ => return Err("a verifier is sha256:HEX or sha256:KID:NONCE:HEX"),
        };
        if hex.len() != 64 || !hex.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err("a verifier ends in 64 hexadecimal digits");
        }
        let byte = |index: usize| u8::from_str_radix(&hex[2 * index..][..2], 16).expect("they are digits");
        Ok(Self(std::array::from_fn(byte)))
    }
}
