//! Writes events as frames: a line of JSON each, bare or as standard SSE.

use std::io::{self, Write};
use std::time::Duration;

use bytes::Bytes;
use execd_api::{Event, Timestamped, unix_milliseconds};
use execd_budget::STREAMS;
use execd_conf::LineEndings;
use serde::Serialize;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::id::EventId;
use crate::http::error::ApiError;
use crate::http::request::Query;

/// The Python SDK gives up after 30 s of silence.
const PING_INTERVAL: Duration = Duration::from_secs(3);

/// Collects framed events.
pub struct Frames {
    bytes: Vec<u8>,
    /// Set for standard SSE. Otherwise a frame is bare JSON, the only form that every SDK reads.
    next_id: Option<u64>,
    /// Set in a stream that can be resumed. It takes the place of `next_id`'s count.
    pub event_id: Option<EventId>,
}

impl Frames {
    /// Call it before starting any work, because it refuses a new stream while `STREAMS` is used up.
    pub fn for_query(query: &Query) -> Result<Self, ApiError> {
        STREAMS.check()?;
        match query.get("sse") {
            None => Ok(Self { bytes: Vec::new(), next_id: None, event_id: None }),
            Some("standard") => Ok(Self { bytes: Vec::new(), next_id: Some(0), event_id: None }),
            Some(other) => Err(ApiError::invalid(format!("sse must be \"standard\", not {other:?}"))),
        }
    }

    fn frame(&mut self, write_json: impl FnOnce(&mut Vec<u8>)) {
        if let Some(id) = &mut self.next_id {
            self.bytes.extend_from_slice(b"id: ");
            match self.event_id {
                Some(event_id) => event_id.write(&mut self.bytes),
                None => _ = write!(self.bytes, "{id}"),
            }
            self.bytes.extend_from_slice(b"\ndata: ");
            *id += 1;
        }
        write_json(&mut self.bytes);
        if let Some(event_id) = self.event_id {
            // It goes inside the object's closing brace.
            self.bytes.pop();
            self.bytes.extend_from_slice(br#","event_id":""#);
            event_id.write(&mut self.bytes);
            self.bytes.extend_from_slice(br#""}"#);
        }
        self.bytes.extend_from_slice(b"\n\n");
    }

    /// Writes `event`, which has a `type`, with the present time.
    pub fn write(&mut self, event: &impl Serialize) {
        self.record(&Timestamped { event, timestamp: unix_milliseconds() });
    }

    /// A frame that holds `value` alone, with no type.
    pub fn record(&mut self, value: &impl Serialize) {
        self.frame(|bytes| write_json(bytes, value));
    }

    /// A writer of `kind` events that share one timestamp. This is the hot path of output, so it
    /// writes the JSON of `Event::Stdout` and `Event::Stderr` by hand. It returns the size of all frames so far.
    pub(super) fn texts(&mut self, kind: &str, line_endings: LineEndings) -> impl FnMut(&[u8]) -> usize {
        let head = format!(r#"{{"type":"{kind}","timestamp":{},"text":"#, unix_milliseconds());
        let is_stderr = kind == "stderr";
        move |line| {
            self.advance(is_stderr, line.len());
            let text = match line
                .strip_suffix(b"\n")
                .or(line.strip_suffix(b"\r"))
                .filter(|_| line_endings == LineEndings::Strip)
            {
                // An empty text would be dropped by clients, so a blank line keeps its newline.
                Some(b"" | b"\r") => b"\n",
                Some(text) => text.strip_suffix(b"\r").unwrap_or(text),
                None => line,
            };
            self.frame(|bytes| {
                bytes.extend_from_slice(head.as_bytes());
                write_json(bytes, &String::from_utf8_lossy(text));
                bytes.push(b'}');
            });
            self.bytes.len()
        }
    }

    pub(super) fn advance(&mut self, is_stderr: bool, bytes: usize) {
        if let Some(event_id) = &mut self.event_id {
            event_id.advance(is_stderr, bytes);
        }
    }

    /// Writes `init` and the first ping. Returns the times of the later pings.
    pub(super) fn start(&mut self, init: Option<Event>) -> Interval {
        if let Some(init) = init {
            self.write(&init);
        }
        self.ping();
        let mut pings = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        pings
    }

    pub(super) fn ping(&mut self) {
        self.write(&Event::Ping { text: "pong".into() });
    }

    pub(super) fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.bytes).into()
    }
}

fn write_json(bytes: &mut Vec<u8>, value: &impl Serialize) {
    value
        .serialize(&mut serde_json::Serializer::with_formatter(bytes, OneLine))
        .expect("an event is plain data");
}

/// Also escapes the characters at which Python's `splitlines` would cut an event in two.
struct OneLine;

impl serde_json::ser::Formatter for OneLine {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        let mut written = 0;
        if !fragment.is_ascii() {
            for (index, character) in
                fragment.char_indices().filter(|(_, c)| matches!(c, '\u{85}' | '\u{2028}' | '\u{2029}'))
            {
                write!(writer, "{}\\u{:04x}", &fragment[written..index], u32::from(character))?;
                written = index + character.len_utf8();
            }
        }
        writer.write_all(&fragment.as_bytes()[written..])
    }

    /// In JSON that is passed through, a line break can only be white space.
    fn write_raw_fragment<W: Write + ?Sized>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        fragment.split(['\n', '\r']).try_for_each(|line| self.write_string_fragment(writer, line))
    }
}
