//! The files and FIFOs that the daemon shares with one shell.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, fchmod, mknodat, openat, unlinkat};
use tokio::net::unix::pipe;

use super::Venue;
use super::script::SNAPSHOT_END;
use crate::blocking::in_memory;

/// A larger shell state lives on in its shell, but is not saved.
const MAX_SNAPSHOT_BYTES: u64 = 16 << 20;

/// A script that recreates a shell's directory, variables, functions and options.
pub type Snapshot = Arc<[u8]>;

/// Its files are named `<serial>.<extension>`, and are removed when it is dropped.
pub struct ShellFiles<V: Venue> {
    pub sandbox: Arc<V>,
    pub serial: u64,
}

impl<V: Venue> ShellFiles<V> {
    fn name(&self, extension: &str) -> String {
        format!("{}.{extension}", self.serial)
    }

    fn inbound(&self) -> &OwnedFd {
        &self.sandbox.inbound().handle
    }

    pub async fn write(&self, extension: &str, content: impl Into<Vec<u8>>) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
        let mut file = File::from(openat(self.inbound(), self.name(extension), flags, Mode::RUSR)?);
        fchmod(&file, Mode::from_raw_mode(0o644))?;
        let content = content.into();
        in_memory(content.len() as u64, move || file.write_all(&content)).await
    }

    /// A new FIFO under this name. Whoever holds the old one cannot write to it.
    pub fn fifo(&self, extension: &str) -> io::Result<pipe::Receiver> {
        self.remove(extension);
        mknodat(self.inbound(), self.name(extension), FileType::Fifo, Mode::RUSR, 0)?;
        let fifo =
            openat(self.inbound(), self.name(extension), OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        fchmod(&fifo, Mode::from_raw_mode(0o666))?;
        pipe::Receiver::from_owned_fd_unchecked(fifo)
    }

    pub fn remove(&self, extension: &str) {
        let _ = unlinkat(self.inbound(), self.name(extension), AtFlags::empty());
    }

    /// The snapshot that the shell has written since the last call, if it is whole.
    pub async fn take_snapshot(&self) -> Option<Snapshot> {
        let (outbound, name) = (&self.sandbox.outbound().handle, self.serial.to_string());
        let opened =
            openat(outbound, &name, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        let _ = unlinkat(outbound, &name, AtFlags::empty());
        let file = File::from(opened.ok()?);
        let size =
            file.metadata().ok().filter(|meta| meta.is_file() && meta.len() <= MAX_SNAPSHOT_BYTES)?.len();
        let read = move || {
            let mut bytes = Vec::with_capacity(size.try_into().unwrap_or(0));
            file.take(size).read_to_end(&mut bytes).map(|_| bytes)
        };
        in_memory(size, read)
            .await
            .ok()
            .filter(|bytes| bytes.ends_with(SNAPSHOT_END.as_bytes()))
            .map(Into::into)
    }
}

impl<V: Venue> Drop for ShellFiles<V> {
    fn drop(&mut self) {
        ["start", "next", "save", "job", "in", "out", "err"]
            .iter()
            .for_each(|extension| self.remove(extension));
        let _ = unlinkat(&self.sandbox.outbound().handle, self.serial.to_string(), AtFlags::empty());
    }
}
