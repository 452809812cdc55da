//! The daemon's ends of a shell's standard streams: a pseudo-terminal, or three pipes.

use std::io;
use std::os::fd::OwnedFd;

use execd_shell::log::StdStream;
use execd_sys::IoContext;
use execd_sys::fd::watch;
use execd_sys::process::{Executor, terminal};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio, read, write};
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub const CHUNK_BYTES: usize = 32 << 10;
/// A terminal gives at most 4 KiB at once. A read of well under that has emptied it.
const SHORT_READ_BYTES: usize = 1024;
/// The most that a pipe holds. It ends the last read even if a background job goes on writing.
const LEFTOVER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Pty,
    Pipe,
}

pub struct Streams {
    input: OwnedFd,
    stdout: AsyncFd<OwnedFd>,
    stderr: Option<AsyncFd<OwnedFd>>,
    /// Held open, so that the master does not hang up while a program has closed its own copies.
    slave: Option<OwnedFd>,
}

impl Streams {
    /// Also returns the shell's ends. `executor` is the one that will start it.
    pub fn open(mode: Mode, executor: &dyn Executor) -> io::Result<(Self, [OwnedFd; 3])> {
        let watch = |fd| watch(fd, Interest::READABLE);
        if mode == Mode::Pty {
            let (master, slave) = executor.open_pty()?;
            let theirs = [slave.try_clone()?, slave.try_clone()?, slave.try_clone()?];
            let ours =
                Self { input: master.try_clone()?, stdout: watch(master)?, stderr: None, slave: Some(slave) };
            return Ok((ours, theirs));
        }
        let pipe = || pipe_with(PipeFlags::CLOEXEC).context("make a pipe");
        let (their_input, input) = pipe()?;
        let (stdout, their_stdout) = pipe()?;
        let (stderr, their_stderr) = pipe()?;
        [&input, &stdout, &stderr].into_iter().try_for_each(|fd| ioctl_fionbio(fd, true))?;
        let ours = Self { input, stdout: watch(stdout)?, stderr: Some(watch(stderr)?), slave: None };
        Ok((ours, [their_input, their_stdout, their_stderr]))
    }

    /// Pipes have no size.
    pub fn resize(&self, columns: u16, rows: u16) {
        if let Some(slave) = &self.slave {
            let _ = terminal::resize(slave, columns, rows);
        }
    }

    pub async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match write(&self.input, bytes) {
                Ok(written) => bytes = &bytes[written..],
                // Watched only when full: otherwise every key that the shell reads would wake the daemon.
                Err(Errno::AGAIN) => {
                    let _ = watch(self.input.try_clone()?, Interest::WRITABLE)?.writable().await?;
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// The next chunk. At the end of the output this waits for ever. It is cancel safe.
    pub async fn read(&self) -> (StdStream, Vec<u8>) {
        tokio::select! {
            bytes = next_chunk(Some(&self.stdout)) => (StdStream::Stdout, bytes),
            bytes = next_chunk(self.stderr.as_ref()) => (StdStream::Stderr, bytes),
        }
    }

    /// What has been written up to now, in chunks.
    pub fn leftovers(&self) -> Vec<(StdStream, Vec<u8>)> {
        let mut chunks = Vec::new();
        for (stream, fd) in
            [(StdStream::Stdout, Some(&self.stdout)), (StdStream::Stderr, self.stderr.as_ref())]
        {
            let Some(fd) = fd else { continue };
            let mut bytes = Vec::with_capacity(LEFTOVER_BYTES);
            while bytes.len() < LEFTOVER_BYTES && matches!(read(fd, spare_capacity(&mut bytes)), Ok(1..)) {}
            chunks.extend(bytes.chunks(CHUNK_BYTES).map(|chunk| (stream, chunk.to_vec())));
        }
        chunks
    }
}

async fn next_chunk(fd: Option<&AsyncFd<OwnedFd>>) -> Vec<u8> {
    while let Some(fd) = fd
        && let Ok(mut ready) = fd.readable().await
    {
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        let last_read = loop {
            match read(fd, spare_capacity(&mut bytes)) {
                Ok(SHORT_READ_BYTES..) if bytes.len() == CHUNK_BYTES => return bytes,
                Ok(SHORT_READ_BYTES..) => {}
                last_read => break last_read,
            }
        };
        // A short read that filled the chunk may have left more behind.
        if bytes.len() < CHUNK_BYTES {
            ready.clear_ready();
        }
        match last_read {
            _ if !bytes.is_empty() => return bytes,
            Err(Errno::AGAIN) => {}
            _ => break,
        }
    }
    std::future::pending().await
}
