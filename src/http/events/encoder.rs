//! Turns a process's output into `stdout` and `stderr` events.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use execd_api::{Encoding, Event, Output};
use execd_conf::LineEndings;

use super::frames::Frames;
use super::lines::LineSplitter;

/// Output is framed about this much at a time. One read of short lines can give 50 times as much.
const BATCH_BYTES: usize = 64 << 10;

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
        // Text that is not cut into lines has no endings to strip.
        let line_endings = if encoding == Encoding::Text { line_endings } else { LineEndings::Keep };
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

    /// Takes the next output, once all before it is framed.
    pub(super) fn accept(&mut self, is_stderr: bool, bytes: Bytes) {
        self.unframed = bytes;
        self.unframed_is_stderr = is_stderr;
    }

    pub(super) fn unframed_bytes(&self) -> usize {
        self.unframed.len()
    }

    /// Frames about `BATCH_BYTES` of the output that was accepted.
    pub(super) fn frame_some(&mut self) {
        let (kind, splitter) = match self.unframed_is_stderr {
            false => ("stdout", &mut self.stdout),
            true => ("stderr", &mut self.stderr),
        };
        let mut rest = &self.unframed[..];
        match self.encoding {
            Encoding::Text => {
                self.frames.reserve((4 * rest.len()).min(BATCH_BYTES + BATCH_BYTES / 16));
                let mut write = self.frames.texts(kind, self.line_endings);
                let mut framed = 0;
                while !rest.is_empty() && framed < BATCH_BYTES {
                    splitter.push_line(&mut rest, |line| framed = write(line));
                }
            }
            Encoding::Utf8 => {
                let mut write = self.frames.texts(kind, self.line_endings);
                let mut framed = 0;
                while !rest.is_empty() && framed < BATCH_BYTES {
                    splitter.push_text(&mut rest, |text| framed = write(text));
                }
            }
            Encoding::Base64 => {
                let (bytes, later) = rest.split_at(rest.len().min(BATCH_BYTES));
                rest = later;
                self.frames.advance(self.unframed_is_stderr, bytes.len());
                let output = Output { encoding: Some(Encoding::Base64), text: BASE64_STANDARD.encode(bytes) };
                let event =
                    if self.unframed_is_stderr { Event::Stderr(output) } else { Event::Stdout(output) };
                self.frames.write(&event);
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

    pub(super) fn finish(&mut self) {
        self.flush_lines(|splitter, emit| splitter.finish(emit));
    }

    /// Whether a line that ends in `\r` waits to see if `\n` follows.
    pub(super) fn holds_return(&self) -> bool {
        self.stdout.holds_return() || self.stderr.holds_return()
    }

    pub(super) fn flush_returns(&mut self) {
        self.flush_lines(|splitter, emit| {
            if splitter.holds_return() {
                splitter.finish(emit);
            }
        });
    }

    pub(super) fn flush_long_lines(&mut self) {
        self.flush_lines(|splitter, emit| splitter.flush_long_line(emit));
    }

    pub(super) fn line_buffer_bytes(&self) -> usize {
        self.stdout.capacity() + self.stderr.capacity()
    }

    pub(super) fn shrink_line_buffers(&mut self) {
        self.stdout.shrink();
        self.stderr.shrink();
    }
}
