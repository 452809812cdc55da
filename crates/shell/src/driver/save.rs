//! The code with which a shell saves its state, and starts from a saved one.

use super::{Dialect, Driver, VARIABLES, quote, quote_path};
use crate::script::is_variable_name;

/// The last line of a whole saved state.
pub const SAVED_STATE_END: &str = "# end\n";

impl Driver {
    /// Undoes one run's `envs` and `cwd`, then writes a script that recreates the shell's state.
    /// Each command has its own redirection, so that a DEBUG trap cannot write into the saved state.
    pub fn save(&self) -> String {
        let b = self.builtin();
        let state = quote_path(&self.state_file);
        // Low, so that it works under a `ulimit -n` that has cut the shell off from the daemon.
        let fd = 8;
        let dump: &[&str] = match self.dialect {
            Dialect::Bash => &[
                // Functions may use extended patterns whether or not the option is still on.
                r"printf '%s\n' 'shopt -u ${BASHOPTS//:/ }; set +o ${SHELLOPTS//:/ +o }; shopt -s extglob'",
                "declare -p",
                // POSIXLY_CORRECT has switched on a mode in which `my-fn` is no name for a function.
                "echo 'set +o posix'",
                "alias -p",
                "umask -p",
                "declare -f",
                // Traps are only noted.
                r"echo 'case 0 in 1)'",
                "trap -p",
                "echo ';; esac'",
                r#"printf '\\builtin %s\n' 'shopt -u extglob' "shopt -s ${BASHOPTS//:/ }" "set -o ${SHELLOPTS//:/ -o }""#,
            ],
            Dialect::Posix => &["set", "export -p", "printf 'umask '", "umask", "set +o"],
        };
        let end = format!("printf %s {}", quote(SAVED_STATE_END));
        let mut steps: Vec<_> = dump.iter().map(|command| format!("{b} {command} >&{fd}")).collect();
        if self.dialect == Dialect::Bash {
            steps.push(format!(
                r"case ${{POSIXLY_CORRECT+x}} in x) {b} printf '\\builtin ' >&{fd} && {b} declare -p POSIXLY_CORRECT >&{fd};; esac"
            ));
        }
        steps.push(format!("{b} {end} >&{fd}"));
        // An alias for a keyword would break the next job, and a read-only variable of ours likewise.
        // Either makes this fail, which ends the shell and keeps its last state.
        format!(
            "case 0 in 0) ;; esac\n{} && {{ {b} eval \"${{__execd_undo-}}\"; {b} unset {VARIABLES} __execd_undo __execd_all; }} &&\n{{ {}; }} {fd}>|{state}\n",
            self.is_usable(),
            steps.join(" &&\n")
        )
    }

    /// What follows a saved state in the start file.
    pub fn after_restore(&self) -> String {
        // The saved state's last random number would seed every shell alike.
        let reseed = if self.dialect == Dialect::Bash { "RANDOM=$(($$ + ${SRANDOM:-0}))\n" } else { "" };
        Self::remember_directory("saved") + &self.restore_directory("saved") + reseed
    }

    /// Has an unused shell forget the variables that it `inherited`, and read its start file again.
    pub fn start_again<'a>(&self, inherited: impl Iterator<Item = &'a str>) -> String {
        let b = self.builtin();
        let names = inherited.filter(|name| is_variable_name(name)).collect::<Vec<_>>();
        format!("{b} unset -v OLDPWD {}\n{b} . {}\n", names.join(" "), self.file("start"))
    }
}
