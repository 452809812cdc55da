//! Recognises code that cannot change bash's state, such as `git status` or `make && ./test >log`.
//! Saving the state costs more than the rest of a short run, and such code needs no saving.

use std::ffi::OsString;

use memchr::memmem;

use crate::driver::EXIT_TRAP_START;
use crate::saved_state::SavedState;

/// Longer code is not worth looking at.
const MAX_CODE_BYTES: usize = 512;
/// How a saved state lists a trap, up to its code.
const TRAP: &[u8] = b"\ntrap -- '";
/// Bash's keywords and builtins, but for `:`, `echo`, `false`, `kill`, `pwd`, `test`, `true` and `type`.
const MAY_CHANGE_STATE: &str = ". alias bg bind break builtin caller case cd command compgen complete compopt \
    continue coproc declare dirs disown do done elif else enable esac eval exec exit export fc fg fi for function \
    getopts hash help history if in jobs let local logout mapfile popd printf pushd read readarray readonly \
    return select set shift shopt source suspend then time times trap typeset ulimit umask unalias unset until \
    wait while";

/// What is known of a shell's functions, aliases and traps.
pub enum Definitions {
    None,
    Saved(SavedState),
    Unknown,
}

impl Definitions {
    /// For a shell that starts with `env`, or else from a saved state.
    pub fn at_start(saved_state: Option<&SavedState>, env: &[(OsString, OsString)]) -> Self {
        match saved_state {
            _ if env.iter().any(|(name, _)| name.as_encoded_bytes().starts_with(b"BASH_")) => Self::Unknown,
            Some(saved_state) => Self::Saved(saved_state.clone()),
            None => Self::None,
        }
    }

    /// Returns true in case of doubt.
    pub fn may_change_state(&self, code: &str) -> bool {
        let saved = match self {
            Self::None => None,
            Self::Saved(saved_state) => Some(saved_state),
            Self::Unknown => return true,
        };
        let chunks = || saved.into_iter().flat_map(SavedState::chunks);
        let is_in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"_./:+-".contains(&byte);
        // Nothing that expands a variable, groups commands or joins lines.
        let is_plain = |byte: u8| is_in_name(byte) || b" \t\n;|&<>'\",@%=*?~".contains(&byte);
        let is_harmless = |name: &str| {
            let is_defined =
                |pattern: &String| chunks().any(|chunk| memmem::find(chunk, pattern.as_bytes()).is_some());
            name.bytes().all(is_in_name)
                && !MAY_CHANGE_STATE.split(' ').any(|builtin| builtin == name)
                && ![format!("\n{name} ()"), format!(" {name}='")].iter().any(is_defined)
        };
        // Splitting inside quotes only finds more names than there are.
        let mut names =
            code.split(['\n', ';', '|', '&']).filter_map(|command| command.split_whitespace().next());
        let is_users =
            |chunk: &[u8], at: usize| !chunk[at + TRAP.len()..].starts_with(EXIT_TRAP_START.as_bytes());
        let has_traps = || chunks().any(|chunk| memmem::find_iter(chunk, TRAP).any(|at| is_users(chunk, at)));
        code.len() > MAX_CODE_BYTES || !code.bytes().all(is_plain) || !names.all(is_harmless) || has_traps()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_commands_are_taken_to_leave_the_state_alone() {
        let saved = Definitions::Saved(SavedState::new(b"alias ll='cd'\nf () \n{ :; }\n", None));
        for code in ["git status", "make -j2 && ./test 'a b' >log 2>&1 | tail", "echo A=1\nls *.rs"] {
            assert!(!saved.may_change_state(code), "{code}");
        }
        let changing = [
            "A=1",
            "ls; cd /",
            "'cd' /",
            "c\\d /",
            ">f cd /",
            "2>f cd /",
            "cd>f",
            "ls && f",
            "ll",
            "echo ${A:=1}",
            "time cd /",
        ];
        changing.iter().for_each(|code| assert!(saved.may_change_state(code), "{code}"));
    }

    #[test]
    fn every_builtin_of_this_bash_is_accounted_for() {
        let listed = std::process::Command::new("bash").args(["-c", "compgen -bk"]).output().unwrap().stdout;
        let listed = String::from_utf8(listed).unwrap();
        let mut harmless: Vec<_> =
            listed.lines().filter(|name| !Definitions::None.may_change_state(name)).collect();
        harmless.sort_unstable();
        assert_eq!(harmless, [":", "echo", "false", "kill", "pwd", "test", "true", "type"]);
    }
}
