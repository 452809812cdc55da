//! Search patterns. They match characters, not bytes, and are followed one directory at a time, so
//! that a walk enters only the directories that can hold a match.

use std::ffi::OsStr;
use std::iter::Peekable;
use std::str::Chars;

use crate::listing::Selector;

const MAX_PATTERN_BYTES: usize = 4096;
/// Once all braces are multiplied out.
const MAX_ALTERNATIVES: usize = 256;

type Parsed<T> = Result<T, String>;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Literal(char),
    /// One character in these ranges or, if negated, outside them.
    Class {
        negated: bool,
        ranges: Vec<(char, char)>,
    },
    Star,
}

#[derive(Debug, PartialEq, Eq)]
enum Segment {
    /// `**`: any number of directories.
    Any,
    Directory(Vec<Token>),
    /// Ends an alternative.
    File(Vec<Token>),
}

pub struct Glob {
    /// The alternatives, one after the other.
    segments: Vec<Segment>,
    starts: Vec<usize>,
}

impl Glob {
    pub fn new(pattern: &str) -> Parsed<Self> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(format!("it has more than {MAX_PATTERN_BYTES} bytes"));
        }
        let mut glob = Self { segments: Vec::new(), starts: Vec::new() };
        for tokens in sequence(&mut pattern.chars().peekable(), false)? {
            glob.starts.push(glob.segments.len());
            let mut names: Vec<_> = tokens.split(|token| *token == Token::Literal('/')).collect();
            let file = names.pop().expect("a split has a last piece");
            let is_any = |name: &[Token]| name == [Token::Star, Token::Star];
            let is_anywhere = names.is_empty() || is_any(file);
            let directories = names.into_iter().filter(|name| !matches!(name, [] | [Token::Literal('.')]));
            glob.segments.extend(
                directories
                    .map(|name| if is_any(name) { Segment::Any } else { Segment::Directory(name.into()) }),
            );
            glob.segments.extend(is_anywhere.then_some(Segment::Any));
            glob.segments.push(Segment::File(file.into()));
        }
        Ok(glob)
    }

    pub fn start(&self) -> GlobState<'_> {
        GlobState::new(&self.segments, self.starts.iter().copied())
    }
}

/// Reads up to the end, or inside braces up to the next `,` or `}`. Returns each alternative.
fn sequence(text: &mut Peekable<Chars>, in_braces: bool) -> Parsed<Vec<Vec<Token>>> {
    let mut alternatives = vec![Vec::new()];
    while let Some(character) = text.next_if(|next| !(in_braces && matches!(next, ',' | '}'))) {
        let token = match character {
            '*' => Token::Star,
            '?' => Token::Class { negated: true, ranges: Vec::new() },
            '[' => class(text)?,
            '\\' => Token::Literal(text.next().ok_or("it ends in a backslash")?),
            '{' => {
                alternatives = braces(text, &alternatives)?;
                continue;
            }
            literal => Token::Literal(literal),
        };
        alternatives.iter_mut().for_each(|tokens| tokens.push(token.clone()));
    }
    Ok(alternatives)
}

fn braces(text: &mut Peekable<Chars>, heads: &[Vec<Token>]) -> Parsed<Vec<Vec<Token>>> {
    let mut joined = Vec::new();
    loop {
        for tail in sequence(text, true)? {
            joined.extend(heads.iter().map(|head| [&head[..], &tail].concat()));
            if joined.len() > MAX_ALTERNATIVES {
                return Err(format!("it has more than {MAX_ALTERNATIVES} alternatives"));
            }
        }
        if text.next().ok_or("a `{` is not closed")? == '}' {
            return Ok(joined);
        }
    }
}

fn class(text: &mut Peekable<Chars>) -> Parsed<Token> {
    let member = |text: &mut Peekable<Chars>| {
        text.next_if_eq(&'\\');
        text.next().ok_or("a `[` is not closed")
    };
    let negated = text.next_if(|next| matches!(next, '!' | '^')).is_some();
    let mut ranges = Vec::new();
    while ranges.is_empty() || text.next_if_eq(&']').is_none() {
        let first = member(text)?;
        let is_range = text.clone().nth(1) != Some(']') && text.next_if_eq(&'-').is_some();
        ranges.push((first, if is_range { member(text)? } else { first }));
    }
    Ok(Token::Class { negated, ranges })
}

