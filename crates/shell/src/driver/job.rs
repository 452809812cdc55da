//! Job files. The shell sources one for each run, and for each step of the daemon's own.

use std::fmt::Write;

use execd_sys::process::Tag;

use super::{Dialect, Driver, VARIABLES, quote, quote_path};
use crate::script::Script;

impl Driver {
    /// The first lines of a job. It switches `set -a` off: our variables would be exported, and a long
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

    /// A job that does `work` for the daemon, and has no code of the user's.
    pub fn internal_job(&self, work: &str) -> String {
        format!("{}{work}__execd_code= __execd_begin=\n{}", self.prologue(), self.restore_allexport())
    }

    /// The same for `Order::Internal`. The status of `work` does not count.
    pub fn plain_internal_job(&self, work: &str) -> String {
        format!("{work}{} true\n", self.builtin())
    }

    fn restore_allexport(&self) -> String {
        let b = self.builtin();
        format!("case ${{__execd_all-}} in 1) {b} unset __execd_all; {b} set -a;; esac\n")
    }

    /// A shorter job, for bash and code that cannot change its state. The shell reports that it reached
    /// the code together with the code's status, which saves a message.
    pub fn plain_job(&self, code: &str, tag: Tag) -> String {
        let b = self.builtin();
        format!("{b} ulimit -Sx {};__execd_code={}&&{b} eval '__execd_go=ready'", tag.limit(), quote(code))
    }

    /// The job for a run. It applies `envs` and `cwd`, and prepares the code that takes them back.
    pub fn job(&self, script: &Script, tag: Tag) -> String {
        let b = self.builtin();
        let control = self.control_fd();
        let limit = tag.limit();
        let or_refuse = |index| {
            format!(
                "|| {{ {b} echo refused {index} >&{control}; __execd_code= __execd_begin=; {b} return 0; }}\n"
            )
        };
        let mut notes = String::new();
        let mut changes = String::new();
        let mut undo = String::new();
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
                notes += &Self::remember_directory("run");
                let _ = writeln!(notes, "{} && __execd_run_missing=1", self.is_in_placeholder());
                undo += &self.restore_directory("run");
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
        // The driver evaluates this just before the code. The shell's own fds become the run's,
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
