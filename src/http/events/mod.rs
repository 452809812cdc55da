//! Event streams: how output and outcomes go over the wire, for every route that streams.

mod id;
mod lines;
mod output_stream;

use std::convert::Infallible;
use std::io::{self, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use execd_budget::STREAMS;
use execd_conf::LineEndings;
use execd_shell::{Outcome, Output, OutputEvent};
use futures_util::{Stream, StreamExt, stream};
use hyper::header::{CACHE_CONTROL, CONNECTION, CONTENT_TYPE, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};
use warp::Reply;
use warp::reply::Response;

pub use self::id::EventId;
use self::lines::LineSplitter;
use self::output_stream::OutputStream;
use super::error::ApiError;
use super::reply_body::Producer;
use super::request::Query;

/// The Python SDK gives up after 30 s of silence.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// Output is framed about this much at a time. One read of short lines can give 50 times as much.
const BATCH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Encoding {
    /// One event for each line. Bytes that are not UTF-8 become U+FFFD.
    #[default]
    #[serde(rename = "utf-8", alias = "utf8", alias = "text")]
    Text,
    /// The exact bytes, as they come.
    #[serde(rename = "base64")]
    Base64,
}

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
                None => drop(write!(self.bytes, "{id}")),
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

    /// `fields` must serialize as a map.
    pub fn event(&mut self, kind: &str, fields: impl Serialize) {
        #[derive(Serialize)]
        struct Event<'a, T> {
            r#type: &'a str,
            #[serde(flatten)]
            fields: T,
            timestamp: u128,
        }
        self.frame(|bytes| {
            write_json(bytes, &Event { r#type: kind, fields, timestamp: unix_milliseconds() })
        });
    }

    /// A frame that holds `value` alone, with no type.
    pub fn record(&mut self, value: &impl Serialize) {
        self.frame(|bytes| write_json(bytes, value));
    }

    /// A writer of `kind` events that share one timestamp. This is the hot path of output.
    /// The writer returns the size of all the frames so far.
    fn texts(&mut self, kind: &str, line_endings: LineEndings) -> impl FnMut(&[u8]) -> usize {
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

    fn advance(&mut self, is_stderr: bool, bytes: usize) {
        if let Some(event_id) = &mut self.event_id {
            event_id.advance(is_stderr, bytes);
        }
    }

    /// Writes `init` with `id` and the first ping. Returns the times of the later ones.
    pub fn open(&mut self, id: &str) -> Interval {
        self.event("init", json!({ "text": id }));
        self.start_pinging()
    }

    fn start_pinging(&mut self) -> Interval {
        self.ping();
        let mut pings = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        pings
    }

    pub fn ping(&mut self) {
        self.event("ping", json!({ "text": "pong" }));
    }

    fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.bytes).into()
    }
}

pub fn unix_milliseconds() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis()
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

/// Turns a process's output into events.
pub struct OutputEncoder {
    pub frames: Frames,
    encoding: Encoding,
    line_endings: LineEndings,
    stdout: LineSplitter,
    stderr: LineSplitter,
    /// Output that has been read and is not yet framed.
    unframed: Bytes,
    unframed_is_stderr: bool,
}

impl OutputEncoder {
    pub fn new(frames: Frames, encoding: Encoding, line_endings: LineEndings) -> Self {
        Self {
            frames,
            encoding,
            line_endings,
            stdout: LineSplitter::default(),
            stderr: LineSplitter::default(),
            unframed: Bytes::new(),
            unframed_is_stderr: false,
        }
    }

    /// Makes a lone `\r` end a line too.
    pub fn cutting_at_returns(mut self) -> Self {
        (self.stdout.cuts_at_return, self.stderr.cuts_at_return) = (true, true);
        self
    }

    /// Takes the next output, once all before it is framed.
    fn accept(&mut self, is_stderr: bool, bytes: Bytes) {
        self.unframed = bytes;
        self.unframed_is_stderr = is_stderr;
    }

    fn unframed_bytes(&self) -> usize {
        self.unframed.len()
    }

