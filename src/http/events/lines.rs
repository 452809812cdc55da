//! Cuts a byte stream into lines, or into pieces of whole characters.

/// A longer line goes out in pieces. Even with every byte escaped, a piece stays under the 4 MiB
/// that Go clients accept.
const MAX_LINE_BYTES: usize = 512 << 10;
/// A line up to this length stays whole even when memory is short.
const LONG_LINE_BYTES: usize = 4 << 10;
/// Small, because a piece can take six times as much memory once it is escaped.
const FLUSHED_PIECE_BYTES: usize = 16 << 10;

/// Holds back an unfinished line, since clients put a newline after any event that lacks one.
/// A lone `\r` ends a line too, so that a progress bar streams.
#[derive(Default)]
pub struct LineSplitter {
    unfinished: Vec<u8>,
}

impl LineSplitter {
    /// The index of the first line's last byte. A final `\r` waits to see if `\n` follows.
    fn line_end(bytes: &[u8]) -> Option<usize> {
        let end = memchr::memchr2(b'\n', b'\r', bytes)?;
        match bytes[end..] {
            [b'\r'] => None,
            [b'\r', b'\n', ..] => Some(end + 1),
            _ => Some(end),
        }
    }

    /// Takes the first line off `bytes`, which is not empty, and gives it to `emit` if it is complete.
    pub fn push_line(&mut self, bytes: &mut &[u8], mut emit: impl FnMut(&[u8])) {
        if self.holds_return() && bytes[0] != b'\n' {
            self.finish(&mut emit);
        }
        let room = &bytes[..bytes.len().min(MAX_LINE_BYTES - self.unfinished.len())];
        let end = Self::line_end(room);
        let (piece, rest) = bytes.split_at(end.map_or(room.len(), |end| end + 1));
        *bytes = rest;
        if end.is_some() && self.unfinished.is_empty() {
            emit(piece);
            return;
        }
        self.unfinished.extend_from_slice(piece);
        if end.is_some() {
            self.finish(&mut emit);
        } else if self.unfinished.len() == MAX_LINE_BYTES {
            self.emit_piece(MAX_LINE_BYTES, emit);
        }
    }

    /// Takes a piece off `bytes`, and gives `emit` all of it but an incomplete last character.
    pub fn push_text(&mut self, bytes: &mut &[u8], mut emit: impl FnMut(&[u8])) {
        let (piece, rest) = bytes.split_at(bytes.len().min(FLUSHED_PIECE_BYTES));
        *bytes = rest;
        self.unfinished.extend_from_slice(piece);
        let last = last_character_start(&self.unfinished);
        let is_incomplete =
            str::from_utf8(&self.unfinished[last..]).is_err_and(|error| error.error_len().is_none());
        let whole = if is_incomplete { last } else { self.unfinished.len() };
        if whole > 0 {
            emit(&self.unfinished[..whole]);
            self.unfinished.drain(..whole);
        }
    }

    pub fn holds_return(&self) -> bool {
        self.unfinished.ends_with(b"\r")
    }

    fn emit_piece(&mut self, max_bytes: usize, mut emit: impl FnMut(&[u8])) {
        let whole = last_character_start(&self.unfinished[..max_bytes.min(self.unfinished.len())]);
        emit(&self.unfinished[..whole]);
        self.unfinished.drain(..whole);
    }

    /// Frees some of the memory of a long unfinished line, by giving `emit` a piece of it.
    pub fn flush_long_line(&mut self, emit: impl FnMut(&[u8])) {
        if self.unfinished.len() > LONG_LINE_BYTES {
            self.emit_piece(FLUSHED_PIECE_BYTES, emit);
        }
        self.shrink();
    }

    pub fn capacity(&self) -> usize {
        self.unfinished.capacity()
    }

    pub fn shrink(&mut self) {
        self.unfinished.shrink_to_fit();
    }

    /// Gives `emit` the unfinished line, if there is one.
    pub fn finish(&mut self, mut emit: impl FnMut(&[u8])) {
        if !self.unfinished.is_empty() {
            emit(&self.unfinished);
            self.unfinished.clear();
        }
    }
}

/// A place to cut `bytes`, near its end, that splits no UTF-8 character.
fn last_character_start(bytes: &[u8]) -> usize {
    (bytes.len().saturating_sub(4)..bytes.len())
        .rev()
        .find(|index| bytes[*index] & 0xc0 != 0x80)
        .unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_chunking_gives_the_same_text_in_bounded_pieces() {
        let mut random = fastrand::Rng::with_seed(1);
        let text = format!("a\n\nb\r\n{}\ntail", "€".repeat(400_000));
        for largest_chunk in [3, 4096, 2 << 20] {
            let mut splitter = LineSplitter::default();
            let mut pieces = Vec::new();
            let mut rest = text.as_bytes();
            let mut collect = |piece: &[u8]| pieces.push(String::from_utf8(piece.to_vec()).unwrap());
            while !rest.is_empty() {
                let mut chunk = rest.split_off(..random.usize(1..=largest_chunk).min(rest.len())).unwrap();
                while !chunk.is_empty() {
                    splitter.push_line(&mut chunk, &mut collect);
                }
                if random.u8(..) == 0 {
                    splitter.flush_long_line(&mut collect);
                }
            }
            splitter.finish(&mut collect);
            assert_eq!(pieces[..3], ["a\n", "\n", "b\r\n"]);
            assert!(pieces.iter().all(|piece| piece.len() <= MAX_LINE_BYTES));
            assert_eq!(pieces.concat(), text);
        }
    }

    #[test]
    fn text_is_held_back_only_inside_a_character() {
        let bytes = ["a\r€😀é".as_bytes(), b"\xff\x80\xe2b\xe2\x82"].concat();
        for chunk_bytes in 1..=bytes.len() {
            let mut splitter = LineSplitter::default();
            let mut text = String::new();
            for mut chunk in bytes.chunks(chunk_bytes) {
                splitter.push_text(&mut chunk, |piece| text += &String::from_utf8_lossy(piece));
            }
            assert_eq!(text, "a\r€😀é\u{fffd}\u{fffd}\u{fffd}b");
            splitter.finish(|piece| text += &String::from_utf8_lossy(piece));
            assert_eq!(text, String::from_utf8_lossy(&bytes));
        }
    }
}
