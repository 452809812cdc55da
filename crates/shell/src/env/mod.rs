//! The variables of a host process: the daemon's, the `EXECD_ENVS` file's, and `$NAME` in a path.

mod file;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_sys::expand::after_tilde;
use execd_sys::process::host::{Environment, inherited_environment};
use nix::unistd::{Uid, User};
use rustix::fs::{Mode, OFlags};

use self::file::expand_into;
pub use self::file::{MAX_STRING_BYTES, parse, why_invalid};
use crate::Error;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The daemon's variables, then those that `file` has now. This blocks.
///
/// A bad file only logs a warning, because commands must still run in order to repair it.
pub fn load(file: &Path) -> Environment {
    load_over(inherited_environment(), file)
}

/// Replaces the variables that say who the user is. Without an `account`, the home is `/`, as in Docker.
pub fn set_account(variables: &mut Environment, account: Option<&User>) {
    variables.insert("HOME".into(), account.map_or("/".into(), |account| account.dir.clone().into()));
    for name in ["USER", "LOGNAME"] {
        match account {
            Some(account) => variables.insert(name.into(), account.name.clone().into()),
            None => variables.remove(OsStr::new(name)),
        };
    }
}

/// As `load`, with `variables` in place of the daemon's.
pub fn load_over(mut variables: Environment, file: &Path) -> Environment {
    variables.insert("EXECD_ENVS".into(), file.into());
    match read(file) {
        Ok(text) => variables.extend(parse(&text, &variables)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => tracing::warn!(%error, ?file, "the EXECD_ENVS file is ignored"),
    }
    variables
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::from(rustix::fs::open(file, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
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