    /// Frames about `BATCH_BYTES` of the output that was accepted.
    fn frame_some(&mut self) {
        let (kind, splitter) = match self.unframed_is_stderr {
            false => ("stdout", &mut self.stdout),
            true => ("stderr", &mut self.stderr),
        };
        let mut rest = &self.unframed[..];
        match self.encoding {
            Encoding::Text => {
                self.frames.bytes.reserve((4 * rest.len()).min(BATCH_BYTES + BATCH_BYTES / 16));
                let mut write = self.frames.texts(kind, self.line_endings);
                let mut framed = 0;
                while !rest.is_empty() && framed < BATCH_BYTES {
                    splitter.push_line(&mut rest, |line| framed = write(line));
                }
            }
            Encoding::Base64 => {
                let (bytes, later) = rest.split_at(rest.len().min(BATCH_BYTES));
                rest = later;
                self.frames.advance(self.unframed_is_stderr, bytes.len());
                self.frames
                    .event(kind, json!({ "text": BASE64_STANDARD.encode(bytes), "encoding": "base64" }));
            }
        }
        match rest.len() {
            // An empty `Bytes` would keep its buffer.
            0 => self.unframed = Bytes::new(),
            left => self.unframed.advance(self.unframed.len() - left),
        }
    }

    /// Lets `flush` write events from each unfinished line.
    fn flush_lines(&mut self, flush: impl Fn(&mut LineSplitter, &mut dyn FnMut(&[u8]))) {
        for (kind, splitter) in [("stdout", &mut self.stdout), ("stderr", &mut self.stderr)] {
            flush(splitter, &mut |line| _ = self.frames.texts(kind, self.line_endings)(line));
        }
    }

    fn finish(&mut self) {
        self.flush_lines(|splitter, emit| splitter.finish(emit));
    }

    fn flush_long_lines(&mut self) {
        self.flush_lines(|splitter, emit| splitter.flush_long_line(emit));
    }

    fn line_buffer_bytes(&self) -> usize {
        self.stdout.capacity() + self.stderr.capacity()
    }

    fn shrink_line_buffers(&mut self) {
        self.stdout.shrink();
        self.stderr.shrink();
    }
}

/// Where a stream's output comes from.
pub trait Source: Send + Sync + 'static {
    /// How many chunks it may read ahead of its reader.
    const QUEUED_CHUNKS: usize = 3;

    /// `None` before `Finished` means that the rest is lost. This must be cancel safe.
    fn next(&mut self) -> impl Future<Output = Option<OutputEvent>> + Send + Sync;
}

impl Source for Output {
    const QUEUED_CHUNKS: usize = 0;

    fn next(&mut self) -> impl Future<Output = Option<OutputEvent>> + Send + Sync {
        self.next()
    }
}

/// Streams `init` with `id`, the output with pings in between, and whatever `conclude` writes.
pub fn stream_output(
    id: String,
    output: Output,
    mut encoder: OutputEncoder,
    conclude: impl FnOnce(&mut Frames, Outcome) + Send + Sync + 'static,
) -> Response {
    encoder.frames.event("init", json!({ "text": id }));
    continue_output(output, encoder, conclude)
}

/// Streams what `encoder` holds already, then goes on as `stream_output` does.
pub fn continue_output(
    output: impl Source,
    mut encoder: OutputEncoder,
    conclude: impl FnOnce(&mut Frames, Outcome) + Send + Sync + 'static,
) -> Response {
    let pings = encoder.frames.start_pinging();
    let opening = encoder.frames.take();

    let output = OutputStream::new(output, encoder, pings);
    let rest = stream::unfold(Some((output, conclude)), |state| async move {
        let (mut output, conclude) = state?;
        let Some(end) = output.advance().await else {
            return Some((output.encoder.frames.take(), Some((output, conclude))));
        };
        end.write(&mut output.encoder.frames, conclude);
        Some((output.encoder.frames.take(), None))
    });
    event_stream(stream::iter([opening]).chain(rest))
}

pub fn event_stream(frames: impl Stream<Item = Bytes> + Send + Sync + 'static) -> Response {
    let mut response = warp::reply::stream(frames.map(Ok::<_, Infallible>)).into_response();
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        (CONNECTION, "keep-alive"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response.extensions_mut().insert(Producer::Events);
    response
}