fn matches(mut tokens: &[Token], name: &str) -> bool {
    let mut name = name.chars();
    // Only the last star ever needs to take more.
    let mut last_star: Option<(&[Token], Chars)> = None;
    loop {
        let fits = match tokens.split_off_first() {
            Some(Token::Star) if tokens.is_empty() => return true,
            Some(Token::Star) => {
                last_star = Some((tokens, name.clone()));
                true
            }
            Some(Token::Literal(literal)) => name.next() == Some(*literal),
            Some(Token::Class { negated, ranges }) => name.next().is_some_and(|next| {
                ranges.iter().any(|(low, high)| (*low..=*high).contains(&next)) != *negated
            }),
            None if name.as_str().is_empty() => return true,
            None => false,
        };
        if !fits {
            let Some((after, rest)) = &mut last_star else { return false };
            if rest.next().is_none() {
                return false;
            }
            (tokens, name) = (after, rest.clone());
        }
    }
}

/// The segments that can come next in one directory.
pub struct GlobState<'a> {
    segments: &'a [Segment],
    next: Vec<usize>,
}

impl<'a> GlobState<'a> {
    /// `reached` is in ascending order.
    fn new(segments: &'a [Segment], reached: impl Iterator<Item = usize>) -> Self {
        let mut next: Vec<usize> = Vec::new();
        for mut index in reached {
            while next.last().is_none_or(|last| *last < index) {
                next.push(index);
                // `**` may stand for no directory at all.
                index += usize::from(segments[index] == Segment::Any);
            }
        }
        Self { segments, next }
    }
}

impl Selector for GlobState<'_> {
    fn wants(&self, name: &OsStr, is_directory: bool) -> bool {
        let name = name.to_string_lossy();
        !is_directory
            && self
                .next
                .iter()
                .any(|index| matches!(&self.segments[*index], Segment::File(file) if matches(file, &name)))
    }

    fn inside(&self, name: &OsStr) -> Option<Self> {
        let name = name.to_string_lossy();
        let reached = self.next.iter().filter_map(|index| match &self.segments[*index] {
            Segment::Any => Some(*index),
            Segment::Directory(directory) if matches(directory, &name) => Some(index + 1),
            _ => None,
        });
        Some(Self::new(self.segments, reached)).filter(|state| !state.next.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finds(pattern: &str, path: &str) -> bool {
        let glob = Glob::new(pattern).unwrap();
        let mut names = path.split('/').map(OsStr::new);
        let file = names.next_back().unwrap();
        names.try_fold(glob.start(), |state, name| state.inside(name)).is_some_and(|at| at.wants(file, false))
    }

    #[test]
    fn patterns_match_names_or_paths() {
        for (pattern, found, missed) in [
            ("*.txt", "a/b/.c.txt", "a.txt/b"),
            ("**/*.txt", "a.txt", "a.TXT"),
            ("sub/*.txt", "sub/a.txt", "x/sub/a.txt"),
            ("./*.txt", "a.txt", "sub/a.txt"),
            ("a/**", "a/b/c", "b/a/c"),
            ("a/**/**/b/**/c", "a/b/x/b/c", "a/x/c"),
            ("?.[a-cé]", "日.é", "ab.a"),
            ("[!a][^b]", "ba", "bb"),
            ("[]-]", "-", "a"),
            ("*.{rs,t{s,sx}}", "a.tsx", "a.t"),
            ("{a,d/b}", "x/a", "x/b"),
            (r"\*\{a,b}", "*{a,b}", "xa"),
            ("*a*b", "aabab", "aaba"),
        ] {
            assert!(finds(pattern, found) && !finds(pattern, missed), "{pattern}");
        }
    }

    #[test]
    fn stars_do_not_multiply_the_work() {
        assert!(!finds(&("*a".repeat(100) + "b"), &"a".repeat(255)));
        assert!(!finds(&("**/a/".repeat(100) + "b"), &("a/".repeat(500) + "c")));
    }

    #[test]
    fn malformed_patterns_are_refused() {
        for pattern in ["[a", "{a,b", "a\\", "[]", &"{a,b}".repeat(9), &"a".repeat(5000)] {
            assert!(Glob::new(pattern).is_err(), "{pattern}");
        }
    }
}
