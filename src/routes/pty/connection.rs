//! One WebSocket at a terminal. Reading and writing go on independently, so a client that is behind
//! with output can still type Ctrl-C.

use std::time::Duration;

use execd_actors::terminal::{Attachment, Event, EventReader, Role, ShellProcess, Terminal};
use execd_api::ErrorCode;
use execd_budget::Reservation;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{FutureExt, SinkExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::frames::{self, ClientRequest};
use crate::http::terminal_error_code;
use crate::http::websocket::Socket;

/// A viewer is dropped at this many attempts to write.
const MAX_VIOLATIONS: usize = 5;
const FRAGMENT_BYTES: usize = 64 << 10;
const MIN_PING_INTERVAL: Duration = Duration::from_millis(100);

/// How a connection ends.
enum CloseReason {
    /// The client has closed it, or vanished, or stalled.
    Gone,
    /// After these messages. Unless the last is a close frame, the client sees an abnormal closure.
    After(Vec<Message>),
}

fn close(code: u16, reason: &'static str) -> Message {
    Message::Close(Some(CloseFrame { code: code.into(), reason: reason.into() }))
}

/// `stall_timeout` bounds each write, and the time for which the client may send nothing, not even a pong.
pub async fn serve(
    socket: Socket,
    terminal: Terminal,
    role: Role,
    since: u64,
    replay_room: Reservation,
    stall_timeout: Duration,
) {
    let (mut sink, mut stream) = socket.split();
    let attached = terminal.attach(role, since).await;
    // The replay is charged at its true size from here on.
    drop(replay_room);
    let reason = match attached {
        Ok(Attachment { replay, shell, events, evicted }) => {
            let connected = frames::connected(terminal.id, shell.mode, role);
            let opening = replay.map(replay_fragments).into_iter().flatten().chain([connected]);
            let (reply, replies) = mpsc::channel(MAX_VIOLATIONS);
            tokio::select! {
                biased;
                () = evicted.cancelled() => CloseReason::After(vec![close(4001, "TAKEN_OVER")]),
                reason = receive(&mut stream, &shell, role, reply, stall_timeout) => reason,
                reason = send(&mut sink, opening, events, replies, stall_timeout) => reason.unwrap_or(CloseReason::Gone),
            }
        }
        Err(refusal) => {
            CloseReason::After(vec![frames::error(terminal_error_code(&refusal), &refusal.to_string())])
        }
    };
    // The event reader is dropped by now, so a client that sees the end can attach again at once.
    let _ = timeout(stall_timeout, shut_down(sink, stream, reason)).await;
}

/// One message in small fragments, since the socket's buffer never shrinks from the largest frame written.
/// The replay counts against the total on streams until its last fragment has gone.
fn replay_fragments(replay: Event) -> impl Iterator<Item = Message> {
    let mut rest = frames::event(&replay).into_data();
    let mut opcode = Data::Binary;
    let reservation = execd_budget::STREAMS.charge(rest.len() as u64);
    std::iter::from_fn(move || {
        let _held = &reservation;
        let fragment =
            Some(rest.split_to(rest.len().min(FRAGMENT_BYTES))).filter(|bytes| !bytes.is_empty())?;
        let opcode = OpCode::Data(std::mem::replace(&mut opcode, Data::Continue));
        Some(Message::Frame(Frame::message(fragment, opcode, rest.is_empty())))
    })
}

async fn shut_down(
    mut sink: SplitSink<Socket, Message>,
    stream: SplitStream<Socket>,
    reason: CloseReason,
) -> Option<()> {
    let CloseReason::After(messages) = reason else {
        // This answers the client's close frame, if it sent one.
        return sink.flush().now_or_never()?.ok();
    };
    for message in messages {
        sink.send(message).await.ok()?;
    }
    // Closing with unread input would reset the connection, and the client could lose its last messages.
    let mut connection = sink.reunite(stream).ok()?.into_inner();
    connection.shutdown().await.ok()?;
    tokio::io::copy(&mut connection, &mut tokio::io::sink()).await.ok().map(drop)
}

/// `Err` is an answer that ends the connection. It queues behind the others.
type Reply = Result<Message, Message>;

async fn receive(
    stream: &mut SplitStream<Socket>,
    shell: &ShellProcess,
    role: Role,
    replies: mpsc::Sender<Reply>,
    stall_timeout: Duration,
) -> CloseReason {
    let mut violations = 0;
    loop {
        // Buffered messages are ready at once, and a flood of them must not hold the thread.
        tokio::task::consume_budget().await;
        let message = match timeout(stall_timeout, stream.next()).await {
            Ok(Some(Ok(message))) if !message.is_close() => message,
            Ok(Some(Err(Error::Capacity(_)))) => {
                return CloseReason::After(vec![close(1009, "the message exceeds max_body_bytes")]);
            }
            Ok(Some(Err(Error::Io(error)))) if error.kind() == std::io::ErrorKind::OutOfMemory => {
                return CloseReason::After(vec![close(1013, "bodies_total_max_bytes is reached")]);
            }
            Ok(Some(Err(Error::Utf8(_)))) => {
                return CloseReason::After(vec![close(1007, "a text frame must be UTF-8")]);
            }
            _ => return CloseReason::Gone,
        };
        let Some(request) = frames::parse(&message) else { continue };
        let reply = match request {
            ClientRequest::Ping => Ok(frames::pong()),
            ClientRequest::Unknown => {
                Ok(frames::error(ErrorCode::InvalidFrame, "type must be stdin, resize, signal or ping"))
            }
            _ if role == Role::Viewer => {
                violations += 1;
                let error = frames::error(ErrorCode::ReadOnly, "a viewer cannot type, resize or signal");
                if violations < MAX_VIOLATIONS { Ok(error) } else { Err(error) }
            }
            request => {
                apply(shell, request).await;
                continue;
            }
        };
        let _ = replies.send(reply).await;
    }
}

async fn apply(shell: &ShellProcess, request: ClientRequest) {
    match request {
        ClientRequest::Stdin(bytes) => shell.write(bytes).await,
        ClientRequest::Resize(Some((columns, rows))) => shell.resize(columns, rows).await,
        ClientRequest::Signal(name) => shell.signal(&name).await,
        _ => {}
    }
}

/// `None` if a write fails or stalls.
async fn send(
    sink: &mut SplitSink<Socket, Message>,
    opening: impl Iterator<Item = Message>,
    mut events: EventReader,
    mut replies: mpsc::Receiver<Reply>,
    stall_timeout: Duration,
) -> Option<CloseReason> {
    for message in opening {
        timeout(stall_timeout, sink.send(message)).await.ok()?.ok()?;
    }
    let interval = (stall_timeout / 2).max(MIN_PING_INTERVAL);
    let mut pings = interval_at(Instant::now() + interval, interval);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let message = tokio::select! {
            Some(event) = events.next() => match (frames::event(&event), event) {
                (exit, Event::Exit(_)) => return Some(CloseReason::After(vec![exit, close(1000, "process exited")])),
                (error, Event::InputFailed(_)) => return Some(CloseReason::After(vec![error])),
                (output, _) => output,
            },
            Some(reply) = replies.recv() => match reply {
                Ok(message) => message,
                Err(last) => return Some(CloseReason::After(vec![last])),
            },
            _ = pings.tick() => Message::Ping(Default::default()),
        };
        timeout(stall_timeout, sink.send(message)).await.ok()?.ok()?;
    }
}
