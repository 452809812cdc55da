//! `/v1/sandboxes`, and the top-level API inside a sandbox.

mod inside;
mod managing;
mod starting;
mod tokens;
mod volumes;

use serde_json::{Value, json};

use crate::support::{Builder, Daemon, Reply, Transcript, eventually, test_image};

const IMAGE: &str = "busybox";

fn start(builder: Builder) -> Daemon {
    let daemon = builder.start();
    daemon.load(IMAGE, &std::fs::read(test_image("busybox.tar")).unwrap());
    daemon
}

fn try_create(daemon: &Daemon, mut body: Value) -> Reply {
    if body.get("snapshotId").is_none() && body.get("image").is_none() {
        body["image"] = json!({ "uri": IMAGE });
    }
    daemon.post("/v1/sandboxes", body)
}

#[track_caller]
fn create(daemon: &Daemon, body: Value) -> Sandbox<'_> {
    Sandbox::with_id(daemon, try_create(daemon, body).json(202)["id"].as_str().unwrap())
}

struct Sandbox<'a> {
    daemon: &'a Daemon,
    id: String,
    url: String,
    /// The prefix of its top-level API.
    api: String,
    /// Its path as a session.
    session: String,
}

impl<'a> Sandbox<'a> {
    fn with_id(daemon: &'a Daemon, id: &str) -> Self {
        let url = format!("/v1/sandboxes/{id}");
        let (api, session) = (format!("{url}/proxy/44772"), format!("/v1/isolated/session/{id}"));
        Self { daemon, id: id.into(), url, api, session }
    }

    fn status(&self) -> Value {
        self.daemon.get(&self.url).json(200)["status"].clone()
    }

    #[track_caller]
    fn wait_for(&self, state: &str) -> Value {
        eventually(&format!("it is {state}"), || self.status()["state"] == state);
        self.status()
    }

    fn get(&self, path: &str) -> Reply {
        self.daemon.get(&format!("{}{path}", self.api))
    }

    fn post(&self, path: &str, body: Value) -> Reply {
        self.daemon.post(&format!("{}{path}", self.api), body)
    }

    #[track_caller]
    fn stream(&self, path: &str, body: Value) -> Transcript {
        self.daemon.stream(&format!("{}{path}", self.api), body).finish()
    }

    #[track_caller]
    fn ok(&self, command: &str) -> String {
        let transcript = self.stream("/command", json!({ "command": command }));
        assert_eq!(transcript.exit_code(), 0, "{command}: {transcript:?}");
        transcript.stdout()
    }

    /// Starts a background command, and returns its id.
    fn background(&self, command: &str) -> String {
        self.stream("/command", json!({ "command": command, "background": true })).texts("init")[0].into()
    }

    #[track_caller]
    fn eventually(&self, command: &str) {
        eventually(command, || self.stream("/command", json!({ "command": command })).exit_code() == 0);
    }

    fn manage(&self, method: &str, suffix: &str, body: Value) -> Reply {
        self.daemon.request(method, &format!("{}{suffix}", self.url), &[], body.to_string().as_bytes())
    }
}
