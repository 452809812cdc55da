//! Follows a stream of HTTP/1 requests, since each one on a connection can name another host.
//!
//! This is no validating parser. It takes for HTTP whatever a lenient server might, and gives up on
//! any request whose end two servers could see in different places.

use super::{Host, Step, TLS_START, UNREADABLE};

const MAX_LINE_BYTES: usize = 64 << 10;
/// A first word that is longer passes for a method only if it has none but a token's characters.
const MAX_METHOD_BYTES: usize = 32;

#[derive(Default)]
pub struct Requests {
    part: Part,
    /// The start of a line whose end has not come yet.
    line: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum Part {
    /// After an upgrade or a `CONNECT`, another protocol begins here.
    #[default]
    RequestLine,
    Headers(Option<Framing>),
    /// This many bytes are left of a body.
    Body(u64),
    ChunkSize,
    /// This many bytes are left of a chunk, with its line ending.
    Chunk(u64),
    Trailers,
}

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Length(u64),
    Chunked,
}

impl Requests {
    /// Consumes at least one of `bytes`.
    pub(super) fn step(&mut self, bytes: &mut &[u8]) -> Step {
        let mut skip = |left: u64| {
            let count = usize::try_from(left).unwrap_or(usize::MAX).min(bytes.len());
            *bytes = &bytes[count..];
            Some(left - count as u64).filter(|left| *left > 0)
        };
        match self.part {
            Part::Body(left) => self.part = skip(left).map_or(Part::RequestLine, Part::Body),
            Part::Chunk(left) => self.part = skip(left).map_or(Part::ChunkSize, Part::Chunk),
            _ => return self.read_line(bytes),
        }
        Step::Continue
    }

    fn read_line(&mut self, bytes: &mut &[u8]) -> Step {
        // The first few bytes tell the protocols apart, so they are taken singly.
        let is_at_start = matches!(self.part, Part::RequestLine) && self.line.len() <= MAX_METHOD_BYTES;
        let line_end = || bytes.iter().position(|byte| *byte == b'\n').map_or(bytes.len(), |index| index + 1);
        let (taken, rest) = bytes.split_at(if is_at_start { 1 } else { line_end() });
        *bytes = rest;
        self.line.extend_from_slice(taken);
        if is_at_start && TLS_START.starts_with(&self.line) {
            return if self.line == TLS_START { Step::Tls } else { Step::Continue };
        }
        if is_at_start && !may_start_request(&self.line) {
            return Step::End(None);
        }
        if self.line.len() > MAX_LINE_BYTES {
            return UNREADABLE;
        }
        if !self.line.ends_with(b"\n") {
            return Step::Continue;
        }
        let line = std::mem::take(&mut self.line);
        let line = String::from_utf8_lossy(&line);
        let line = line.strip_suffix("\r\n").unwrap_or(&line[..line.len() - 1]);
        self.take_line(line).unwrap_or(UNREADABLE)
    }

    /// `None` means that it is unreadable.
    fn take_line(&mut self, line: &str) -> Option<Step> {
        self.part = match self.part {
            Part::RequestLine => return self.take_request_line(line),
            // Some servers end a line there.
            _ if line.contains('\r') => return None,
            Part::Headers(framing) if !line.is_empty() => return self.take_header(line, framing),
            Part::Headers(None | Some(Framing::Length(0))) => Part::RequestLine,
            Part::Headers(Some(Framing::Length(length))) => Part::Body(length),
            Part::Headers(Some(Framing::Chunked)) => Part::ChunkSize,
            Part::ChunkSize => match u64::from_str_radix(line.split(';').next()?.trim_end(), 16).ok()? {
                0 => Part::Trailers,
                size => Part::Chunk(size.checked_add(2)?),
            },
            Part::Trailers if line.is_empty() => Part::RequestLine,
            part @ (Part::Trailers | Part::Body(_) | Part::Chunk(_)) => part,
        };
        Some(Step::Continue)
    }

    fn take_request_line(&mut self, line: &str) -> Option<Step> {
        let mut words = line.split_ascii_whitespace();
        let Some(method) = words.next() else { return Some(Step::Continue) };
        let target = words.next().unwrap_or_default();
        let is_version = |word: &str| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("HTTP/"));
        let is_http2 = (method, target) == ("PRI", "*");
        if is_http2 || !words.any(is_version) {
            return Some(Step::End(None));
        }
        if line.contains('\r') {
            return None;
        }
        self.part = Part::Headers(None);
        // A server takes the host in the target over the one in the header.
        let authority = match target.split_once("://") {
            _ if method.eq_ignore_ascii_case("CONNECT") => target,
            Some((_, rest)) if !target.starts_with('/') => {
                rest.split(['/', '?', '#']).next()?.rsplit('@').next()?
            }
            _ => return Some(Step::Continue),
        };
        Host::parse(authority).map(Step::Host)
    }

    fn take_header(&mut self, line: &str, framing: Option<Framing>) -> Option<Step> {
        // This also refuses a line that continues the one before it.
        let (name, value) =
            line.split_once(':').filter(|(name, _)| name.bytes().all(|byte| byte.is_ascii_graphic()))?;
        let value = value.trim_ascii();
        let given = match name.to_ascii_lowercase().as_str() {
            "host" if !value.is_empty() => return Host::parse(value).map(Step::Host),
            "content-length" => Framing::Length(value.parse().ok()?),
            "transfer-encoding" => value.eq_ignore_ascii_case("chunked").then_some(Framing::Chunked)?,
            _ => return Some(Step::Continue),
        };
        self.part = Part::Headers(Some(given));
        framing.is_none_or(|earlier| earlier == given).then_some(Step::Continue)
    }
}

/// Whether `start` can be the beginning of a request line, which is a method and then a space.
fn may_start_request(start: &[u8]) -> bool {
    let method = start.trim_ascii_start().split(u8::is_ascii_whitespace).next().unwrap_or_default();
    let is_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    method.iter().all(u8::is_ascii_graphic)
        && (method.len() <= MAX_METHOD_BYTES || method.iter().all(is_token))
}
