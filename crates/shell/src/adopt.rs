//! Lets a shell start from a state that another session saved.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::driver::Dialect;
use crate::executor::ShellExecutor;
use crate::saved_state::SavedState;
use crate::script::is_variable_name;
use crate::shell::Launcher;

/// If one of these differs, the user is another, and no value that the old one set may stay.
const ACCOUNT_VARIABLES: [&str; 3] = ["HOME", "USER", "LOGNAME"];

type Variables = [(OsString, OsString)];

impl<E: ShellExecutor> Launcher<E> {
    /// `state`, with this session's value for each variable that the two sessions did not start with alike.
    /// So a fork with another uid gets its own `HOME`, and keeps what the parent's runs have set.
    pub fn adopt(&self, state: &SavedState) -> SavedState {
        let Some(theirs) = state.start_env.as_deref().filter(|theirs| **theirs != *self.env) else {
            return state.clone();
        };
        let changed = changed_names(theirs, &self.env);
        let mut adopted = state.extended(&assignments(&changed, &self.env, self.dialect()));
        adopted.adopted = state.adopted.iter().cloned().chain(changed.into_iter().map(Into::into)).collect();
        adopted.start_env = Some(self.env.clone());
        adopted
    }
}

pub(crate) fn value_of<'a>(variables: &'a Variables, name: &str) -> Option<&'a OsStr> {
    // Of two entries with one name, a process gets the later.
    variables.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.as_os_str())
}

fn changed_names<'a>(old: &'a Variables, new: &'a Variables) -> BTreeSet<&'a str> {
    let names = old.iter().chain(new).filter_map(|(name, _)| name.to_str());
    let mut changed: BTreeSet<&str> =
        names.filter(|name| is_variable_name(name) && value_of(old, name) != value_of(new, name)).collect();
    if ACCOUNT_VARIABLES.iter().any(|name| changed.contains(name)) {
        changed.extend(ACCOUNT_VARIABLES);
    }
    changed
}

/// The code that gives the `changed` variables their values in `new`.
fn assignments(changed: &BTreeSet<&str>, new: &Variables, dialect: Dialect) -> Vec<u8> {
    let builtin = dialect.builtin();
    let mut code = b"\n".to_vec();
    for name in changed {
        code.extend(format!("{builtin} unset -v {name}\n").bytes());
        if let Some(value) = value_of(new, name) {
            let pieces: Vec<&[u8]> = value.as_bytes().split(|byte| *byte == b'\'').collect();
            code.extend(format!("{builtin} export '{name}=").bytes());
            code.extend(pieces.join(&br"'\''"[..]));
            code.extend(b"'\n");
        }
    }
    code
}
