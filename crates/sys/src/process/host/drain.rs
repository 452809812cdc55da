//! Discards what jobs print after their run has ended.
//!
//! Closing such a pipe would kill the job with SIGPIPE, and leaving it unread would block the job. So the
//! daemon hands it to one process that reads all of them at a bounded rate, and keeps nothing itself.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use super::service::Service;

pub const SERVICE: Service = Service { argument: "--drain-output", process_name: c"execd-drain", serve };

/// In each round it reads this much from each of so many pipes, and then pauses: at most 6.5 MB a second
/// for one pipe, and 105 MB for all.
const CHUNK_BYTES: usize = 64 << 10;
const PIPES_PER_ROUND: usize = 16;
const PAUSE: Duration = Duration::from_millis(10);
/// A drain that takes no pipe for this long has been stopped, and another is started.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);
const SOCKET_KEY: u64 = 0;

static SOCKET: Mutex<Option<OwnedFd>> = Mutex::new(None);

/// Has all that is written to `pipe` discarded, until its last writer closes it.
/// `pipe` must be non-blocking.
pub fn drain(pipe: OwnedFd) {
    let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
    runtime.spawn_blocking(move || {
        let mut socket = SOCKET.lock();
        let mut attempt = || {
            let sent =
                SERVICE.connect(&mut socket, || Ok(Stdio::null())).and_then(|socket| send(socket, &pipe));
            sent.inspect_err(|_| *socket = None)
        };
        if let Err(error) = attempt().or_else(|_| attempt()) {
            tracing::warn!(%error, "cannot discard a job's output, so its next write will fail");
        }
    });
}

fn send(socket: &OwnedFd, pipe: &OwnedFd) -> io::Result<()> {
    set_socket_timeout(socket, Timeout::Send, Some(SEND_TIMEOUT))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let fds = [pipe.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&fds));
    retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Adds the pipes that have come to `arrived`. Returns false once the daemon has gone.
fn receive(arrived: &mut Vec<OwnedFd>) -> io::Result<bool> {
    loop {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        match recvmsg(io::stdin(), &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return Ok(true),
            Err(errno) => return Err(errno.into()),
            Ok(message) if message.bytes == 0 => return Ok(false),
            Ok(_) => {}
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                arrived.extend(fds);
            }
        }
    }
}

fn serve() -> io::Result<()> {
    crate::fd::raise_fd_limit();
    let poller = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&poller, io::stdin(), EventData::new_u64(SOCKET_KEY), EventFlags::IN)?;
    let mut pipes = HashMap::new();
    let mut last_key = SOCKET_KEY;
    let mut arrived = Vec::new();
    let mut events = Vec::with_capacity(PIPES_PER_ROUND);
    let mut discarded = vec![0; CHUNK_BYTES];
    while receive(&mut arrived)? {
        for pipe in arrived.drain(..) {
            last_key += 1;
            if epoll::add(&poller, &pipe, EventData::new_u64(last_key), EventFlags::IN).is_ok() {
                pipes.insert(last_key, pipe);
            }
        }
        // A pipe that stays readable goes to the back of epoll's list, so each gets its turn.
        retry_on_intr(|| epoll::wait(&poller, spare_capacity(&mut events), None))?;
        let mut has_read = false;
        for key in events.drain(..).map(|event| event.data.u64()) {
            let Some(pipe) = pipes.get(&key) else { continue };
            match rustix::io::read(pipe, &mut discarded[..]) {
                Ok(1..) => has_read = true,
                Err(Errno::AGAIN) => {}
                _ => {
                    // Closing is not enough while a child of the daemon still has a copy.
                    let _ = epoll::delete(&poller, pipe);
                    pipes.remove(&key);
                }
            }
        }
        if has_read {
            std::thread::sleep(PAUSE);
        }
    }
    Ok(())
}
