//! Turns the path in a request into an absolute one without `.` or `..`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use execd_sys::expand;
use execd_sys::fd::fd_path;
use rustix::fs::OFlags;

use crate::confinement::Confinement;
use crate::error::{Error, Result};
use crate::target::{FileOps, Resolver};

/// The kernel's own limit.
const MAX_PATH_BYTES: usize = 4095;

impl FileOps {
    pub(crate) fn absolute(&self, given: &str) -> Result<PathBuf> {
        if given.contains('\0') || given.len() > MAX_PATH_BYTES {
            let rule = format!("must have no NUL and at most {MAX_PATH_BYTES} bytes");
            return Err(Error::Invalid(format!("the path {given:?} {rule}")));
        }
        let expand = |variable: &dyn Fn(&OsStr) -> Option<OsString>| {
            expand_home(expand_variables(given, variable).into(), variable("HOME".as_ref()))
        };
        let path = match &self.resolver {
            Resolver::Host => expand(&|name| execd_sys::environment::variable(name)),
            Resolver::Identity { home } => expand_home(given.into(), Some(home.into())),
            Resolver::Session(confinement) => match &confinement.sandbox.variables {
                Some(variables) => expand(&|name| variables.get(name).cloned()),
                None => given.into(),
            },
        };
        // Otherwise an empty string in a client would name, and could delete, the starting directory.
        if path.as_os_str().is_empty() {
            return Err(Error::Invalid("a path is empty".into()));
        }
        match &self.resolver {
            Resolver::Host => Ok(clean(&std::path::absolute(path)?)),
            Resolver::Identity { .. } => Ok(clean(&Path::new("/").join(path))),
            Resolver::Session(confinement) => {
                resolve_parents(confinement, &confinement.sandbox.workspace.join(path))
            }
        }
    }
}

/// Resolves `..` as the session's kernel does, which is after the symlinks before it.
fn resolve_parents(confinement: &Confinement, path: &Path) -> Result<PathBuf> {
    let Some(through_last_parent) = path.ancestors().find(|prefix| prefix.ends_with("..")) else {
        return Ok(clean(path));
    };
    let real = confinement
        .open(through_last_parent, OFlags::PATH)
        .ok()
        .and_then(|node| fd_path(&node).read_link().ok());
    let rest = path.strip_prefix(through_last_parent).expect("an ancestor is a prefix");
    let end = clean(&real.as_deref().unwrap_or(through_last_parent).join(rest));
    // `..` from a workspace in /tmp would reach the private /tmp, which the client did not mean.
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
    match (expand::after_tilde(path.as_os_str().as_bytes()), home) {
        (Some(rest), Some(mut home)) if !home.is_empty() => {
            home.push(OsStr::from_bytes(rest));
            home.into()
        }
        _ => path,
    }
}

/// An unknown variable stays as it is written, since `$` may be part of a file's name.
fn expand_variables(text: &str, lookup: impl Fn(&OsStr) -> Option<OsString>) -> OsString {
    let mut expanded = Vec::new();
    expand::variables(text.as_bytes(), &mut expanded, usize::MAX, lookup);
    OsString::from_vec(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_defined_variables_expand() {
        let lookup = |name: &OsStr| (name == "A").then(|| "/x".into());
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
