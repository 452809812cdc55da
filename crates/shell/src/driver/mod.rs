//! Generates the shell code that drives a long-lived shell.
//!
//! The shell loops: it reports the last run's status on its control socket, and waits for an `Order`.
//! Between runs it keeps no function or variable of ours, so a run cannot break the loop by
//! accident. Users' text appears only inside single quotes.
//!
//! After each run that could have changed it, the shell checks that the commands of the loop still
//! work, and exits without saving if they do not. It also tells the daemon when it has reached a run's
//! code, so a status of 0 is never taken on trust.

mod directory;
mod job;
mod main_loop;
mod save;

use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

pub use self::main_loop::{EXIT_TRAP_START, MainLoop, Order};
pub use self::save::SAVED_STATE_END;

/// The variables that the driver sets for every job.
const VARIABLES: &str = "__execd_begin __execd_code __execd_exec __execd_flags __execd_go __execd_status";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Bash,
    Posix,
}

impl Dialect {
    /// The prefix that calls a builtin even if a function or alias has its name.
    pub fn builtin(self) -> &'static str {
        match self {
            Self::Bash => r"\builtin",
            Self::Posix => r"\command",
        }
    }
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
            // Clear of the fds that scripts pick by hand, and still usable under `ulimit -n 32`.
            Dialect::Bash => 29,
            Dialect::Posix => 9,
        }
    }

    fn builtin(&self) -> &'static str {
        self.dialect.builtin()
    }

    fn file(&self, extension: &str) -> String {
        quote_path(&self.files.with_extension(extension))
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

    fn restore_xtrace(&self) -> String {
        format!("case ${{__execd_flags-}} in *x*) {} set -x;; esac", self.builtin())
    }
}
