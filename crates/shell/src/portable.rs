//! Takes a saved state apart, for a snapshot that outlives its session and may move to another host.
//!
//! The parts hold only what the session's runs changed. A variable that is still as the session began
//! with it is left out, and the next session gets its own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::adopt::value_of;
use crate::driver::Dialect;
use crate::executor::ShellExecutor;
use crate::saved_state::SavedState;
use crate::script::is_variable_name;
use crate::shell::Launcher;
use crate::statement::read_statement;

/// How every saved state of bash begins.
const BASH_START: &[u8] = b"shopt -u ";
/// A shell sets or unsets these by itself. They are no part of an image's environment.
const SHELLS_OWN: [&str; 9] =
    ["PWD", "OLDPWD", "SHLVL", "PS1", "PS2", "IFS", "OPTIND", "SHELLOPTS", "BASHOPTS"];
/// These repeat recent commands, which may hold secrets, or describe one process.
const DROPPED: [&str; 5] = ["_", "BASH_COMMAND", "BASH_EXECUTION_STRING", "BASH_REMATCH", "HOSTNAME"];

/// Shell code, with the name of the variable that it sets. Empty code stands for an unset variable.
pub type Statement = (Option<String>, Vec<u8>);

#[derive(Default)]
pub struct PortableState {
    /// The exported variables that were set, and those that were unset.
    pub exported: BTreeMap<String, Option<String>>,
    /// All the rest, in order.
    pub statements: Vec<Statement>,
}

/// What the statements about one variable say.
#[derive(Default)]
struct Variable {
    code: Vec<u8>,
    value: Option<Vec<u8>>,
    /// As for bash's `declare`.
    flags: Vec<u8>,
}

/// The flags, the name and the value.
type Declaration<'a> = (&'a [u8], &'a [u8], Option<&'a [u8]>);

fn cut(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    memchr::memchr(separator, text).map(|at| (&text[..at], &text[at + 1..]))
}

/// What a statement declares. Its quotes have been removed.
fn declaration(text: &[u8], dialect: Dialect) -> Option<Declaration<'_>> {
    let (flags, rest) = match (dialect, text.strip_prefix(b"export ")) {
        (Dialect::Bash, _) => cut(text.strip_prefix(b"declare -")?, b' ')?,
        (Dialect::Posix, Some(rest)) => (&b"x"[..], rest),
        (Dialect::Posix, None) => (&b""[..], text),
    };
    let (name, value) = cut(rest, b'=').map_or((rest, None), |(name, value)| (name, Some(value)));
    (!flags.is_empty() || value.is_some()).then_some((flags, name, value))
}

fn dialect_of(script: &[u8]) -> Dialect {
    if script.starts_with(BASH_START) { Dialect::Bash } else { Dialect::Posix }
}

impl SavedState {
    pub fn to_portable(&self) -> PortableState {
        let script = self.own_script();
        let dialect = dialect_of(&script);
        let mut parts = PortableState::default();
        let mut rest = &script[..];
        if dialect == Dialect::Bash {
            let (first, _, after) = read_statement(rest);
            parts.statements.push((None, first.into()));
            rest = after;
        }
        // The variables come before anything that only a shell could parse.
        let mut variables: BTreeMap<String, Variable> = BTreeMap::new();
        while let (code, text, after) = read_statement(rest)
            && let Some((flags, name, value)) = declaration(&text, dialect)
        {
            let variable = variables.entry(String::from_utf8_lossy(name).into()).or_default();
            variable.code.extend(code);
            variable.flags.extend(flags);
            variable.value = value.map(Into::into).or(variable.value.take());
            rest = after;
        }

        let start_env = self.start_env.as_deref().unwrap_or_default();
        let is_left_out = |name: &str| {
            !is_variable_name(name) || DROPPED.contains(&name) || self.adopted.iter().any(|own| own == name)
        };
        let unset: BTreeSet<&str> = start_env.iter().filter_map(|(name, _)| name.to_str()).collect();
        for name in unset.into_iter().filter(|name| !variables.contains_key(*name) && !is_left_out(name)) {
            if !SHELLS_OWN.contains(&name) {
                parts.exported.insert(name.into(), None);
            }
            parts.statements.push((Some(name.into()), Vec::new()));
        }
        for (name, Variable { code, value, flags }) in variables {
            let is_shells = SHELLS_OWN.contains(&name.as_str());
            let is_inherited =
                value.is_some() && value.as_deref() == value_of(start_env, &name).map(OsStr::as_bytes);
            // bash gives these a default, which must not come over the next session's value.
            let is_default = flags == b"-" && matches!(name.as_str(), "TERM" | "SHELL");
            if is_left_out(&name) || is_default || is_inherited && name != "PWD" {
                continue;
            }
            match value
                .and_then(|value| String::from_utf8(value).ok())
                .filter(|_| flags == b"x" && !is_shells)
            {
                Some(value) => {
                    parts.exported.insert(name, Some(value));
                }
                None => parts.statements.push((Some(name), code)),
            }
        }
        parts.statements.push((None, rest.into()));
        parts
    }
}

impl<E: ShellExecutor> Launcher<E> {
    /// The state that `statements` describe, with this session's value for each variable that they do not
    /// name. `None` if they are for another kind of shell.
    pub fn restore(&self, statements: &[Statement]) -> Option<SavedState> {
        let script: Vec<u8> = statements.iter().flat_map(|(_, code)| code).copied().collect();
        if script.is_empty() || dialect_of(&script) != self.dialect() {
            return None;
        }
        let named: BTreeSet<&str> = statements.iter().filter_map(|(name, _)| name.as_deref()).collect();
        let decided =
            self.env.iter().filter(|(name, _)| name.to_str().is_some_and(|name| named.contains(name)));
        let mut state = SavedState::new(&script, None);
        state.start_env = Some(decided.cloned().collect());
        Some(self.adopt(&state))
    }
}
