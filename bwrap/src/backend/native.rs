//! The back end that needs no other program: the fork server's child is init itself.

use std::io;

use execd_sys::IoContext;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

use super::Isolator;
use crate::fork_server::{ForkServer, HOST_NAME, Launch, Order};

#[derive(Default)]
pub struct Native(ForkServer);

impl Isolator for Native {
    fn name(&self) -> &'static str {
        "native"
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn launch(&self, share_net: bool, epoch: u64) -> io::Result<Launch> {
        self.0.launch(&Order::Init { share_net }, None, epoch)
    }
}

/// Does in new namespaces what bubblewrap would have done.
pub fn furnish_namespaces(share_net: bool) -> io::Result<()> {
    rustix::system::sethostname(HOST_NAME.as_bytes()).context("set the host name")?;
    rustix::thread::set_no_new_privs(true)?;
    if share_net { Ok(()) } else { raise_loopback().context("bring up the private network") }
}

/// See rtnetlink(7). The kernel then gives the interface its addresses.
fn raise_loopback() -> io::Result<()> {
    const LOOPBACK_INDEX: u32 = 1;
    const REQUEST_AND_ACKNOWLEDGE: u16 = 1 | 4;
    let up = libc::IFF_UP.to_ne_bytes();
    // A `nlmsghdr`, then an `ifinfomsg`.
    let request: [&[u8]; 7] = [
        &32_u32.to_ne_bytes(),
        &libc::RTM_NEWLINK.to_ne_bytes(),
        &REQUEST_AND_ACKNOWLEDGE.to_ne_bytes(),
        &[0; 12],
        &LOOPBACK_INDEX.to_ne_bytes(),
        &up,
        &up,
    ];
    let routing = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    send(&routing, &request.concat(), SendFlags::empty())?;
    let mut reply = [0; 20];
    recv(&routing, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
