//! Reads the daemon's own files where their modes shut it out, without changing those modes.
//!
//! A daemon that is not root owns the files of its layers, but is bound by their modes. In a user
//! namespace that maps its ids, `CAP_DAC_READ_SEARCH` covers exactly the files with those ids. A
//! process with threads cannot enter a user namespace, so a child does. It starts on first use, and
//! exits when the daemon closes its socket.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::sync::LazyLock;
use std::time::Duration;

use execd_sys::IoContext;
use execd_sys::frames::{Incoming, Outgoing};
use execd_sys::fs::xattr;
use execd_sys::process::host::Claim;
use execd_sys::process::{SubordinateIds, map_own_ids, subcommand};
use nix::sched::{CloneFlags, unshare};
use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, getegid, geteuid, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use serde::{Deserialize, Serialize};

pub const COMMAND: &str = "--layer-reader";
/// A request is one system call. A child that takes this long has been stopped.
const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) static OWN_UID: LazyLock<u32> = LazyLock::new(|| geteuid().as_raw());
static READER: Mutex<Option<Reader>> = Mutex::new(None);

/// Each carries the fd that it starts from.
#[derive(Serialize, Deserialize)]
enum Request {
    /// The reply carries the new fd.
    Open {
        path: OsString,
        flags: u32,
    },
    Xattr(OsString),
}

/// An attribute's value, or an errno.
type Reply = Result<Vec<u8>, i32>;

impl Request {
    fn perform(&self, start: BorrowedFd) -> Result<(Vec<u8>, Vec<OwnedFd>), Errno> {
        match self {
            Self::Open { path, flags } => {
                Ok((Vec::new(), vec![open_directly(start, path.as_ref(), OFlags::from_bits_retain(*flags))?]))
            }
            Self::Xattr(name) => Ok((xattr::value(start, name)?, Vec::new())),
        }
    }
}

fn open_directly(parent: BorrowedFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    fs::openat2(parent, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Opens `path` below `parent`, not for writing. It follows no symlink.
pub(super) fn open(parent: impl AsFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    match open_directly(parent.as_fd(), path, flags) {
        Err(Errno::ACCESS) if *OWN_UID != 0 => {
            let (_, mut fds) =
                ask(&Request::Open { path: path.into(), flags: flags.bits() }, parent.as_fd())?;
            fds.pop().ok_or_else(|| io::Error::other("the reader's reply lacks its descriptor"))
        }
        outcome => Ok(outcome?),
    }
}

/// The value of an extended attribute, if the file has it.
pub(super) fn xattr(file: impl AsFd, name: &OsStr) -> io::Result<Option<Vec<u8>>> {
    let value = match xattr::value(file.as_fd(), name) {
        Err(Errno::ACCESS) if *OWN_UID != 0 => {
            ask(&Request::Xattr(name.into()), file.as_fd()).map(|(value, _)| value)
        }
        outcome => outcome.map_err(Into::into),
    };
    match value {
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NODATA | Errno::NOTSUP)) => Ok(None),
        value => value.map(Some),
    }
}

fn ask(request: &Request, start: BorrowedFd) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    // The child's namespace would lack the ids of a container's users.
    if SubordinateIds::get().is_some() {
        return SubordinateIds::with_access(|| Ok(request.perform(start)?));
    }
    let mut running = READER.lock();
    let mut attempt = || {
        let reader = running.take().map_or_else(Reader::start, Ok)?;
        let reply = reader.ask(request, start)?;
        *running = Some(reader);
        io::Result::Ok(reply)
    };
    // The child may have been killed since its last request.
    let (reply, fds) =
        attempt().or_else(|_| attempt()).context("read past a file's mode, which takes a user namespace")?;
    Ok((reply.map_err(io::Error::from_raw_os_error)?, fds))
}

struct Reader {
    child: Child,
    socket: UnixStream,
    _claim: Claim,
}

impl Reader {
    fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let claim = Claim::before_start();
        let child = subcommand(COMMAND, theirs).spawn()?;
        Ok(Self { _claim: claim.on(child.id().cast_signed()), child, socket })
    }

    fn ask(&self, request: &Request, start: BorrowedFd) -> io::Result<(Reply, Vec<OwnedFd>)> {
        Outgoing::new(0, request, vec![start.try_clone_to_owned()?])?.send(&self.socket)?;
        let mut incoming = Incoming::default();
        while incoming.fill(&self.socket)? {
            if let Some((_, reply, fds)) = incoming.next_frame()? {
                return Ok((reply, fds?));
            }
        }
        Err(io::ErrorKind::BrokenPipe.into())
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The child's work.
pub fn serve() -> io::Result<()> {
    rustix::thread::set_name(c"execd-reader")?;
    let uid = geteuid().as_raw();
    let gid = getegid().as_raw();
    unshare(CloneFlags::CLONE_NEWUSER).context("create a user namespace")?;
    map_own_ids(&File::open("/proc")?.into(), (uid, uid), (gid, gid))
        .context("map ids in a user namespace")?;
    let kept = CapabilitySet::DAC_READ_SEARCH;
    set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?;
    // Or a host command of the same uid could take the fds that pass through here.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;

    let socket = io::stdin();
    let mut incoming = Incoming::default();
    while incoming.fill(&socket)? {
        while let Some((id, request, fds)) = incoming.next_frame::<Request>()? {
            let fds = fds?;
            let outcome = fds.first().ok_or(Errno::BADF).and_then(|start| request.perform(start.as_fd()));
            let (reply, fds): (Reply, _) = match outcome {
                Ok((value, fds)) => (Ok(value), fds),
                Err(errno) => (Err(errno.raw_os_error()), Vec::new()),
            };
            Outgoing::new(id, &reply, fds)?.send(&socket)?;
        }
    }
    Ok(())
}
