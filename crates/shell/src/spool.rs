//! The files and FIFOs that the daemon shares with one shell.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use execd_sys::is_out_of_fds;
use execd_sys::process::SubordinateIds;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, chmodat, fchmod, mkdirat, mknodat, openat, unlinkat};
use tokio::net::unix::pipe;

use crate::blocking::in_memory;
use crate::driver::SAVED_STATE_END;
use crate::executor::ShellExecutor;
use crate::output::Reader;
use crate::saved_state::SavedState;

/// A larger shell state lives on in its shell, but is not saved.
const MAX_SAVED_STATE_BYTES: u64 = 16 << 20;
/// No event says when the daemon has a free fd again.
const OPEN_RETRY: Duration = Duration::from_millis(20);
/// How long the session's other work may have to wait for that.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// The size of a text whose write has not finished.
const UNKNOWN_SIZE: usize = usize::MAX;
/// These modes give access to whichever user the shell runs as.
const READABLE: Mode = Mode::from_raw_mode(0o644);
const WRITABLE: Mode = Mode::from_raw_mode(0o666);
const SEARCHABLE: Mode = Mode::from_raw_mode(0o555);

/// The name of the empty directory in which a shell waits while its own is missing.
pub const PLACEHOLDER: &str = "missing-directory";

#[derive(Clone, Copy, PartialEq)]
pub enum Text {
    Start,
    Save,
    Job,
    Stdin,
}

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Indexed by `Text` and by `Stream`.
const TEXT_EXTENSIONS: [&str; 4] = ["start", "save", "job", "in"];
const STREAM_EXTENSIONS: [&str; 2] = ["out", "err"];

/// Its files are named `<serial>.<extension>`, and are removed when it is dropped.
pub struct ShellFiles<E: ShellExecutor> {
    executor: Arc<E>,
    serial: u64,
    /// At least the size of each text that has been written.
    sizes: [Option<usize>; 4],
    /// For each FIFO that has been made, whether it has neither a reader nor a writer.
    unused: [Option<Arc<AtomicBool>>; 2],
}

impl<E: ShellExecutor> ShellFiles<E> {
    pub fn new(executor: Arc<E>, serial: u64) -> Self {
        Self { executor, serial, sizes: Default::default(), unused: Default::default() }
    }

    fn name(&self, extension: &str) -> String {
        format!("{}.{extension}", self.serial)
    }

    fn inbound(&self) -> io::Result<Arc<OwnedFd>> {
        self.executor.inbound().handle.get()
    }

    pub fn has_written(&self, text: Text) -> bool {
        self.sizes[text as usize].is_some_and(|size| size != UNKNOWN_SIZE)
    }

