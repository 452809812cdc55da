//! Moves one direction of a connection. It holds a buffer or a pipe only while bytes are under way.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use execd_budget::{Reservation, STREAMS};
use rustix::net::{Shutdown, shutdown};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::task::consume_budget;
use tokio::time::timeout;

const BUFFER_BYTES: usize = 16 << 10;
const PIPE_BYTES: usize = 256 << 10;
/// How long a transfer may pause before its pipe is given up.
const PIPE_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// The connection failed or was refused, so both of its ends are to be reset.
pub struct Broken;

impl From<io::Error> for Broken {
    fn from(_: io::Error) -> Self {
        Self
    }
}

/// Sees each chunk before it is passed on.
pub trait Check: Send {
    fn check(&mut self, bytes: &[u8]) -> Result<(), Broken>;

    /// Whether it has no need to see the rest.
    fn is_done(&self) -> bool;
}

/// Passes on all that `source` sends, and then its end. That `sink` takes no more is no error, since what
/// it has sent in the other direction must still be delivered.
pub async fn pump(
    source: &TcpStream,
    sink: &TcpStream,
    mut check: Option<&mut dyn Check>,
) -> Result<(), Broken> {
    loop {
        // Waiting for readiness never yields while there is data, and other sessions need their turn.
        consume_budget().await;
        source.readable().await?;
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        match source.try_read_buf(&mut buffer) {
            Ok(0) => {
                let _ = shutdown(sink, Shutdown::Write);
                return Ok(());
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            read => read?,
        };
        check.as_mut().map_or(Ok(()), |check| check.check(&buffer))?;
        let is_bulk = buffer.len() >= BUFFER_BYTES && check.as_ref().is_none_or(|check| check.is_done());
        if write_all(sink, buffer).await.is_err() {
            return Ok(());
        }
        if let Some(pipe) = is_bulk.then(Pipe::open).flatten()
            && !pipe.pump(source, sink).await?
        {
            return Ok(());
        }
    }
}

async fn write_all(sink: &TcpStream, buffer: Vec<u8>) -> io::Result<()> {
    let _charge = STREAMS.charge(BUFFER_BYTES as u64);
    let mut rest = &buffer[..];
    while !rest.is_empty() {
        sink.writable().await?;
        match sink.try_write(rest) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            written => rest = &rest[written?..],
        }
    }
    Ok(())
}

/// Lets the kernel pass pages from one socket to the other without copying them.
struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
    _charge: Reservation,
}

impl Pipe {
    /// Pipes only add speed, so all of them together get a small part of the budget. That also keeps
    /// them below the kernel's limit on a user's pipe pages.
    fn open() -> Option<Self> {
        const MAX_TOTAL_BYTES: u64 = 16 << 20;
        let charge = STREAMS.reserve_if_below(PIPE_BYTES as u64, MAX_TOTAL_BYTES.min(STREAMS.limit() / 8))?;
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let _ = fcntl_setpipe_size(&writer, PIPE_BYTES);
        Some(Self { reader, writer, _charge: charge })
    }

    /// Goes on until `source` pauses or ends. Returns whether `sink` takes more.
    async fn pump(self, source: &TcpStream, sink: &TcpStream) -> io::Result<bool> {
        let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
        loop {
            // The pipe is empty here, so only the socket can be what would block.
            let fill = || Ok(splice(source, None, &self.writer, None, PIPE_BYTES, flags)?);
            let mut left = match timeout(PIPE_IDLE_TIMEOUT, source.async_io(Interest::READABLE, fill)).await {
                Ok(Ok(0)) | Err(_) => return Ok(true),
                Ok(filled) => filled?,
            };
            while left > 0 {
                let drain = || Ok(splice(&self.reader, None, sink, None, left, flags)?);
                match sink.async_io(Interest::WRITABLE, drain).await {
                    Ok(drained) => left -= drained,
                    Err(_) => return Ok(false),
                }
            }
        }
    }
}
