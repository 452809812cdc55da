//! The variables of a command: its user's, the `EXECD_ENVS` file's, and `$NAME` in a path.

mod file;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_sys::expand::after_tilde;
use execd_sys::process::host::Environment;
use nix::unistd::{Uid, User};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use self::file::expand_into;
pub use self::file::{MAX_STRING_BYTES, parse, why_invalid};
use crate::Error;

/// The variable that names the file.
pub const FILE_VARIABLE: &str = "EXECD_ENVS";
const MAX_FILE_BYTES: u64 = 1 << 20;
/// Opening a FIFO would otherwise wait for a writer.
const OPEN_FLAGS: OFlags = OFlags::NONBLOCK.union(OFlags::CLOEXEC);

/// Replaces the variables that say who the user is, given an `account`'s name and home. Without one, the
/// home is `/`, as in Docker.
pub fn set_account(variables: &mut Environment, account: Option<(&str, &Path)>) {
    variables.insert("HOME".into(), account.map_or("/".into(), |(_, home)| home.into()));
    for variable in ["USER", "LOGNAME"] {
        match account {
            Some((name, _)) => variables.insert(variable.into(), name.into()),
            None => variables.remove(OsStr::new(variable)),
        };
    }
}

/// `variables`, then those that the host's `file` has now. This blocks.
pub fn load(variables: Environment, file: &Path) -> Environment {
    load_opened(variables, file, rustix::fs::open(file, OPEN_FLAGS, Mode::empty()))
}

/// As `load`, for a file on the filesystem of a sandbox's `root`. The daemon may read more than the
/// sandbox's users may, so it follows no symlink.
pub fn load_in(root: impl AsFd, variables: Environment, file: &Path) -> Environment {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    load_opened(variables, file, openat2(root, file, OPEN_FLAGS, Mode::empty(), resolve))
}

/// A bad file only logs a warning, because commands must still run in order to repair it.
fn load_opened(mut variables: Environment, file: &Path, opened: rustix::io::Result<OwnedFd>) -> Environment {
    variables.insert(FILE_VARIABLE.into(), file.into());
    match opened.map_err(io::Error::from).and_then(|fd| read(fd.into())) {
        Ok(text) => variables.extend(parse(&text, &variables)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => tracing::warn!(%error, ?file, "the EXECD_ENVS file is ignored"),
    }
    variables
}

fn read(file: File) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it exceeds {MAX_FILE_BYTES} bytes")));
    }
    Ok(text)
}

/// Puts a request's `envs` on top of `variables`.
pub fn overlay(variables: &mut Environment, envs: &BTreeMap<String, String>) -> Result<(), Error> {
    for (name, value) in envs {
        if let Some(cause) = why_invalid(name.as_bytes(), value.as_bytes()) {
            return Err(Error::Invalid(format!("envs: {name:?} {cause}")));
        }
        variables.insert(name.into(), value.into());
    }
    Ok(())
}

/// Expands a leading `~`, `$NAME` and `${NAME}` in a request's `cwd`. All else stays text. This blocks.
pub fn expand_directory(cwd: &str, known: &Environment) -> Result<PathBuf, Error> {
    if cwd.contains('\0') {
        return Err(Error::Invalid("cwd holds a NUL character".into()));
    }
    let undefined =
        |name: &OsStr| Error::Invalid(format!("cwd {cwd:?} uses the undefined variable ${}", name.display()));
    let (mut path, rest) = match after_tilde(cwd.as_bytes()) {
        Some(rest) => (home(known).ok_or_else(|| undefined("HOME".as_ref()))?, rest),
        None => (OsString::new(), cwd.as_bytes()),
    };
    let mut expanded = Vec::new();
    if let Some(name) = expand_into(&mut expanded, rest, known) {
        return Err(undefined(&name));
    }
    path.push(OsStr::from_bytes(&expanded));
    Ok(path.into())
}

fn home(known: &Environment) -> Option<OsString> {
    let of_account = || Some(User::from_uid(Uid::effective()).ok()??.dir.into());
    known.get(OsStr::new("HOME")).cloned().or_else(of_account)
}
