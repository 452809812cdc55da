//! The daemon's end of the socket to a sandbox's init.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use execd_sys::Failure;
use execd_sys::fd::watch as watch_for;
use execd_sys::frames::{Incoming, Outgoing};
use execd_sys::process::Exit;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::protocol::{Reply, Request};

/// Init answers in milliseconds, unless a filesystem under it hangs.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const SEND_RETRY: Duration = Duration::from_millis(5);

/// A reply, and its fds unless the daemon had no room for them.
pub type Answer = (Reply, io::Result<Vec<OwnedFd>>);

struct Call {
    request: Request,
    fds: Vec<OwnedFd>,
    answer: oneshot::Sender<Answer>,
    exited: Option<watch::Sender<Option<Exit>>>,
}

/// Matches init's replies to their callers. Dropping it closes the socket, which ends init.
pub struct Rpc {
    /// Boxed, because the channel keeps room for 32 for as long as the sandbox lives.
    calls: mpsc::UnboundedSender<Box<Call>>,
    fatal: Arc<OnceLock<Failure>>,
}

/// The callers that wait for a reply or for an exit, by request id.
#[derive(Default)]
struct Replies {
    incoming: Incoming,
    waiting: HashMap<u64, oneshot::Sender<Answer>>,
    running: HashMap<u64, watch::Sender<Option<Exit>>>,
    fatal: Arc<OnceLock<Failure>>,
}

impl Replies {
    fn deliver(&mut self) -> io::Result<()> {
        while let Some((id, reply, fds)) = self.incoming.next_frame()? {
            if let Reply::Fatal(failure) = reply {
                tracing::error!(cause = failure.message, "a sandbox's init failed");
                let _ = self.fatal.set(failure);
            } else if matches!(reply, Reply::Exited(_) | Reply::Failed(_) | Reply::BadDirectory(_))
                && let (Some(exited), Reply::Exited(exit)) = (self.running.remove(&id), &reply)
            {
                exited.send_replace(Some(*exit));
            } else if let Some(answer) = self.waiting.remove(&id) {
                let _ = answer.send((reply, fds));
            }
        }
        Ok(())
    }
}

impl Rpc {
    /// The task ends when the socket closes.
    pub fn new(socket: UnixStream) -> io::Result<(Self, JoinHandle<io::Result<()>>)> {
        socket.set_nonblocking(true)?;
        // Watching for writability all the time would wake the daemon whenever init reads.
        let socket = watch_for(socket.into(), Interest::READABLE)?;
        let (calls, queue) = mpsc::unbounded_channel();
        let mut replies = Replies::default();
        let rpc = Self { calls, fatal: replies.fatal.clone() };
        // `replies` outlives the queue, so a caller that hears of the end also finds `is_open` false.
        Ok((rpc, tokio::spawn(async move { Self::relay(socket, queue, &mut replies).await })))
    }

    /// Why init exited, if it said.
    pub fn fatal(&self) -> Option<&Failure> {
        self.fatal.get()
    }

    pub fn is_open(&self) -> bool {
        !self.calls.is_closed()
    }

    pub async fn call(
        &self,
        request: Request,
        fds: Vec<OwnedFd>,
        exited: Option<watch::Sender<Option<Exit>>>,
    ) -> io::Result<Answer> {
        match self.exchange(request, fds, exited).await? {
            (Reply::Failed(failure), _) => Err(failure.into()),
            answer => Ok(answer),
        }
    }

    /// Sends `request` at once, whether or not its answer is awaited.
    pub fn send(&self, request: Request) -> oneshot::Receiver<Answer> {
        let (answer, answered) = oneshot::channel();
        let _ = self.calls.send(Box::new(Call { request, fds: Vec::new(), answer, exited: None }));
        answered
    }

    /// As `call`, but an error means that init gave no reply.
    pub async fn exchange(
        &self,
        request: Request,
        fds: Vec<OwnedFd>,
        exited: Option<watch::Sender<Option<Exit>>>,
    ) -> io::Result<Answer> {
        let (answer, answered) = oneshot::channel();
        let _ = self.calls.send(Box::new(Call { request, fds, answer, exited }));
        match timeout(ANSWER_TIMEOUT, answered).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(_)) => Err(match self.fatal() {
                Some(failure) => failure.clone().into(),
                None => io::Error::new(io::ErrorKind::BrokenPipe, "the sandbox has ended"),
            }),
            Err(_) => Err(io::Error::new(io::ErrorKind::TimedOut, "the sandbox does not answer")),
        }
    }

    async fn relay(
        socket: AsyncFd<OwnedFd>,
        mut queue: mpsc::UnboundedReceiver<Box<Call>>,
        replies: &mut Replies,
    ) -> io::Result<()> {
        let mut outgoing: Option<Outgoing> = None;
        let mut last_id = 0;
        loop {
            let sending = outgoing.is_some();
            tokio::select! {
                call = queue.recv(), if !sending => {
                    let Some(Call { request, fds, answer, exited }) = call.map(|call| *call) else { return Ok(()) };
                    last_id += 1;
                    match Outgoing::new(last_id, &request, fds) {
                        Ok(frame) => {
                            outgoing = Some(frame);
                            replies.waiting.insert(last_id, answer);
                            replies.running.extend(exited.map(|exited| (last_id, exited)));
                        }
                        Err(error) => {
                            let _ = answer.send((Reply::Failed((&error).into()), Ok(Vec::new())));
                            // Init never hears of this attach, so it would start a queued program without the mounts.
                            if matches!(request, Request::Attach(_)) {
                                return Err(error);
                            }
                        }
                    }
                }
                sent = send(outgoing.as_mut(), &socket), if sending => {
                    if sent.is_err() {
                        // Init may have said why it is gone.
                        while replies.incoming.fill(&socket).unwrap_or(false) {}
                        return replies.deliver().and(sent);
                    }
                    outgoing = None;
                }
                open = socket.async_io(Interest::READABLE, |socket| replies.incoming.fill(socket)) => {
                    if !open? {
                        return Ok(());
                    }
                    replies.deliver()?;
                }
            }
        }
    }
}

/// This is cancel safe.
async fn send(frame: Option<&mut Outgoing>, socket: &AsyncFd<OwnedFd>) -> io::Result<()> {
    let Some(frame) = frame else { return Ok(()) };
    loop {
        match frame.send(socket) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            sent => return sent,
        }
        match socket.get_ref().try_clone().and_then(|socket| watch_for(socket, Interest::WRITABLE)) {
            Ok(room) => return room.async_io(Interest::WRITABLE, |socket| frame.send(socket)).await,
            // With no fd to spare there is no event to wait for, and giving up would end the sandbox.
            Err(_) => sleep(SEND_RETRY).await,
        }
    }
}
