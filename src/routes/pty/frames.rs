//! The messages of a terminal's WebSocket.

use execd_actors::terminal::{Event, Mode, Role, StdStream};
use execd_api::ErrorCode;
use execd_api::terminal::{ClientMessage, RECORDED, STDERR, STDIN, STDOUT, ServerMessage, ServerMessageType};
use tokio_tungstenite::tungstenite::Message;
use uuid::Uuid;

pub enum ClientRequest {
    Stdin(Vec<u8>),
    /// Columns and rows, if both are possible.
    Resize(Option<(u16, u16)>),
    Signal(String),
    Ping,
    Unknown,
}

/// `None` for a message that is to be ignored.
pub fn parse(message: &Message) -> Option<ClientRequest> {
    let fields: ClientMessage = match message {
        Message::Binary(bytes) => return Some(ClientRequest::Stdin(bytes.strip_prefix(&[STDIN])?.to_vec())),
        Message::Text(text) => serde_json::from_str(text).ok()?,
        _ => return None,
    };
    let extent = |count: Option<i64>| u16::try_from(count?).ok().filter(|count| *count > 0);
    Some(match fields.r#type.as_deref() {
        Some("stdin") => ClientRequest::Stdin(fields.data.unwrap_or_default().into()),
        Some("resize") => ClientRequest::Resize(extent(fields.cols).zip(extent(fields.rows))),
        Some("signal") => ClientRequest::Signal(fields.signal.unwrap_or_default()),
        Some("ping") => ClientRequest::Ping,
        _ => ClientRequest::Unknown,
    })
}

fn text(r#type: ServerMessageType, fields: ServerMessage) -> Message {
    Message::text(serde_json::to_string(&ServerMessage { r#type, ..fields }).expect("it is plain data"))
}

pub fn connected(id: Uuid, mode: Mode, role: Role) -> Message {
    let fields = ServerMessage {
        session_id: Some(id),
        mode: Some(if mode == Mode::Pty { "pty" } else { "pipe" }.into()),
        role: Some(if role == Role::Viewer { "viewer" } else { "holder" }.into()),
        ..ServerMessage::default()
    };
    text(ServerMessageType::Connected, fields)
}

pub fn pong() -> Message {
    text(ServerMessageType::Pong, ServerMessage::default())
}

pub fn error(code: ErrorCode, message: &str) -> Message {
    let fields = ServerMessage { code: Some(code), error: Some(message.into()), ..ServerMessage::default() };
    text(ServerMessageType::Error, fields)
}

pub fn event(event: &Event) -> Message {
    match event {
        Event::Output(StdStream::Stdout, bytes) => Message::binary([&[STDOUT], &bytes[..]].concat()),
        Event::Output(StdStream::Stderr, bytes) => Message::binary([&[STDERR], &bytes[..]].concat()),
        Event::Recorded { offset, bytes } => {
            Message::binary([&[RECORDED], &offset.to_be_bytes()[..], bytes].concat())
        }
        Event::InputFailed(message) => error(ErrorCode::StdinWriteFailed, message),
        Event::Exit(code) => text(
            ServerMessageType::Exit,
            ServerMessage { exit_code: Some(*code), ..ServerMessage::default() },
        ),
    }
}
