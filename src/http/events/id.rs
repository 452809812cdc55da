//! The id of an event in a command's stream, from which a client can resume it.

use std::str::FromStr;

use execd_actors::Offsets;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventId {
    /// How much of each output stream the events up to this one have carried.
    At(Offsets),
    /// That of the last event.
    End,
}

impl EventId {
    pub fn advance(&mut self, is_stderr: bool, bytes: usize) {
        if let Self::At(offsets) = self {
            offsets[usize::from(is_stderr)] += bytes as u64;
        }
    }

    /// This is on the hot path of output, hence no `Display`.
    pub fn write(self, bytes: &mut Vec<u8>) {
        let Self::At([stdout, stderr]) = self else { return bytes.extend_from_slice(b"end") };
        let _ = serde_json::to_writer(&mut *bytes, &stdout);
        bytes.push(b'-');
        let _ = serde_json::to_writer(bytes, &stderr);
    }
}

impl FromStr for EventId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.split_once('-') {
            Some((stdout, stderr)) => {
                Ok(Self::At([stdout.parse().map_err(drop)?, stderr.parse().map_err(drop)?]))
            }
            None => (text == "end").then_some(Self::End).ok_or(()),
        }
    }
}
