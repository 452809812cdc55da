//! The shell code that drives a long-lived shell.
//!
//! The shell loops: it reports the last run's status on its control socket, and waits for an `Order`.
//! Between runs it keeps no function or variable of ours, so a run cannot break the loop by
//! accident. Users' text appears only inside single quotes.
//!
//! After each run that could have changed it, the shell checks that the commands of the loop still
//! work, and exits without saving if they do not. It also tells the daemon when it has reached a run's
//! code, so a status of 0 is never taken on trust.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use execd_sys::process::Tag;

/// The last line of a whole snapshot.
pub const SNAPSHOT_END: &str = "# end\n";
/// Tells the driver's own trap in bash from a user's.
pub const EXIT_TRAP_START: &str = r"{ \builtin set +e; case ${FUNCNAME-} in";

/// The builtins that the driver needs, besides `builtin` and `enable`.
const BUILTINS: &str = ". alias cd command declare echo eval exec exit export false printf read return set shopt \
    test trap true ulimit umask unset";
/// The variables that the driver sets for every job.
const VARIABLES: &str = "__execd_begin __execd_code __execd_exec __execd_flags __execd_go __execd_status";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Bash,
    Posix,
}

/// What the daemon asks of a waiting shell.
#[derive(Clone, Copy)]
pub enum Order {
    /// Source the job file, and evaluate its code.
    Job,
    /// The same for a `plain_job`, after which the shell has nothing to put right.
    Plain {
        separate_stderr: bool,
    },
    Save,
}

impl Order {
    /// `read` takes a system call for each byte, and a user's `IFS` could swallow a single letter.
    pub fn line(self) -> &'static [u8] {
        match self {
            Self::Job => b"jo\n",
            Self::Plain { separate_stderr: false } => b"\n",
            Self::Plain { separate_stderr: true } => b"ap\n",
            Self::Save => b"sa\n",
        }
    }
}

/// One run, as its caller gave it.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub code: String,
    pub envs: BTreeMap<String, String>,
    /// A relative one starts at the workspace.
    pub cwd: Option<PathBuf>,
    /// Whether the directory in which the run ends is kept even if `cwd` was given.
    pub keeps_cwd: bool,
    pub stdin: Option<String>,
    pub separate_stderr: bool,
}

impl Script {
    /// Finds what no shell could take.
    pub fn check(&self) -> Result<(), String> {
        if let Some(name) = self.envs.keys().find(|name| !is_name(name)) {
            return Err(format!("envs: {name:?} is not a valid variable name"));
        }
        let cwd = self.cwd.as_deref().and_then(Path::to_str);
        let texts = [("code", self.code.as_str())].into_iter().chain(cwd.map(|cwd| ("cwd", cwd)));
        match texts
            .chain(self.envs.values().map(|value| ("envs", value.as_str())))
            .find(|(_, text)| text.contains('\0'))
        {
            Some((field, _)) => Err(format!("{field} holds a NUL character")),
            None => Ok(()),
        }
    }

    /// Whether the shell may refuse it, and so first answers `ready` or `refused`.
    pub fn has_conditions(&self) -> bool {
        self.cwd.is_some() || !self.envs.is_empty()
    }

    /// Explains a `refused` line, which gives the index of the variable or else of `cwd`.
    pub fn refusal(&self, index: usize) -> String {
        match (self.envs.keys().nth(index), &self.cwd) {
            (Some(name), _) => format!("envs: {name} is read-only in this shell"),
            (None, cwd) => format!(
                "cwd {:?} is not a directory that the session can enter",
                cwd.clone().unwrap_or_default()
            ),
        }
    }
}

