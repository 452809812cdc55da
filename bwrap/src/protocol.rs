//! The messages between the daemon and a sandbox's init.
//!
//! A frame is a length, a count of descriptors, and a postcard body. The descriptors travel with
//! the frame's first byte. Both ends are always the same binary.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::terminal::JobControl;
use crate::{Attachment, Base, Mount, Seccomp, Tag};

const HEADER_BYTES: usize = 5;
const MAX_DESCRIPTORS: usize = 128;
const MAX_FRAME_BYTES: usize = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Always first. Carries the files through which a process joins the sandbox's cgroups, and
    /// then those of its freezer. The reply is `Home`, with init's pidfd, the two spool directories and
    /// a private network's namespace.
    Prepare(Setup),
    /// The reply is `Mounted`.
    Attach(Attachment),
    /// Replaces the mounts at these indices of the attachment, all or none. The reply is `Mounted`,
    /// or `Failed` if nothing has changed.
    Swap {
        mounts: Vec<(usize, Mount)>,
        /// Whether every process ends first.
        kill: bool,
        /// An idle shell does nothing on its way out, so the reply does not wait for it.
        shell: Option<i32>,
    },
    /// Replaces an overlay whose layer must never be written again, unless a file on it is open
    /// for writing. `old` says how to put it back. The reply is `Mounted`.
    Freeze {
        index: usize,
        new: Mount,
        old: Mount,
    },
    /// Asks for the descriptors of `Mounted` again.
    Describe,
    /// Makes the overlays forget what they cached of their lower directories.
    Refresh,
    /// Carries the program's descriptors. The reply is `Pid`; `Exited` follows under the same id.
    Spawn(Program),
    /// Ends `leader` and all that the tagged run started. The reply comes when they are gone.
    Stop {
        tag: Tag,
        leader: i32,
    },
    /// Acts on the jobs under this process, which `Spawn` started.
    ControlJobs(i32, JobControl),
    Pause,
    Resume,
    /// The reply is `Count`, of every process but init.
    Census {
        besides: Option<i32>,
    },
    /// The reply is `Names`, of the processes that use these mounts. `shell` may have one as its root.
    Holders {
        mounts: Vec<usize>,
        shell: Option<i32>,
    },
    /// As `Pause` and `Holders`, but does neither if `shell` is the only process.
    Quieten {
        mounts: Vec<usize>,
        shell: Option<i32>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub base: Base,
    /// The host's mount points in the home directory.
    pub in_home: Vec<PathBuf>,
    pub seccomp: Seccomp,
    pub descriptor_limit: Option<u64>,
    pub has_freezer: bool,
}

/// A process for init to start as the workload. Standard streams that it is not given are `/dev/null`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// The number, below 64, that each descriptor sent along gets.
    pub fd_numbers: Vec<RawFd>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Home(PathBuf),
    /// Carries the root directory, each mount, and the tmpfs of each of those `in_memory`.
    /// After a swap or a freeze it carries none if init could not open them.
    Mounted {
        in_memory: Vec<usize>,
        changed: bool,
    },
    Pid(i32),
    Count(usize),
    Names(Vec<String>),
    Exited(Exit),
    Failed(Failure),
    /// Why init is about to exit. It answers no request.
    Fatal(Failure),
}

/// An error in another process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    pub errno: Option<i32>,
}

impl From<&io::Error> for Failure {
    fn from(error: &io::Error) -> Self {
        Self { message: error.to_string(), errno: crate::errno(error).map(Errno::raw_os_error) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// A frame on its way out.
pub struct Outgoing {
    bytes: Vec<u8>,
    sent: usize,
    fds: Vec<OwnedFd>,
}

impl Outgoing {
    pub fn new(id: u64, message: &impl Serialize, fds: Vec<OwnedFd>) -> io::Result<Self> {
        let mut bytes = postcard::to_extend(&(id, message), vec![0; HEADER_BYTES])
            .map_err(|_| io::Error::other("a path for the sandbox is not valid UTF-8"))?;
        let length = bytes.len() - HEADER_BYTES;
        match (u32::try_from(length), u8::try_from(fds.len())) {
            (Ok(short_length), Ok(count)) if length <= MAX_FRAME_BYTES && fds.len() <= MAX_DESCRIPTORS => {
                bytes[..4].copy_from_slice(&short_length.to_le_bytes());
                bytes[4] = count;
                Ok(Self { bytes, sent: 0, fds })
            }
            _ => Err(io::Error::other("a message for the sandbox is too large")),
        }
    }

    /// Sends what remains. After `WouldBlock`, call it again.
    pub fn send(&mut self, socket: impl AsFd) -> io::Result<()> {
        while self.sent < self.bytes.len() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let fds: Vec<BorrowedFd> = self.fds.iter().map(AsFd::as_fd).collect();
            if self.sent == 0 && !fds.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(&fds));
            }
            let rest = [IoSlice::new(&self.bytes[self.sent..])];
            self.sent +=
                rustix::io::retry_on_intr(|| sendmsg(&socket, &rest, &mut control, SendFlags::NOSIGNAL))?;
        }
        Ok(())
    }
}

/// Bytes and descriptors received, until they make a frame.
#[derive(Default)]
pub struct Incoming {
    bytes: Vec<u8>,
    /// The descriptors of each frame that has any. One read never brings those of two frames.
    fds: VecDeque<Vec<OwnedFd>>,
}

/// An id, a message, and its descriptors unless the receiver had no room for them.
pub type Frame<T> = (u64, T, io::Result<Vec<OwnedFd>>);

impl Incoming {
    /// Reads once. Returns false when the other end has closed.
    pub fn fill(&mut self, socket: impl AsFd) -> io::Result<bool> {
        let mut chunk = [0; 4096];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            recvmsg(&socket, &mut [IoSliceMut::new(&mut chunk)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        // The kernel closes the descriptors that do not fit, but delivers the bytes.
        if !fds.is_empty() || received.flags.contains(ReturnFlags::CTRUNC) {
            self.fds.push_back(fds);
        }
        self.bytes.extend_from_slice(&chunk[..received.bytes]);
        Ok(received.bytes > 0)
    }

    pub fn next<T: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<T>>> {
        let Some((&[length @ .., count], rest)) = self.bytes.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let (length, count) = (u32::from_le_bytes(length) as usize, usize::from(count));
        if length > MAX_FRAME_BYTES || count > 0 && self.fds.is_empty() {
            return Err(io::Error::other("malformed frame"));
        }
        let Some((body, rest)) = rest.split_at_checked(length) else { return Ok(None) };
        let (id, message) = postcard::from_bytes(body).map_err(io::Error::other)?;
        self.bytes = rest.to_vec();
        let fds = if count > 0 { self.fds.pop_front().unwrap_or_default() } else { Vec::new() };
        Ok(Some((id, message, if fds.len() == count { Ok(fds) } else { Err(Errno::MFILE.into()) })))
    }
}
