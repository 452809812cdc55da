//! Turns the path in a request into an absolute one without `.` or `..`.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use execd_sys::fd::fd_path;
use rustix::fs::OFlags;

use crate::confinement::Confinement;
use crate::error::{Error, Result};
use crate::site::{FileOps, Scope};

/// The kernel's own limit.
const MAX_PATH_BYTES: usize = 4095;

impl FileOps {
    pub(crate) fn absolute(&self, given: &str) -> Result<PathBuf> {
        if given.contains('\0') || given.len() > MAX_PATH_BYTES {
            let rule = format!("must have no NUL and at most {MAX_PATH_BYTES} bytes");
            return Err(Error::Invalid(format!("the path {given:?} {rule}")));
        }
        let variable = |name: &str| std::env::var_os(name);
        let path = match &self.scope {
            Scope::Host => expand_home(expand_variables(given, variable).into(), variable("HOME")),
            Scope::Identity { home } => expand_home(given.into(), Some(home.into())),
            Scope::Session(_) => given.into(),
        };
        // Else an empty string in a client would name, and could delete, the starting directory.
        if path.as_os_str().is_empty() {
            return Err(Error::Invalid("a path is empty".into()));
        }
        match &self.scope {
            Scope::Host => Ok(clean(&std::path::absolute(path)?)),
            Scope::Identity { .. } => Ok(clean(&Path::new("/").join(path))),
            Scope::Session(confinement) => climb(confinement, &confinement.sandbox.workspace.join(path)),
        }
    }
}

/// Resolves `..` as the session's kernel does, which is after the symlinks before it.
fn climb(confinement: &Confinement, path: &Path) -> Result<PathBuf> {
    let Some(climbed) = path.ancestors().find(|prefix| prefix.ends_with("..")) else {
        return Ok(clean(path));
    };
    let real = confinement.open(climbed, OFlags::PATH).ok().and_then(|node| fd_path(&node).read_link().ok());
    let rest = path.strip_prefix(climbed).expect("an ancestor is a prefix");
    let end = clean(&real.as_deref().unwrap_or(climbed).join(rest));
    // Above a workspace in /tmp lies the private /tmp, which is not where such a path was aimed.
    let start: PathBuf = path.components().take_while(|part| *part != Component::ParentDir).collect();
    if confinement.names_an_area(&start) && !confinement.names_an_area(&end) {
        return Err(Error::Outside(path.into()));
    }
    Ok(end)
}

fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            cleaned.pop();
        } else {
            cleaned.push(part);
        }
    }
    cleaned
}

fn expand_home(path: PathBuf, home: Option<OsString>) -> PathBuf {
    match (path.strip_prefix("~"), home.filter(|home| !home.is_empty())) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => path,
    }
}

/// Replaces `$NAME` and `${NAME}`. One that is not defined stays as it is: it may be part of a name.
fn expand_variables(text: &str, lookup: impl Fn(&str) -> Option<OsString>) -> OsString {
    let mut pieces = text.split('$');
    let mut expanded = OsString::from(pieces.next().unwrap_or_default());
    let is_name_character = |character: char| character.is_ascii_alphanumeric() || character == '_';
    for piece in pieces {
        let braced = piece.strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let (name, rest) = braced
            .unwrap_or_else(|| piece.split_at(piece.find(|c| !is_name_character(c)).unwrap_or(piece.len())));
        match Some(name)
            .filter(|name| !name.is_empty() && name.chars().all(is_name_character))
            .and_then(&lookup)
        {
            Some(value) => expanded.extend([value, rest.into()]),
            None => expanded.push(format!("${piece}")),
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_defined_variables_expand() {
        let lookup = |name: &str| (name == "A").then(|| "/x".into());
        let cases = [("$A/b", "/x/b"), ("${A}b$A", "/xb/x"), ("$Ab", "$Ab"), ("a$$", "a$$"), ("${A", "${A")];
        for (text, expanded) in cases {
            assert_eq!(expand_variables(text, lookup), expanded);
        }
    }

    #[test]
    fn only_a_lone_leading_tilde_is_the_home() {
        for (path, expanded) in [("~", "/h"), ("~/a", "/h/a"), ("~user/a", "~user/a"), ("a/~", "a/~")] {
            assert_eq!(expand_home(path.into(), Some("/h".into())), Path::new(expanded));
        }
    }
}
