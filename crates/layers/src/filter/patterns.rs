//! Lists of patterns in gitignore syntax. See gitignore(5).

use gix_glob::Pattern;
pub use gix_glob::pattern::Case;
use gix_glob::wildmatch::Mode;

use crate::error::LayerError;

const MAX_EXCLUDES: usize = 1000;
const MAX_EXCLUDE_BYTES: usize = 4096;
/// Each `**/` doubles the time that a failing match takes.
const MAX_DIRECTORY_WILDCARDS: usize = 8;

/// The last pattern that matches a path decides.
#[derive(Clone, Default)]
pub struct Patterns(Vec<Pattern>);

impl Patterns {
    /// The lines of an ignore file. As for git, a malformed one matches nothing.
    pub(super) fn from_file(content: &[u8]) -> Self {
        Self(gix_ignore::parse(content, false).map(|(pattern, ..)| pattern).collect())
    }

    /// The values of `exclude`. It refuses one that could match nothing, since that is surely a mistake.
    pub fn from_request(patterns: &[String]) -> Result<Self, LayerError> {
        if patterns.len() > MAX_EXCLUDES {
            return Err(LayerError::Invalid(format!("exclude has more than {MAX_EXCLUDES} patterns")));
        }
        let mut all = Vec::new();
        for text in patterns {
            let parsed = Self::from_file(text.as_bytes()).0.pop();
            match check(text, parsed.as_ref()) {
                Ok(()) => all.extend(parsed),
                Err(fault) => {
                    return Err(LayerError::Invalid(format!("exclude: the pattern {text:?} {fault}")));
                }
            }
        }
        Ok(Self(all))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether they exclude `path` or, with `!`, take it back in. `None` if none matches.
    pub(super) fn excludes(&self, path: &[u8], is_dir: bool, case: Case) -> Option<bool> {
        let name_start = path.iter().rposition(|byte| *byte == b'/').map(|slash| slash + 1);
        let mode = Mode::NO_MATCH_SLASH_LITERAL;
        let matches = |pattern: &&Pattern| {
            pattern.matches_repo_relative_path(path.into(), name_start, Some(is_dir), case, mode)
        };
        self.0.iter().rfind(matches).map(|pattern| !pattern.is_negative())
    }
}

pub(super) fn check_wildcards(pattern: &[u8]) -> Result<(), String> {
    let count = pattern.windows(3).filter(|three| matches!(three, [b'*', b'*', b'/' | b'\\'])).count();
    if count > MAX_DIRECTORY_WILDCARDS {
        return Err(format!("has `**/` more than {MAX_DIRECTORY_WILDCARDS} times"));
    }
    Ok(())
}

fn check(text: &str, parsed: Option<&Pattern>) -> Result<(), String> {
    if text.len() > MAX_EXCLUDE_BYTES {
        return Err(format!("is longer than {MAX_EXCLUDE_BYTES} bytes"));
    }
    if text.contains(['\n', '\0']) {
        return Err("has a line break or a NUL; give one `exclude` for each pattern".into());
    }
    check_wildcards(text.as_bytes())?;
    if text.starts_with('#') {
        return Err("is a comment; write `\\#` for a name that starts with `#`".into());
    }
    let glob: &[u8] = parsed.map_or(&[], |pattern| pattern.text.as_slice());
    if glob.split(|byte| *byte == b'/').any(|name| matches!(name, b"" | b"." | b"..")) {
        return Err("is empty, or has an empty, `.` or `..` segment".into());
    }
    let mut rest = glob;
    loop {
        rest = match rest {
            [] => return Ok(()),
            [b'\\'] => return Err("ends with a backslash".into()),
            [b'[', class @ ..] => after_class(class).ok_or("has a `[` without its `]`")?,
            [b'\\', _, after @ ..] | [_, after @ ..] => after,
        };
    }
}

/// What follows the `]` that closes a character class. One in the first place is a member.
fn after_class(class: &[u8]) -> Option<&[u8]> {
    let class = class.strip_prefix(b"!").or(class.strip_prefix(b"^")).unwrap_or(class);
    let mut rest = class.strip_prefix(b"]").unwrap_or(class);
    loop {
        rest = match rest {
            [] => return None,
            [b']', after @ ..] => return Some(after),
            [b'\\', _, after @ ..] | [_, after @ ..] => after,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_that_can_match_nothing_is_refused() {
        let is_accepted = |text: &&str| Patterns::from_request(&[text.to_string()]).is_ok();
        let good =
            ["*.pyc", "/build/", "!a", "a/**/b", "[]]", "[!a-c]x", "[[:digit:]]", r"\#a", r"a\[", "a\r"];
        let bad = ["[a", "[]", "[!]", "a\\", "#a", "!", "/", " ", "./a", "a/../b", "a//b", "a\nb"];
        assert_eq!(good.into_iter().find(|text| !is_accepted(text)), None);
        assert_eq!(bad.into_iter().find(is_accepted), None);
    }
}
