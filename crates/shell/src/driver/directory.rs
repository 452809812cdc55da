//! The code that moves a shell between directories on the daemon's behalf.

use super::{Dialect, Driver, quote_path};

impl Driver {
    /// Stores the shell's directory under `name`, for `restore_directory`.
    pub(super) fn remember_directory(name: &str) -> String {
        format!("__execd_{name}=${{PWD-}} __execd_{name}_old=${{OLDPWD-}}\n")
    }

    pub(super) fn restore_directory(&self, name: &str) -> String {
        let b = self.builtin();
        let workspace = quote_path(&self.workspace);
        let placeholder = quote_path(&self.placeholder);
        format!(
            r#"{b} cd -- "${{__execd_{name}:-/dev/null}}" || case ${{__execd_{name}_missing-}} in
1) {b} cd -- {placeholder} && PWD=$__execd_{name};;
*) {b} cd -- {workspace} || {b} true;;
esac
case $__execd_{name}_old in '') {b} unset OLDPWD;; *) OLDPWD=$__execd_{name}_old;; esac
{b} unset __execd_{name} __execd_{name}_old __execd_{name}_missing
"#
        )
    }

    pub(super) fn is_in_placeholder(&self) -> String {
        format!("{} test . -ef {}", self.builtin(), quote_path(&self.placeholder))
    }

    /// Makes a shell that has been waiting in the pool look newly started in the workspace.
    pub fn enter_workspace(&self) -> String {
        let restart_clock = if self.dialect == Dialect::Bash { "SECONDS=0\n" } else { "" };
        let b = self.builtin();
        let workspace = quote_path(&self.workspace);
        format!("{b} cd -- {workspace} || {b} true\n{b} unset OLDPWD\n{restart_clock}")
    }

    /// Lets go of the current directory, so that the mount under it can change. `PWD` names that
    /// directory unless the user has changed the one or renamed the other.
    pub fn step_out(&self) -> String {
        let b = self.builtin();
        let is_in_placeholder = self.is_in_placeholder();
        format!(
            r#"__execd_left=${{PWD-}} __execd_PWD=${{PWD+x}}${{PWD-}} __execd_OLDPWD=${{OLDPWD+x}}${{OLDPWD-}}
case $__execd_left in /*) {b} test "$PWD" -ef .;; *) ! {b} true;; esac || {is_in_placeholder} || {{
{b} cd -P . || {b} true
case ${{PWD-}} in /*) {b} test "$PWD" -ef . && __execd_left=$PWD;; esac
}}
{b} cd / || {b} true
"#
        )
    }

    /// Returns to the directory that `step_out` left. If that is gone, the shell must not land in another that holds files: the user's next
    /// `rm *` was not meant for them.
    pub fn step_in(&self) -> String {
        let b = self.builtin();
        let placeholder = quote_path(&self.placeholder);
        // Only if it differs, since it may be read-only.
        let restore = |name: &str| {
            format!(
                r#"{b} test "${{{name}+x}}${{{name}-}}" = "$__execd_{name}" || case $__execd_{name} in '') {b} unset {name};; *) {name}=${{__execd_{name}#x}};; esac"#
            )
        };
        // `cd` also fails when it has moved but could not set a read-only variable.
        format!(
            r#"{b} cd -L -- "${{__execd_left:-/dev/null}}" || {b} test . -ef "$__execd_left" || {b} cd -- {placeholder} || {b} true
{}
{}
{b} unset __execd_left __execd_PWD __execd_OLDPWD
"#,
            restore("PWD"),
            restore("OLDPWD"),
        )
    }
}
