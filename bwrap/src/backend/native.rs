//! The back end that needs no other program: the fork server's child is init itself.

use std::io;

use super::Isolator;
use crate::fork_server::{ForkRequest, ForkServer, Launch};

#[derive(Default)]
pub struct Native(ForkServer);

impl Native {
    /// The isolator of the container profile, which bubblewrap cannot start: it always sets `no_new_privs`.
    pub fn for_containers() -> Self {
        Self(ForkServer::for_containers())
    }
}

impl Isolator for Native {
    fn name(&self) -> &'static str {
        "native"
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn launch(&self, share_net: bool, epoch: u64) -> io::Result<Launch> {
        self.0.launch(&ForkRequest::Init { share_net }, None, epoch)
    }
}
