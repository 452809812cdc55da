//! The command-line client, run from a shell as its users run it.

mod choosing;
mod doctor;
mod images;
mod interactive;
mod on_image;
mod remote;
mod screen;
mod snapshots;
mod try_command;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::{Builder, Daemon, UNPRIVILEGED, host};

/// A user with both programs on PATH, a project directory, and a TMPDIR of their own.
struct User {
    place: Builder,
    unprivileged: bool,
    env: Vec<(&'static str, String)>,
}

#[derive(Debug)]
struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

impl User {
    /// `setup` fills the project directory.
    fn new(unprivileged: bool, setup: &str) -> Self {
        Self::at(Daemon::builder(), unprivileged, setup)
    }

    fn of(daemon: &Daemon, setup: &str) -> Self {
        let mut user = Self::at(daemon.builder.clone(), false, setup);
        user.env.push(("EXECD_URL", daemon.address.clone()));
        user.env.extend(daemon.token.clone().map(|token| ("EXECD_ACCESS_TOKEN", token)));
        user
    }

    fn at(place: Builder, unprivileged: bool, setup: &str) -> Self {
        let binary = env!("CARGO_BIN_EXE_execctl");
        host(
            &place.path(""),
            &format!("ln '{binary}' . 2>/dev/null || cp '{binary}' .; mkdir project scratch"),
        );
        host(&place.path("project"), setup);
        if unprivileged {
            host(&place.path(""), &format!("chown -hR {UNPRIVILEGED}:{UNPRIVILEGED} project scratch home"));
        }
        Self { place, unprivileged, env: Vec::new() }
    }

    fn project(&self) -> PathBuf {
        self.place.path("project")
    }

    fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.project().join(name)).ok()
    }

    /// Runs `code` in the project directory, under `wrapper`.
    fn command(&self, wrapper: &str, code: &str) -> Command {
        let drop_root = format!("setpriv --reuid={UNPRIVILEGED} --regid={UNPRIVILEGED} --clear-groups");
        let line = format!("{wrapper} {} bash -c", if self.unprivileged { &drop_root } else { "" });
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg(code).current_dir(self.project()).stdin(Stdio::null()).env_clear();
        command.env("PATH", format!("{}:/usr/local/bin:/usr/bin:/bin", self.place.path("").display()));
        command.env("HOME", self.place.path("home")).env("TMPDIR", self.place.path("scratch"));
        command.env("TERM", "xterm").envs(self.env.clone());
        command
    }

    fn run(&self, code: &str) -> Outcome {
        let output = self.command("timeout 120", code).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Outcome {
            code: output.status.code().unwrap(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// The output of `code`, all of which must succeed.
    #[track_caller]
    fn ok(&self, code: &str) -> String {
        let outcome = self.run(&format!("set -eo pipefail; {code}"));
        assert_eq!(outcome.code, 0, "{outcome:?}");
        outcome.stdout
    }

    #[track_caller]
    fn json(&self, code: &str) -> Value {
        serde_json::from_str(&self.ok(code)).unwrap()
    }

    #[track_caller]
    fn fails(&self, code: &str, exit_code: i32, cause: &str) -> Outcome {
        let outcome = self.run(code);
        assert!(outcome.code == exit_code && outcome.stderr.contains(cause), "{outcome:?}");
        outcome
    }

    /// Whether no file and no process of a private daemon is left.
    fn is_tidy(&self) -> bool {
        let scratch = self.place.path("scratch");
        let mut command_lines =
            fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| fs::read(entry.path().join("cmdline")));
        fs::read_dir(&scratch).unwrap().count() == 0
            && !command_lines.any(|line| String::from_utf8_lossy(&line).contains(scratch.to_str().unwrap()))
    }
}
