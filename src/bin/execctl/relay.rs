//! Joins this process's standard streams and signals to a terminal's WebSocket.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail};
use execd_api::terminal::{ClientMessage, RECORDED, STDERR, STDIN, STDOUT, ServerMessage, ServerMessageType};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read, retry_on_intr};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use signal_hook::low_level::signal_name;
use tungstenite::{Error, Message, WebSocket};

use crate::READER_LEFT;
use crate::stream::Stream;

const FORWARDED: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
const CHUNK_BYTES: usize = 64 << 10;
/// What a shell reports after SIGKILL, the one signal that the remote shell does not survive.
const KILLED: u8 = 137;

pub enum StdioMode {
    /// The local terminal is put in raw mode, and the remote one does line editing and signals.
    Terminal,
    Pipes {
        /// A FIFO that the session sees too. The WebSocket has no way to end the input.
        input: PathBuf,
        /// Keeps our standard output free for JSON.
        all_to_stderr: bool,
    },
}

/// Columns and rows.
pub fn window() -> Option<(u16, u16)> {
    let size = tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0)?;
    Some((size.ws_col, size.ws_row))
}

/// Returns the remote shell's exit code.
pub fn run(socket: WebSocket<Stream>, mode: StdioMode) -> Result<u8> {
    socket.get_ref().socket.set_nonblocking(true)?;
    let mut signals = Signals::catch()?;
    let mut relay = Relay { socket, takes_keys: false, all_to_stderr: false, reader_left: false };
    match mode {
        StdioMode::Terminal => {
            let _raw = RawMode::enter()?;
            relay.takes_keys = true;
            relay.pass_signal(SIGWINCH)?;
            relay.serve(&mut signals)
        }
        StdioMode::Pipes { input, all_to_stderr } => {
            let (_running, stop) = UnixStream::pair()?;
            std::thread::spawn(move || copy_stdin(input, stop));
            relay.all_to_stderr = all_to_stderr;
            relay.serve(&mut signals)
        }
    }
}

/// Copies standard input until `stop` closes. It never waits in a read, which could take the
/// answer to a later question.
fn copy_stdin(fifo: PathBuf, stop: UnixStream) -> io::Result<()> {
    let mut fifo = File::options().write(true).open(fifo)?;
    let stdin = io::stdin();
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        let mut ready = [PollFd::new(&stdin, PollFlags::IN), PollFd::new(&stop, PollFlags::IN)];
        retry_on_intr(|| poll(&mut ready, None))?;
        if !ready[1].revents().is_empty() {
            return Ok(());
        }
        match retry_on_intr(|| read(&stdin, &mut chunk))? {
            0 => return Ok(()),
            length => fifo.write_all(&chunk[..length])?,
        }
    }
}

struct Relay {
    socket: WebSocket<Stream>,
    takes_keys: bool,
    all_to_stderr: bool,
    reader_left: bool,
}

impl Relay {
    fn serve(&mut self, signals: &mut Signals) -> Result<u8> {
        let stdin = io::stdin();
        loop {
            // One message a turn, so that a flood of output cannot hold up Ctrl-C.
            let message = unless_blocked(self.socket.read())?;
            let timeout = message.is_some().then(Default::default);
            if let Some(code) = message.map(|message| self.receive(message)).transpose()?.flatten() {
                return Ok(if self.reader_left { READER_LEFT } else { code });
            }
            // If this fails, the reads still bring what the daemon said before it left.
            let is_behind = matches!(unless_blocked(self.socket.flush()), Ok(None));
            let room = if is_behind { PollFlags::OUT } else { PollFlags::empty() };
            let mut ready = [
                PollFd::new(&self.socket.get_ref().socket, PollFlags::IN | room),
                PollFd::new(signals.delivery.get_read(), PollFlags::IN),
                PollFd::new(&stdin, PollFlags::IN),
            ];
            let watched = if self.takes_keys && !is_behind { 3 } else { 2 };
            retry_on_intr(|| poll(&mut ready[..watched], timeout.as_ref()))?;
            let [_, has_signals, has_keys] = ready.map(|fd| !fd.revents().is_empty());
            if has_signals {
                signals.delivery.pending().try_for_each(|signal| self.pass_signal(signal))?;
            }
            if has_keys {
                self.pass_keys()?;
            }
        }
    }

