//! What the fork server passes to init: in memory after a fork, or as arguments across an exec.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use super::COMMAND;

pub struct InitContext {
    /// A private copy of the host's mount namespace, which all inits share and none changes.
    pub host_namespace: OwnedFd,
    pub in_user_namespace: bool,
    /// Whether the server is that of the container profile. Such an init never starts by an exec.
    pub is_container: bool,
}

impl InitContext {
    /// Init's command line, if it will find the namespace at this fd.
    pub fn to_arguments(&self, number: RawFd) -> [OsString; 3] {
        let privilege = if self.in_user_namespace { "userns" } else { "root" };
        [COMMAND.into(), number.to_string().into(), privilege.into()]
    }

    pub fn recover(arguments: &[OsString], inherited: Vec<OwnedFd>) -> io::Result<Self> {
        let malformed = || io::Error::other("only the daemon may start a sandbox's init");
        let [number, privilege] = arguments else { return Err(malformed()) };
        let host_namespace = inherited.into_iter().find(|fd| *number == *fd.as_raw_fd().to_string());
        Ok(Self {
            host_namespace: host_namespace.ok_or_else(malformed)?,
            in_user_namespace: privilege == "userns",
            is_container: false,
        })
    }
}
