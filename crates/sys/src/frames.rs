//! Messages between two of the daemon's processes, over a Unix socket.
//!
//! A frame is a length, a count of fds, and a postcard body. The fds travel with the frame's first
//! byte. Both ends are always built from the same source.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER_BYTES: usize = 5;

const MAX_FDS: usize = 128;

const MAX_FRAME_BYTES: usize = 16 << 20;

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
            (Ok(short_length), Ok(count)) if length <= MAX_FRAME_BYTES && fds.len() <= MAX_FDS => {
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
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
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

/// Bytes and fds received, until they make a frame.
#[derive(Default)]
pub struct Incoming {
    bytes: Vec<u8>,
    /// The fds of each frame that has any. One read never brings those of two frames.
    fds: VecDeque<Vec<OwnedFd>>,
}

impl Incoming {
    /// Reads once. Returns false when the other end has closed.
    pub fn fill(&mut self, socket: impl AsFd) -> io::Result<bool> {
        let mut chunk = [0; 4096];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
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
        // The kernel closes the fds that do not fit, but delivers the bytes.
        if !fds.is_empty() || received.flags.contains(ReturnFlags::CTRUNC) {
            self.fds.push_back(fds);
        }
        self.bytes.extend_from_slice(&chunk[..received.bytes]);
        Ok(received.bytes > 0)
    }

    pub fn next_frame<T: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<T>>> {
        let Some((&[length @ .., count], rest)) = self.bytes.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(length) as usize;
        let count = usize::from(count);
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

/// An id, a message, and its fds unless the receiver had no room for them.
pub type Frame<T> = (u64, T, io::Result<Vec<OwnedFd>>);
