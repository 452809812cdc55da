//! Ends the requests that were admitted before a runtime init. One that holds its body back would otherwise
//! run afterwards, with the next sandbox's files and variables.

use std::sync::LazyLock;

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

static CURRENT: LazyLock<RwLock<CancellationToken>> = LazyLock::new(RwLock::default);

#[derive(Debug, thiserror::Error)]
#[error("a runtime init has come since this request was admitted")]
pub struct Revoked;

/// Take it before the request's token is checked.
pub fn signal() -> CancellationToken {
    CURRENT.read().clone()
}

/// Call it once new requests meet the gate or the new credential.
pub fn revoke() {
    std::mem::take(&mut *CURRENT.write()).cancel();
}