    pub async fn write(&mut self, text: Text, content: impl Into<Vec<u8>>) -> io::Result<()> {
        let name = self.name(TEXT_EXTENSIONS[text as usize]);
        let content = content.into();
        let inbound = self.inbound()?;
        let mut old_size = self.sizes[text as usize].replace(UNKNOWN_SIZE);
        // A process from an earlier run may still be reading the old input.
        if old_size.take_if(|_| text == Text::Stdin).is_some() {
            self.remove(&name);
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let mut file = File::from(openat(inbound, name, flags, READABLE)?);
        if matches!(old_size, None | Some(UNKNOWN_SIZE)) {
            fchmod(&file, READABLE)?;
        }
        let size = content.len();
        // Writing over the old text saves freeing its page and taking another.
        let write = move || {
            file.write_all(&content)?;
            if old_size > Some(size) { file.set_len(size as u64) } else { Ok(()) }
        };
        in_memory(size as u64, write).await?;
        self.sizes[text as usize] = Some(size);
        Ok(())
    }

    /// Puts a new FIFO in place of any that there is.
    pub fn make_fifo(&mut self, stream: Stream) -> io::Result<()> {
        let name = self.name(STREAM_EXTENSIONS[stream as usize]);
        self.remove(&name);
        mknodat(self.inbound()?, &name, FileType::Fifo, Mode::RUSR, 0)?;
        self.unused[stream as usize] = Some(Arc::new(true.into()));
        Ok(())
    }

    /// A FIFO that nothing from an earlier run holds.
    pub fn fifo(&mut self, stream: Stream) -> io::Result<Reader> {
        let name = self.name(STREAM_EXTENSIONS[stream as usize]);
        let inbound = self.inbound()?;
        let open = || {
            let fifo = openat(&inbound, &name, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
            // Every time, since a run on the host may have changed the mode.
            fchmod(&fifo, WRITABLE)?;
            pipe::Receiver::from_owned_fd_unchecked(fifo)
        };
        let earlier = &self.unused[stream as usize];
        let pipe = match earlier.as_ref().filter(|unused| unused.load(Ordering::Acquire)).map(|_| open()) {
            Some(Ok(pipe)) => pipe,
            _ => {
                self.make_fifo(stream)?;
                open().inspect_err(|_| self.remove(&name))?
            }
        };
        let unused = self.unused[stream as usize].insert(Arc::default()).clone();
        Ok(Reader::new(pipe, Some(unused)))
    }

    /// Adds a line of the daemon's own to the output of the latest run, if that is still being read.
    pub fn print(&self, line: &str) {
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let name = self.name(STREAM_EXTENSIONS[Stream::Stdout as usize]);
        if let Ok(Ok(fifo)) = self.inbound().map(|inbound| openat(inbound, name, flags, Mode::empty())) {
            let _ = rustix::io::write(fifo, line.as_bytes());
        }
    }

    /// All the shells of a session share it, so it may exist already.
    pub fn make_placeholder(&self) {
        if let Ok(inbound) = self.inbound()
            && mkdirat(&inbound, PLACEHOLDER, SEARCHABLE).is_ok()
        {
            let _ = chmodat(inbound, PLACEHOLDER, SEARCHABLE, AtFlags::empty());
        }
    }

    fn remove(&self, name: &str) {
        let _ = self.inbound().map(|inbound| unlinkat(inbound, name, AtFlags::empty()));
    }

    /// Opens the file in which the shell has saved its state, and takes its name away.
    fn take_state_file(&self) -> io::Result<File> {
        let outbound = self.executor.outbound().handle.get()?;
        let name = self.serial.to_string();
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = || openat(&outbound, &name, flags, Mode::empty()).map_err(io::Error::from);
        let opened = match open() {
            // The umask of a container's user can shut out a daemon without root.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                SubordinateIds::with_access(open)
            }
            opened => opened,
        };
        if !opened.as_ref().is_err_and(is_out_of_fds) {
            let _ = unlinkat(&outbound, &name, AtFlags::empty());
        }
        opened.map(File::from)
    }

    /// The state that the shell has saved since the last call, if it is whole.
    pub async fn take_saved_state(&self, previous: Option<SavedState>) -> Option<SavedState> {
        let began = Instant::now();
        let file = loop {
            match self.take_state_file() {
                // Giving up would lose the run's changes to the state as soon as the shell is replaced.
                Err(error) if is_out_of_fds(&error) && began.elapsed() < OPEN_TIMEOUT => {
                    tokio::time::sleep(OPEN_RETRY).await
                }
                opened => break opened.ok()?,
            }
        };
        let size =
            file.metadata().ok().filter(|meta| meta.is_file() && meta.len() <= MAX_SAVED_STATE_BYTES)?.len();
        let read = move || {
            let mut bytes = Vec::with_capacity(size.try_into().unwrap_or(0));
            file.take(size).read_to_end(&mut bytes)?;
            Ok(bytes
                .ends_with(SAVED_STATE_END.as_bytes())
                .then(|| SavedState::new(&bytes, previous.as_ref())))
        };
        in_memory(size, read).await.ok()?
    }
}

impl<E: ShellExecutor> Drop for ShellFiles<E> {
    fn drop(&mut self) {
        let texts = TEXT_EXTENSIONS.iter().zip(self.sizes.map(|size| size.is_some()));
        let streams = STREAM_EXTENSIONS.iter().zip(self.unused.iter().map(Option::is_some));
        for (extension, _) in texts.chain(streams).filter(|(_, exists)| *exists) {
            self.remove(&self.name(extension));
        }
        if self.has_written(Text::Save)
            && let Ok(outbound) = self.executor.outbound().handle.get()
        {
            let _ = unlinkat(outbound, self.serial.to_string(), AtFlags::empty());
        }
    }
}
