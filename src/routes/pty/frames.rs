//! The messages of a terminal's WebSocket.

use execd_actors::terminal::{Channel, Event, Mode, Role};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;
use uuid::Uuid;

/// The first byte of a binary frame.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const RECORDED: u8 = 3;

pub enum Request {
    Stdin(Vec<u8>),
    /// Columns and rows, if both are possible.
    Resize(Option<(u16, u16)>),
    Signal(String),
    Ping,
    Unknown,
}

#[derive(Deserialize)]
struct Fields {
    r#type: Option<String>,
    data: Option<String>,
    cols: Option<i64>,
    rows: Option<i64>,
    signal: Option<String>,
}

/// `None` for a message that is to be ignored.
pub fn parse(message: &Message) -> Option<Request> {
    let fields: Fields = match message {
        Message::Binary(bytes) => return Some(Request::Stdin(bytes.strip_prefix(&[STDIN])?.to_vec())),
        Message::Text(text) => serde_json::from_str(text).ok()?,
        _ => return None,
    };
    let extent = |count: Option<i64>| u16::try_from(count?).ok().filter(|count| *count > 0);
    Some(match fields.r#type.as_deref() {
        Some("stdin") => Request::Stdin(fields.data.unwrap_or_default().into()),
        Some("resize") => Request::Resize(extent(fields.cols).zip(extent(fields.rows))),
        Some("signal") => Request::Signal(fields.signal.unwrap_or_default()),
        Some("ping") => Request::Ping,
        _ => Request::Unknown,
    })
}

fn text(value: Value) -> Message {
    Message::text(value.to_string())
}

pub fn connected(id: Uuid, mode: Mode, role: Role) -> Message {
    let role = if role == Role::Viewer { "viewer" } else { "holder" };
    text(json!({ "type": "connected", "session_id": id, "mode": mode, "role": role }))
}

pub fn pong() -> Message {
    text(json!({ "type": "pong" }))
}

pub fn error(code: &str, message: &str) -> Message {
    text(json!({ "type": "error", "code": code, "error": message }))
}

pub fn event(event: &Event) -> Message {
    match event {
        Event::Output(Channel::Stdout, bytes) => Message::binary([&[STDOUT], &bytes[..]].concat()),
        Event::Output(Channel::Stderr, bytes) => Message::binary([&[STDERR], &bytes[..]].concat()),
        Event::Recorded { offset, bytes } => {
            Message::binary([&[RECORDED], &offset.to_be_bytes()[..], bytes].concat())
        }
        Event::InputFailed(message) => error("STDIN_WRITE_FAILED", message),
        Event::Exit(code) => text(json!({ "type": "exit", "exit_code": code })),
    }
}
