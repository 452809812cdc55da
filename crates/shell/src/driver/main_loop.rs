//! The loop in which a shell reports each run's status and waits for the next order.

use super::{Dialect, Driver, quote};

/// Tells the driver's own trap in bash from a user's.
pub const EXIT_TRAP_START: &str = r"{ \builtin set +e; case ${FUNCNAME-} in";

/// The builtins that the driver needs, besides `builtin` and `enable`.
const BUILTINS: &str = ". alias cd command declare echo eval exec exit export false printf read return set shopt \
    test trap true ulimit umask unset";

/// What the daemon asks of a waiting shell.
#[derive(Clone, Copy)]
pub enum Order {
    /// Source the job file, and evaluate its code.
    Job,
    /// The same for a `plain_job`. The shell skips `recover` afterwards.
    Plain {
        separate_stderr: bool,
    },
    /// Source the job file, which has only the daemon's own work, and skip `recover` too.
    Internal,
    Save,
}

impl Order {
    /// The lines are short because `read` takes a system call for each byte. They have two letters because a user's `IFS` could swallow a single letter.
    pub fn line(self) -> &'static [u8] {
        match self {
            Self::Job => b"jo\n",
            Self::Plain { separate_stderr: false } => b"\n",
            Self::Plain { separate_stderr: true } => b"ap\n",
            Self::Internal => b"in\n",
            Self::Save => b"sa\n",
        }
    }
}

/// The loop with which a shell starts.
#[derive(Clone, Copy, PartialEq)]
pub enum MainLoop {
    Full,
    /// It takes one job, and the shell exits with that.
    SingleUse,
    /// For a bash with no definitions. It takes only plain and internal jobs, and needs no guards, since those
    /// cannot change the shell. At an `Order::Job` it goes on to the full loop, which reports an exit and waits
    /// for its first order.
    Plain,
}

impl Driver {
    /// The argument of `-c`. Each loop is on line 1, so that messages give the run's own line numbers.
    pub fn command(&self, main_loop: MainLoop) -> String {
        let b = self.builtin();
        let control = self.control_fd();
        let out = control - 2;
        let err = control - 1;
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
        let start = self.file("start");
        let job = self.file("job");
        let save = self.file("save");
        let advance = format!(
            r#"{}; {} </dev/null >/dev/null 2>&1; {b} echo "exit $__execd_status $__execd_flags" >&{control} || {b} exit "$__execd_status"; {}; {b} . {job} || {b} exit 126"#,
            self.recover(),
            self.exec(),
            self.take_orders()
        );
        let beginning = match main_loop {
            MainLoop::SingleUse => return format!("{b} . {start}; {advance}; {evaluate}"),
            MainLoop::Full => format!("{b} . {start}; "),
            // bash parses a line only when it gets there, and the full loop takes it as long as the rest of its
            // start. Only the redirection of a group can set the line number for the parser.
            MainLoop::Plain => format!(
                "{b} . {start}; {b} set +e; {b} echo \"exit 0 $-\" >&{control}; while {} || {b} exit 0; do case $__execd_go in {}*) {b} break;; esac; done; {{ {b} true; }} <&$((LINENO=0))\n",
                self.read_order(),
                self.plain_orders()
            ),
        };
        // Inside a function, its local variables would be saved as global ones.
        let on_exit = quote(&format!(
            "{{ {}{b} set +e; case ${{FUNCNAME-}} in '') {b} . {save};; esac; }} >/dev/null 2>&1",
            if self.dialect == Dialect::Posix { r"\unset -f command; " } else { "" }
        ));
        // Two loops, so that a stray `break` ends only its run. They are `until` loops because
        // under `set -n` every command keeps the last status, 0, and `while` would spin for ever.
        format!(
            "{beginning}{b} trap {on_exit} EXIT; until {b} false; do {b} true; until {advance}; {b} false; do {evaluate}; done; done"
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
            // A restricted shell may close an fd, but not open /dev/null. In POSIX mode, `trap`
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

    /// Carries out each `Order`, until one is for a job. Like the other loops, it ends under `set -n`.
    fn take_orders(&self) -> String {
        let b = self.builtin();
        format!(
            "until {read} || {{ {b} trap - EXIT; {b} exit 0; }}; case $__execd_go in j*) ;; *) {b} false;; esac; do case $__execd_go in {plain_orders}*) {restore_xtrace}; {b} . {save} || {b} exit; {b} echo saved >&{control};; esac; done",
            read = self.read_order(),
            plain_orders = self.plain_orders(),
            restore_xtrace = self.restore_xtrace(),
            save = self.file("save"),
            control = self.control_fd(),
        )
    }

    fn read_order(&self) -> String {
        let b = self.builtin();
        let control = self.control_fd();
        match self.dialect {
            Dialect::Bash => {
                let read = format!("{b} read -ru{control} __execd_go");
                format!("case ${{TMOUT-}} in '') {read};; *) TMOUT=0 {read};; esac")
            }
            Dialect::Posix => format!("TMOUT=0 {b} read -r __execd_go <&{control}"),
        }
    }

    /// The branches of a `case` for `Order::Plain` and `Order::Internal`, which only bash gets.
    fn plain_orders(&self) -> String {
        if self.dialect != Dialect::Bash {
            return String::new();
        }
        let b = self.builtin();
        let control = self.control_fd();
        let source_job = format!("{b} . {} || {b} exit 126", self.file("job"));
        let run = |stderr: &str| {
            format!(
                r#"{source_job}; {b} eval " $__execd_code" >|{} 2>{stderr} {control}>&-; {b} echo "plain $? $__execd_go" >&{control}"#,
                self.file("out")
            )
        };
        let (merged, apart) = (run("&1"), run(&format!("|{}", self.file("err"))));
        format!("'') {merged};; a*) {apart};; i*) {source_job}; {b} echo exit 0 >&{control};; ")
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
        assert!(driver.command(MainLoop::Full).contains(&format!("trap '{EXIT_TRAP_START}")));
    }
}
