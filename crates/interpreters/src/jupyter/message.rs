//! Reads a kernel's messages from the pieces in which they arrive, in bounded memory.

use memchr::{memchr2, memmem};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::event::{Bundle, Exception, Fault};

/// Longer printed text is passed on in parts. Even with every byte escaped, a part stays under the
/// 4 MiB that Go clients accept.
const PART_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub struct Message {
    /// The id of the request that caused it, or empty.
    pub parent: String,
    pub body: Body,
}

#[derive(Debug)]
pub enum Body {
    Printed(Printed),
    Value(Rich),
    Display(Rich),
    Update(Rich),
    Clear(Clear),
    Raised(Exception),
    Reply(Reply),
    Idle,
    /// The kernel's process has ended, whether or not another is on its way.
    Ended,
    Dropped(Fault),
    Other,
}

#[derive(Debug, Deserialize)]
pub struct Printed {
    pub name: String,
    pub text: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Rich {
    pub data: Bundle,
    pub execution_count: Option<u64>,
    pub transient: Option<Transient>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Clear {
    /// Whether the earlier output stays until there is more.
    pub wait: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct Transient {
    pub display_id: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    pub status: String,
    /// Holds what is meant for a pager, such as the help from `len?`.
    pub payload: Vec<Rich>,
    #[serde(flatten)]
    pub exception: Exception,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    header: Header,
    parent_header: Option<Header>,
    #[serde(borrow)]
    content: &'a RawValue,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    msg_id: String,
    msg_type: String,
}

fn body(kind: &str, content: &str) -> serde_json::Result<Body> {
    #[derive(Deserialize)]
    struct Status {
        execution_state: String,
    }
    Ok(match kind {
        "stream" => Body::Printed(serde_json::from_str(content)?),
        "execute_result" => Body::Value(serde_json::from_str(content)?),
        "display_data" => Body::Display(serde_json::from_str(content)?),
        "update_display_data" => Body::Update(serde_json::from_str(content)?),
        "clear_output" => Body::Clear(serde_json::from_str(content).unwrap_or_default()),
        "error" => Body::Raised(serde_json::from_str(content)?),
        "execute_reply" | "kernel_info_reply" => {
            Body::Reply(serde_json::from_str(content).unwrap_or_default())
        }
        "shutdown_reply" => Body::Ended,
        "status" => match serde_json::from_str::<Status>(content)?.execution_state.as_str() {
            "idle" => Body::Idle,
            "restarting" | "dead" => Body::Ended,
            _ => Body::Other,
        },
        _ => Body::Other,
    })
}

fn parse(json: &mut [u8]) -> Option<Message> {
    mend(json, false);
    let envelope: Envelope = serde_json::from_slice(json).ok()?;
    let body = body(&envelope.header.msg_type, envelope.content.get())
        .unwrap_or_else(|error| Body::Dropped(Fault::Unreadable(error.to_string())));
    Some(Message { parent: envelope.parent_header.unwrap_or_default().msg_id, body })
}

/// Reads the start of a message, up to `key`, as if `ending` followed. Also says where the key ends.
fn parse_start(json: &[u8], key: &str, ending: &str) -> Option<(Message, usize)> {
    let end = memmem::find(json, key.as_bytes())? + key.len();
    Some((parse(&mut [&json[..end], ending.as_bytes()].concat())?, end))
}

#[derive(Default)]
enum Stage {
    #[default]
    Short,
    /// Long, and of use only when whole.
    Long,
    /// Inside the string of a long `stream` message.
    Text {
        parent: String,
        name: String,
    },
    Skipping,
}

pub struct Decoder {
    buffer: Vec<u8>,
    stage: Stage,
    max_bytes: u64,
}

impl Decoder {
    pub fn new(max_bytes: u64) -> Self {
        Self { buffer: Vec::new(), stage: Stage::Short, max_bytes }
    }

    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> Option<Message> {
        if !matches!(self.stage, Stage::Skipping) {
            self.buffer.extend_from_slice(bytes);
        }
        if matches!(self.stage, Stage::Short) && self.buffer.len() > PART_BYTES {
            self.stage = self.begin_text().unwrap_or(Stage::Long);
        }
        let message = match &self.stage {
            Stage::Long if self.buffer.len() as u64 > self.max_bytes => self.refuse(),
            Stage::Short | Stage::Long if is_last => parse(&mut self.buffer).or_else(|| {
                self.dropped(Fault::Unreadable("it is not a JSON message of Jupyter's protocol".into()))
            }),
            Stage::Text { parent, name } if is_last || self.buffer.len() > PART_BYTES => {
                let parent = parent.clone();
                let name = name.clone();
                let body = match self.take_text() {
                    Ok(text) => Body::Printed(Printed { name, text }),
                    Err(error) => Body::Dropped(Fault::Unreadable(error.to_string())),
                };
                Some(Message { parent, body })
            }
            _ => None,
        };
        if is_last {
            *self = Self::new(self.max_bytes);
        }
        message
    }

    /// Jupyter puts the headers before the content, and kernels the name before the text.
    fn begin_text(&mut self) -> Option<Stage> {
        let (Message { parent, body: Body::Printed(Printed { name, .. }) }, end) =
            parse_start(&self.buffer, r#""text":"#, r#"""}}"#)?
        else {
            return None;
        };
        let text_bytes = self.buffer[end..].trim_ascii_start().strip_prefix(b"\"")?.len();
        self.buffer.drain(..self.buffer.len() - text_bytes);
        Some(Stage::Text { parent, name })
    }

    fn take_text(&mut self) -> serde_json::Result<String> {
        let Cut { length, is_closed } = mend(&mut self.buffer, true);
        let text = serde_json::from_slice(&[b"\"", &self.buffer[..length], b"\""].concat());
        self.buffer.drain(..length);
        if is_closed {
            self.stage = Stage::Skipping;
        }
        text
    }

    fn refuse(&mut self) -> Option<Message> {
        let message = self.dropped(Fault::TooLarge(self.max_bytes));
        (self.buffer, self.stage) = (Vec::new(), Stage::Skipping);
        message
    }

    /// Reports the loss of the buffered message, unless its content is of no use anyway.
    fn dropped(&self, fault: Fault) -> Option<Message> {
        let (mut message, _) = parse_start(&self.buffer, r#""content":"#, "{}}")?;
        if !matches!(message.body, Body::Reply(_) | Body::Ended | Body::Other) {
            message.body = Body::Dropped(fault);
        }
        Some(message)
    }
}

/// How much of an unfinished JSON string can be decoded.
struct Cut {
    length: usize,
    is_closed: bool,
}

/// Turns each lone surrogate, which JavaScript and Python strings may hold, into U+FFFD.
///
/// With `in_string`, stops at the closing quote. Short of that, the cut follows the last newline
/// if there is one, since clients put their own after an event that lacks it.
fn mend(json: &mut [u8], in_string: bool) -> Cut {
    let is_surrogate = |escape: &[u8], digits: &[u8]| {
        escape.starts_with(b"\\u")
            && escape[2].eq_ignore_ascii_case(&b'd')
            && digits.contains(&escape[3].to_ascii_lowercase())
    };
    let mut at = 0;
    let mut line_end = None;
    let whole = loop {
        let Some(offset) = memchr2(b'\\', b'"', &json[at..]) else {
            // The last character may lack some of its bytes.
            break match json[at..].iter().rposition(|byte| byte & 0xc0 != 0x80) {
                Some(last) if !json[at + last].is_ascii() => at + last,
                _ => json.len(),
            };
        };
        at += offset;
        at += match &json[at..] {
            [b'"', ..] if in_string => return Cut { length: at, is_closed: true },
            [b'"', ..] => 1,
            [_] => break at,
            [_, b'n', ..] => {
                line_end = Some(at + 2);
                2
            }
            rest @ [_, b'u', ..] if rest.len() < 12 && !rest.contains(&b'"') => break at,
            rest if rest.len() >= 12 && is_surrogate(rest, b"89ab") && is_surrogate(&rest[6..], b"cdef") => {
                12
            }
            rest if rest.len() >= 6 && is_surrogate(rest, b"89abcdef") => {
                json[at..at + 6].copy_from_slice(br"\ufffd");
                6
            }
            _ => 2,
        };
    };
    Cut { length: line_end.unwrap_or(whole), is_closed: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_chunking_of_a_long_message_gives_its_text_in_bounded_parts() {
        let atoms = [
            ("a", "a"),
            ("€", "€"),
            (r"\u20ac", "€"),
            (r"\ud83d\ude00", "😀"),
            (r"\ud83d.", "\u{fffd}."),
            (r"\\", "\\"),
            (r"\\ud83d", r"\ud83d"),
            (r#"\"text\":"#, "\"text\":"),
            (r"\n", "\n"),
        ];
        for seed in 0..12 {
            let mut random = fastrand::Rng::with_seed(seed);
            let has_lines = seed % 2 == 0;
            let choices = &atoms[..atoms.len() - usize::from(!has_lines)];
            let (escaped, expected): (String, String) =
                (0..200_000).map(|_| choices[random.usize(..choices.len())]).unzip();
            let json = format!(
                r#"{{"header": {{"msg_type": "stream"}}, "parent_header": {{"msg_id": "p"}},
                "content": {{"name": "stderr", "text": "{escaped}"}}, "channel": "iopub"}}"#
            );
            let (mut decoder, mut rest, mut parts) = (Decoder::new(1), json.as_bytes(), Vec::new());
            while !rest.is_empty() {
                let piece = rest.split_off(..random.usize(1..5000).min(rest.len())).unwrap();
                if let Some(Message { parent, body }) = decoder.push(piece, rest.is_empty()) {
                    let Body::Printed(Printed { name, text }) = body else { panic!("{body:?}") };
                    assert_eq!((&*parent, &*name), ("p", "stderr"));
                    assert!(text.len() < PART_BYTES + 5000);
                    parts.push(text);
                }
            }
            assert!(parts.concat() == expected, "seed {seed}");
            assert!(!has_lines || parts[..parts.len() - 1].iter().all(|part| part.ends_with('\n')));
        }
    }
}