    /// Returns the exit code, if that is what came.
    fn receive(&mut self, message: Message) -> Result<Option<u8>> {
        match message {
            Message::Binary(frame) => match &frame[..] {
                [STDOUT, bytes @ ..] | [RECORDED, _, _, _, _, _, _, _, _, bytes @ ..] => {
                    self.write(bytes, false)?
                }
                [STDERR, bytes @ ..] => self.write(bytes, true)?,
                _ => {}
            },
            Message::Text(frame) => {
                let frame: ServerMessage = serde_json::from_str(&frame)?;
                match frame.r#type {
                    ServerMessageType::Exit => {
                        let code = frame.exit_code.and_then(|code| code.try_into().ok());
                        return Ok(Some(code.unwrap_or(KILLED)));
                    }
                    ServerMessageType::Error => bail!("{}", frame.error.unwrap_or_default()),
                    _ => {}
                }
            }
            Message::Close(Some(close)) => bail!("the daemon closed the terminal: {}", close.reason),
            _ => {}
        }
        Ok(None)
    }

    fn write(&mut self, bytes: &[u8], is_stderr: bool) -> Result<()> {
        let written = if is_stderr || self.all_to_stderr {
            io::stderr().write_all(bytes)
        } else {
            io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                // The protocol has no SIGPIPE.
                let knew = std::mem::replace(&mut self.reader_left, true);
                if knew { Ok(()) } else { self.pass_signal(SIGTERM) }
            }
            written => written.context("cannot pass the command's output on"),
        }
    }

    fn pass_keys(&mut self) -> Result<()> {
        // The first byte marks the frame as input.
        let mut frame = [STDIN; 4096];
        match read(io::stdin(), &mut frame[1..]) {
            Err(Errno::INTR | Errno::AGAIN) => Ok(()),
            Ok(length @ 1..) => self.send(Message::binary(frame[..=length].to_vec())),
            _ => {
                self.takes_keys = false;
                self.pass_signal(SIGHUP)
            }
        }
    }

    fn pass_signal(&mut self, signal: i32) -> Result<()> {
        let message = |kind: &str| ClientMessage { r#type: Some(kind.into()), ..ClientMessage::default() };
        let frame = match (signal, window()) {
            (SIGWINCH, None) => return Ok(()),
            (SIGWINCH, Some((columns, rows))) => {
                ClientMessage { cols: Some(columns.into()), rows: Some(rows.into()), ..message("resize") }
            }
            _ => ClientMessage { signal: signal_name(signal).map(Into::into), ..message("signal") },
        };
        self.send(Message::text(serde_json::to_string(&frame)?))?;
        // An interactive shell ignores SIGTERM, and would hold us for ever. It obeys a hang-up.
        if signal == SIGTERM && self.takes_keys { self.pass_signal(SIGHUP) } else { Ok(()) }
    }

    /// Queues `message`. The next turn flushes it.
    fn send(&mut self, message: Message) -> Result<()> {
        unless_blocked(self.socket.write(message)).map(drop)
    }
}

fn unless_blocked<T>(outcome: Result<T, Error>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some).map_err(|error| anyhow::anyhow!("the daemon hung up: {error}")),
    }
}

/// Catches the signals that belong to the command. Once it is dropped, they end this process again.
struct Signals {
    delivery: SignalDelivery<UnixStream, SignalOnly>,
    are_fatal: Arc<AtomicBool>,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let are_fatal = Arc::<AtomicBool>::default();
        let (reader, writer) = UnixStream::pair()?;
        for signal in FORWARDED {
            signal_hook::flag::register_conditional_default(signal, are_fatal.clone())?;
        }
        let caught = FORWARDED.into_iter().chain([SIGWINCH]);
        Ok(Self { delivery: SignalDelivery::with_pipe(reader, writer, SignalOnly, caught)?, are_fatal })
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.are_fatal.store(true, Ordering::SeqCst);
    }
}

/// Holds the modes to restore.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
