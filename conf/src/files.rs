//! The text of a configuration file, and errors that point into it.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{path}{}: {message}", line.map(|line| format!(", line {line}")).unwrap_or_default())]
    File { path: PathBuf, line: Option<usize>, message: String },
    /// In a flag or a variable.
    #[error("{0}")]
    Value(String),
}

#[derive(PartialEq, Eq)]
pub(crate) struct Text {
    pub path: PathBuf,
    pub content: String,
}

impl Text {
    pub fn read(path: PathBuf) -> Result<Self, ConfigError> {
        let mut bytes = Vec::new();
        if let Err(cause) =
            File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        {
            return Err(ConfigError::Read { path, cause });
        }
        let message = match decode(&bytes) {
            _ if bytes.len() as u64 > MAX_FILE_BYTES => "the file is larger than 1 MiB",
            Some(content) => return Ok(Self { path, content }),
            None => "the file is neither UTF-8 nor UTF-16 with a byte order mark",
        };
        Err(ConfigError::File { path, line: None, message: message.into() })
    }

    /// A missing file reads as an empty one.
    pub fn read_if_present(path: PathBuf) -> Result<Self, ConfigError> {
        match Self::read(path) {
            Err(ConfigError::Read { path, cause }) if cause.kind() == io::ErrorKind::NotFound => {
                Ok(Self { path, content: String::new() })
            }
            read => read,
        }
    }

    /// The message stays on one line, whatever it quotes from the file.
    pub fn error(&self, line: Option<usize>, message: String) -> ConfigError {
        ConfigError::File {
            path: self.path.clone(),
            line,
            message: message.trim().replace(char::is_control, " "),
        }
    }

    /// The first line that sets `key`, in YAML or TOML.
    pub fn line_of(&self, key: &str) -> Option<usize> {
        let sets_key = |entry: &str| {
            let rest = entry.trim_start_matches([' ', '\t', '"', '\'']).strip_prefix(key);
            rest.is_some_and(|rest| rest.trim_start_matches([' ', '\t', '"', '\'']).starts_with([':', '=']))
        };
        let is_entry =
            |line: &str| !line.trim_start().starts_with('#') && line.split(['{', ',', '.']).any(sets_key);
        self.content.lines().position(is_entry).map(|index| index + 1)
    }
}

/// `None` unless the file is well-formed UTF-8 or UTF-16.
fn decode(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8(execd_sys::text::to_utf8(bytes)).ok()?;
    let was_repaired = text.contains(char::REPLACEMENT_CHARACTER) && str::from_utf8(bytes).is_err();
    (!was_repaired).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_well_formed_text_is_read() {
        assert_eq!(decode(b"\xff\xfea\0").as_deref(), Some("a"));
        assert_eq!(decode("# \u{fffd}".as_bytes()).as_deref(), Some("# \u{fffd}"));
        for malformed in [&b"caf\xe9"[..], b"\xff\xfea\0b", b"\xfe\xff\xd8\0\0a"] {
            assert_eq!(decode(malformed), None);
        }
    }
}
