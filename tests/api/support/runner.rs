//! The three routes that run shell code, behind one face, so that a case is written once.

use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::daemon::{Builder, Daemon};
use super::host;
use super::http::{Events, Reply, Transcript};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Command,
    Session,
    Isolated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shell {
    Bash,
    Dash,
    BusyBox,
}

/// A daemon that is shut down in good order.
pub struct HostDaemon(pub Daemon);

impl Builder {
    /// Starts a daemon with its own `/dev/shm`. Unless `shell` is bash, it finds no bash.
    pub fn start_with(self, shell: Shell) -> HostDaemon {
        let as_sh = |name| {
            format!(
                r#"program=$(command -v {name}) || {{ echo 'THESE TESTS NEED {name}' >&2; exit 1; }}
                mount --bind "$program" /bin/sh
                for bash in $(type -ap bash); do mount --bind /dev/null "$bash"; done"#
            )
        };
        let swap = match shell {
            Shell::Bash => String::new(),
            Shell::Dash => as_sh("dash"),
            Shell::BusyBox => as_sh("busybox"),
        };
        HostDaemon(self.prelude(&format!("mount -t tmpfs shm /dev/shm\n{swap}")).start())
    }
}

impl std::ops::Deref for HostDaemon {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.0
    }
}

impl Drop for HostDaemon {
    fn drop(&mut self) {
        self.0.signal(Signal::TERM);
    }
}

impl HostDaemon {
    pub fn start() -> Self {
        Daemon::builder().start_with(Shell::Bash)
    }

    /// Its runs start in a new, empty directory.
    #[track_caller]
    pub fn runner(&self, route: Route) -> Runner<'_> {
        let directory = self.workspace("");
        let url = match route {
            Route::Command => "/command".into(),
            Route::Session => {
                let created = self.post("/session", json!({ "cwd": directory })).json(200);
                format!("/session/{}", created["session_id"].as_str().unwrap())
            }
            Route::Isolated => self.session_on(&directory).url,
        };
        Runner { daemon: self, route, url, directory }
    }
}

pub struct Runner<'a> {
    daemon: &'a Daemon,
    pub route: Route,
    pub url: String,
    pub directory: PathBuf,
}

impl Runner<'_> {
    /// `body` is in the words of `/command`.
    fn translate(&self, mut body: Value) -> (String, Value) {
        if self.route == Route::Command {
            body.as_object_mut().unwrap().entry("cwd").or_insert(json!(self.directory));
            return (self.url.clone(), body);
        }
        if self.route == Route::Isolated {
            body["code"] = body["command"].take();
            body["timeout_seconds"] = json!(body["timeout"].as_u64().map(|timeout| timeout.div_ceil(1000)));
        }
        (format!("{}/run", self.url), body)
    }

    pub fn post(&self, body: Value) -> Reply {
        let (url, body) = self.translate(body);
        self.daemon.post(&url, body)
    }

    #[track_caller]
    pub fn start(&self, body: Value) -> Events {
        let (url, body) = self.translate(body);
        self.daemon.stream(&url, body)
    }

    #[track_caller]
    pub fn run(&self, code: &str) -> Transcript {
        self.start(json!({ "command": code })).finish()
    }

    /// The exit code and standard output of `code`.
    #[track_caller]
    pub fn result(&self, code: &str) -> (i64, String) {
        let run = self.run(code);
        (run.exit_code(), run.stdout())
    }

    /// The output of `code`, which must succeed.
    #[track_caller]
    pub fn ok(&self, code: &str) -> String {
        let run = self.run(code);
        assert_eq!(run.exit_code(), 0, "`{code}` on {:?} gave {run:?}", self.route);
        run.stdout()
    }

    /// The arguments of the `sleep` processes that its runs have left, in order.
    pub fn sleepers(&self) -> String {
        let list = format!(
            r#"for pid in $(pgrep -x sleep); do
                if [ "$(readlink /proc/$pid/cwd)" = '{}' ]; then tr '\0' ' ' </proc/$pid/cmdline | cut -d' ' -f2; fi
            done | sort | xargs"#,
            self.directory.display()
        );
        let listed = if self.route == Route::Isolated { self.ok(&list) } else { host("/".as_ref(), &list) };
        listed.trim().into()
    }
}

impl Events {
    /// The id in `init`, which must come next.
    #[track_caller]
    pub fn id(&mut self) -> String {
        let init = self.next().unwrap();
        assert_eq!(init["type"], "init");
        init["text"].as_str().unwrap().into()
    }
}
