//! Pulls and pushes: with Debian's `docker-registry`, and with a mock for what that cannot be made to do.

mod creates;
mod credentials;
mod faults;
pub mod mock;
mod real;
mod settings;
mod sharing;

use std::sync::{Arc, OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::{Builder, Daemon, Events, PASSWORD, Transcript, USERNAME, eventually, host};

const PULL: &str = "/v1/images/pull";
const PUSH: &str = "/v1/images/push";

/// A daemon that starts no sandbox unasked, and logs all that it can.
fn builder() -> Builder {
    Daemon::builder().env("EXECD_POOL_SIZE", "0").env("EXECD_LOG_LEVEL", "debug")
}

fn auth(password: &str) -> Value {
    json!({ "username": USERNAME, "password": password })
}

/// The user and the password, as a header and Docker's config.json hold them.
fn encoded_credentials() -> String {
    BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}"))
}

/// Returns once the daemon has begun the pull, or joined it.
#[track_caller]
fn start_pull(daemon: &Daemon, uri: &str) -> Events {
    daemon.stream(PULL, json!({ "uri": uri }))
}

#[track_caller]
fn pull(daemon: &Daemon, uri: &str) -> Transcript {
    start_pull(daemon, uri).finish()
}

#[track_caller]
fn pull_as(daemon: &Daemon, uri: &str, password: &str) -> Transcript {
    daemon.stream(PULL, json!({ "uri": uri, "auth": auth(password) })).finish()
}

#[track_caller]
fn push(daemon: &Daemon, source: &str, uri: &str, password: Option<&str>) -> Transcript {
    daemon.stream(PUSH, json!({ "source": source, "uri": uri, "auth": password.map(auth) })).finish()
}

trait Transfer {
    /// That of the manifest, given that the transfer succeeded.
    fn digest(&self) -> &str;
    fn assert_error(&self, code: &str, cause: &str);
    /// The last state of each layer.
    fn states(&self) -> Vec<&str>;
}

impl Transfer for Transcript {
    #[track_caller]
    fn digest(&self) -> &str {
        assert_eq!(self.last()["type"], "execution_complete", "{}", self.last());
        self.last()["digest"].as_str().unwrap()
    }

    #[track_caller]
    fn assert_error(&self, code: &str, cause: &str) {
        let error = &self.last()["error"];
        assert_eq!(error["ename"], code, "{}", self.last());
        assert!(error["evalue"].as_str().unwrap().contains(cause), "no {cause:?} in {error}");
        assert!(!error.to_string().contains(PASSWORD) && !error.to_string().contains(&encoded_credentials()));
    }

    fn states(&self) -> Vec<&str> {
        let mut latest: Vec<&Value> = Vec::new();
        for event in self.0.iter().filter(|event| event["type"] == "progress") {
            match latest.iter().position(|earlier| earlier["layer"] == event["layer"]) {
                Some(index) => latest[index] = event,
                None => latest.push(event),
            }
        }
        latest.iter().map(|event| event["state"].as_str().unwrap()).collect()
    }
}

fn names(daemon: &Daemon) -> Vec<String> {
    let list = daemon.get("/v1/images").json(200);
    list["images"].as_array().unwrap().iter().map(|image| image["uri"].as_str().unwrap().into()).collect()
}

/// `series` is a metric's name with its labels.
#[track_caller]
fn metric(daemon: &Daemon, series: &str) -> usize {
    let text = daemon.get("/metrics/prometheus").text();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

/// Waits until the store holds no name and no file of any layer.
#[track_caller]
fn assert_store_is_empty(daemon: &Daemon) {
    assert_eq!(names(daemon), [""; 0]);
    let find = "find state/images -mindepth 2 2>/dev/null || :";
    eventually("no file is left", || host(&daemon.path(""), find).is_empty());
    eventually("nothing is counted", || metric(daemon, "execd_image_store_bytes") == 0);
}

/// Stops the daemon, and looks for the password and `others` in its log, its metrics and its state directory.
#[track_caller]
fn assert_no_secrets(mut daemon: Daemon, others: &[&str]) {
    let metrics = daemon.get("/metrics/prometheus").text();
    daemon.signal(rustix::process::Signal::TERM);
    eventually("the log has a transfer", || daemon.log().contains("transferred"));
    for secret in [PASSWORD, &encoded_credentials()].iter().chain(others) {
        assert!(!daemon.log().contains(secret) && !metrics.contains(secret), "{secret} was given away");
        assert_eq!(host(&daemon.path("state"), &format!("grep -rlF -- '{secret}' . || [ $? = 1 ]")), "");
    }
}

/// Holds up a mock's replies until the test lets them go.
#[derive(Clone, Default)]
struct Gate(Arc<OnceLock<()>>);

impl Gate {
    fn wait(&self) {
        self.0.wait();
    }

    fn open(&self) {
        self.0.get_or_init(|| ());
    }
}