fn is_name(name: &str) -> bool {
    let starts_well =
        name.starts_with(|first: char| !first.is_ascii_digit()) && !name.starts_with("__execd_");
    starts_well && name.bytes().all(|byte| byte == b'_' || byte.is_ascii_alphanumeric())
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn quote_path(path: &Path) -> String {
    quote(&path.to_string_lossy())
}

/// Writes the code for one shell. Its files are `files` plus an extension.
pub struct Driver {
    pub dialect: Dialect,
    pub files: PathBuf,
    pub state_file: PathBuf,
    pub workspace: PathBuf,
    /// An empty, read-only directory, in which the shell waits while its own is missing.
    pub placeholder: PathBuf,
}

impl Driver {
    pub fn control_fd(&self) -> RawFd {
        match self.dialect {
            // Clear of the descriptors that scripts pick by hand, and still usable under `ulimit -n 32`.
            Dialect::Bash => 29,
            Dialect::Posix => 9,
        }
    }

    /// The word that reaches a builtin past any function or alias of the same name.
    fn builtin(&self) -> &'static str {
        match self.dialect {
            Dialect::Bash => r"\builtin",
            Dialect::Posix => r"\command",
        }
    }

    fn file(&self, extension: &str) -> String {
        quote_path(&self.files.with_extension(extension))
    }

    /// The argument of `-c`. It is one line, so that messages give the run's own line numbers.
    pub fn command(&self, single_use: bool) -> String {
        let (b, control) = (self.builtin(), self.control_fd());
        let (out, err) = (control - 2, control - 1);
        let eval = |redirections: String| match self.dialect {
            // `&&` keeps the status of `eval` itself from firing an ERR trap a second time. Under
            // `builtin`, it leaves that trap and `set -e` in force for the code. What follows it
            // needs no builtin and leaves no trace.
            Dialect::Bash => {
                format!(r#"{b} eval " $__execd_code" {redirections} && {{ __execd_flags=; }} >&- 2>&-"#)
            }
            // Under `command`, a subshell of BusyBox's sh spins for ever after an error.
            Dialect::Posix => format!(r#"\eval " $__execd_code" {redirections}"#),
        };
        // `set -x` traces a command before redirecting it, so the longer form traces `eval` itself
        // to nowhere.
        let evaluate = format!(
            r#"{b} eval "${{__execd_begin?}}" || {b} exit 126; case $__execd_flags in *x*) {{ {b} set -x; {}; }} {out}>&1 {err}>&2 >/dev/null 2>&1;; *) {};; esac"#,
            eval(format!(">&{out} 2>&{err} {out}>&- {err}>&- {control}>&-")),
            eval(format!("{control}>&-")),
        );
        let (start, job, save) = (self.file("start"), self.file("job"), self.file("save"));
        let advance = format!(
            r#"{}; {} </dev/null >/dev/null 2>&1; {b} echo "exit $__execd_status $__execd_flags" >&{control} || {b} exit "$__execd_status"; {}; {b} . {job} || {b} exit 126"#,
            self.recover(),
            self.exec(),
            self.take_orders()
        );
        if single_use {
            return format!("{b} . {start}; {advance}; {evaluate}");
        }
        // Inside a function, its local variables would be saved as global ones.
        let on_exit = quote(&format!(
            "{{ {}{b} set +e; case ${{FUNCNAME-}} in '') {b} . {save};; esac; }} >/dev/null 2>&1",
            if self.dialect == Dialect::Posix { r"\unset -f command; " } else { "" }
        ));
        // Two loops, so that a stray `break` ends only its run. They are `until` loops because
        // under `set -n` every command keeps the last status, 0, and `while` would spin for ever.
        format!(
            "{b} . {start}; {b} trap {on_exit} EXIT; until {b} false; do {b} true; until {advance}; {b} false; do {evaluate}; done; done"
        )
    }

    /// Notes a run's status and options, and undoes what it did to the driver's commands. If that is
    /// not possible, the shell exits with the run's status and saves nothing.
    fn recover(&self) -> String {
        let b = self.builtin();
        let note = "__execd_status=$? __execd_flags=$-";
        // The last command ends the shell even if no builtin works.
        let give_up = r#"\trap - EXIT; \exit "${__execd_status-126}"; "${__execd_exit?}""#;
        match self.dialect {
            // A restricted shell may close a descriptor, but not open /dev/null. In POSIX mode, `trap`
            // and `exit` come before functions of the same name.
            Dialect::Bash => format!(
                "{{ {note}; {b} enable {BUILTINS} && {b} set +xe && {} && {b} unset __execd_begin && {}; }} >&- 2>&- || {{ POSIXLY_CORRECT=y; {give_up}; }}",
                self.is_usable(),
                self.choose_exec(),
            ),
            // No function can take the name of a special builtin such as `unset`.
            Dialect::Posix => format!(
                r"{{ {note}; \unset -f command; {b} set +xe; {b} unset __execd_begin; }} >/dev/null 2>&1 || {{ {give_up}; }}"
            ),
        }
    }

    /// Fails in a shell that could not take another run. A function named `builtin` fails it whatever
    /// that returns. `declare -f +t` tests for functions without printing them.
    fn is_usable(&self) -> String {
        let b = self.builtin();
        match self.dialect {
            Dialect::Bash => format!(
                "{b} true && case $- in *r*) {b} false;; esac && ! {b} declare -f +t builtin && ! {b} declare -f +t command exec"
            ),
            Dialect::Posix => format!("{b} true"),
        }
    }

    /// `builtin exec` does not keep its redirections, so bash must use whichever of `command exec`
    /// and `exec` no function hides. This picks one for `exec`.
    fn choose_exec(&self) -> String {
        match self.dialect {
            Dialect::Bash => {
                format!("{{ __execd_exec=; {} declare -f +t command || __execd_exec=1; }}", self.builtin())
            }
            Dialect::Posix => String::new(),
        }
    }

    fn exec(&self) -> &'static str {
        match self.dialect {
            Dialect::Bash => r#"${__execd_exec:+"command"} \exec"#,
            Dialect::Posix => r"\command exec",
        }
    }

    /// Carries out each `Order`, until one is for a job. Like the other loops, it ends under `set -n`.
    fn take_orders(&self) -> String {
        let (b, control) = (self.builtin(), self.control_fd());
        let (job, save, out) = (self.file("job"), self.file("save"), self.file("out"));
        let (read, plain_runs) = match self.dialect {
            Dialect::Bash => {
                let read = format!("{b} read -ru{control} __execd_go");
                let run = |stderr: &str| {
                    format!(
                        r#"{b} . {job} || {b} exit 126; {b} eval " $__execd_code" >|{out} 2>{stderr} {control}>&-; {b} echo "plain $? $__execd_go" >&{control}"#
                    )
                };
                (
                    format!("case ${{TMOUT-}} in '') {read};; *) TMOUT=0 {read};; esac"),
                    format!("'') {};; a*) {};; ", run("&1"), run(&format!("|{}", self.file("err")))),
                )
            }
            Dialect::Posix => (format!("TMOUT=0 {b} read -r __execd_go <&{control}"), String::new()),
        };
        format!(
            "until {read} || {{ {b} trap - EXIT; {b} exit 0; }}; case $__execd_go in j*) ;; *) {b} false;; esac; do case $__execd_go in {plain_runs}*) {}; {b} . {save} || {b} exit; {b} echo saved >&{control};; esac; done",
            self.restore_xtrace()
        )
    }

    fn restore_xtrace(&self) -> String {
        format!("case ${{__execd_flags-}} in *x*) {} set -x;; esac", self.builtin())
    }

    /// How a job begins. It switches `set -a` off: our variables would be exported, and a long
    /// script would then break every exec.
    fn prologue(&self) -> String {
        let b = self.builtin();
        format!(
            r"{}
{b} unset {VARIABLES}
case $- in *a*) {b} set +a; __execd_all=1;; esac
__execd_flags=$-
{b} set +x
",
            self.restore_xtrace()
        )
    }

    /// Takes back one run's `envs` and `cwd`, then writes a script that recreates the shell's state.
    /// Each command has its own redirection, so that a DEBUG trap cannot write into the snapshot.
    pub fn save(&self) -> String {
        let (b, state) = (self.builtin(), quote_path(&self.state_file));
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
        let end = format!("printf %s {}", quote(SNAPSHOT_END));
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

    /// Notes the shell's directory under `name`, for `come_back`.
    fn note_directory(name: &str) -> String {
        format!("__execd_{name}=${{PWD-}} __execd_{name}_old=${{OLDPWD-}}\n")
    }

    fn come_back(&self, name: &str) -> String {
        let (b, workspace, placeholder) =
            (self.builtin(), quote_path(&self.workspace), quote_path(&self.placeholder));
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

    fn is_in_placeholder(&self) -> String {
        format!("{} test . -ef {}", self.builtin(), quote_path(&self.placeholder))
    }

    /// What follows a snapshot in the start file.
    pub fn after_restore(&self) -> String {
        // The snapshot's last random number would seed every shell alike.
        let reseed = if self.dialect == Dialect::Bash { "RANDOM=$(($$ + ${SRANDOM:-0}))\n" } else { "" };
        Self::note_directory("saved") + &self.come_back("saved") + reseed
    }

    /// Makes a shell that has been waiting in the pool look newly started in the workspace.
    pub fn enter_workspace(&self) -> String {
        let restart_clock = if self.dialect == Dialect::Bash { "SECONDS=0\n" } else { "" };
        let (b, workspace) = (self.builtin(), quote_path(&self.workspace));
        format!("{b} cd -- {workspace} || {b} true\n{b} unset OLDPWD\n{restart_clock}")
    }

    /// Has an unused shell forget the variables that it `inherited`, and read its start file again.
    pub fn start_again<'a>(&self, inherited: impl Iterator<Item = &'a str>) -> String {
        let (b, names) = (self.builtin(), inherited.filter(|name| is_name(name)).collect::<Vec<_>>());
        format!("{b} unset -v OLDPWD {}\n{b} . {}\n", names.join(" "), self.file("start"))
    }

    /// Lets go of the current directory, so that the mount under it can change. `PWD` names that
    /// directory unless the user has changed the one or renamed the other.
    pub fn step_out(&self) -> String {
        let (b, is_in_placeholder) = (self.builtin(), self.is_in_placeholder());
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

    /// If the directory is gone, the shell must not land in another that holds files: the user's next
    /// `rm *` was not meant for them.
    pub fn step_in(&self) -> String {
        let (b, placeholder) = (self.builtin(), quote_path(&self.placeholder));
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

    /// A job that does `work` and has no code.
    pub fn errand(&self, work: &str) -> String {
        format!("{}{work}__execd_code= __execd_begin=\n{}", self.prologue(), self.restore_allexport())
    }

    fn restore_allexport(&self) -> String {
        let b = self.builtin();
        format!("case ${{__execd_all-}} in 1) {b} unset __execd_all; {b} set -a;; esac\n")
    }

    /// For bash, and code that cannot change its state. The proof that the code was reached comes
    /// with its status, which saves a message.
    pub fn plain_job(&self, code: &str, tag: Tag) -> String {
        let b = self.builtin();
        format!("{b} ulimit -Sx {};__execd_code={}&&{b} eval '__execd_go=ready'", tag.limit(), quote(code))
    }

    pub fn job(&self, script: &Script, tag: Tag) -> String {
        let (b, control, limit) = (self.builtin(), self.control_fd(), tag.limit());
        let or_refuse = |index| {
            format!(
                "|| {{ {b} echo refused {index} >&{control}; __execd_code= __execd_begin=; {b} return 0; }}\n"
            )
        };
        let (mut notes, mut changes, mut undo) = (String::new(), String::new(), String::new());
        for (index, (name, value)) in script.envs.iter().enumerate() {
            // `declare -p` cannot be captured without a fork, and `${name@a}` needs bash 4.4.
            let _ = writeln!(notes, "__execd_had{index}=${{{name}+x}} __execd_was{index}=${{{name}-}}");
            if self.dialect == Dialect::Bash {
                let _ = writeln!(
                    notes,
                    "case $__execd_had{index} in x) {b} eval '__execd_had{index}=-${{{name}@a}}';; esac"
                );
            } else {
                // sh has no way to ask but its list of exports.
                let _ = writeln!(
                    notes,
                    "case $__execd_had{index} in x) case $({b} export -p) in *'export {name}='*) ;; *) __execd_had{index}=-;; esac;; esac"
                );
            }
            let _ = write!(changes, "{b} export {} {}", quote(&format!("{name}={value}")), or_refuse(index));
            let restore = format!("{b} export \"{name}=$__execd_was{index}\"");
            let unexport = match self.dialect {
                Dialect::Bash => format!("{restore}; {b} export -n {name}"),
                Dialect::Posix => format!("{b} unset -v {name} && {name}=$__execd_was{index}"),
            };
            let _ = writeln!(
                undo,
                "case $__execd_had{index} in '') {b} unset -v {name};; *x*) {restore};; *) {unexport};; esac"
            );
            let _ = writeln!(undo, "{b} unset __execd_had{index} __execd_was{index}");
        }
        if let Some(cwd) = &script.cwd {
            if !script.keeps_cwd {
                notes += &Self::note_directory("run");
                let _ = writeln!(notes, "{} && __execd_run_missing=1", self.is_in_placeholder());
                undo += &self.come_back("run");
            }
            let _ = write!(
                changes,
                "{b} cd -- {} {}",
                quote_path(&self.workspace.join(cwd)),
                or_refuse(script.envs.len())
            );
        }
        let stdin = if script.stdin.is_some() { format!("<{}", self.file("in")) } else { String::new() };
        let stderr = if script.separate_stderr { format!("|{}", self.file("err")) } else { "&1".into() };
        // The driver evaluates this just before the code. The shell's own descriptors become the run's,
        // for the sake of a user's EXIT trap.
        let begin = format!(
            "{b} echo ready >&{control} && {} {stdin} >|{} 2>{stderr}",
            self.exec(),
            self.file("out")
        );
        format!(
            r"{prologue}{b} ulimit -S -x {limit} || {b} ulimit -S -w {limit} || {b} true
{choose_exec}
{notes}__execd_undo={undo} __execd_code={code} __execd_begin={begin}
{allexport}{changes}",
            prologue = self.prologue(),
            choose_exec = self.choose_exec(),
            allexport = self.restore_allexport(),
            undo = quote(&undo),
            code = quote(&script.code),
            begin = quote(&begin),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_trap_can_be_recognised() {
        let driver = Driver {
            dialect: Dialect::Bash,
            files: "/0".into(),
            state_file: "/1".into(),
            workspace: "/".into(),
            placeholder: "/2".into(),
        };
        assert!(driver.command(false).contains(&format!("trap '{EXIT_TRAP_START}")));
    }
}
