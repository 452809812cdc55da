//! A sandbox's whole life through the lifecycle API, against a container's under podman.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::baselines::succeed;
use crate::client::Client;
use crate::daemon::Daemon;
use crate::podman::{DEBIAN, Podman, debian_archive};
use crate::report::{Samples, header, row};

const PODMAN_ROUNDS: usize = 20;
const SDK_ROUNDS: usize = 100;
const CLIENT_ROUNDS: usize = 200;
/// Lets the pool refill.
const PAUSE: Duration = Duration::from_millis(30);
const ENTRYPOINT: [&str; 3] = ["tail", "-f", "/dev/null"];

pub fn lifecycle() {
    let baseline = podman();
    header();
    row("podman: `run -d`, `exec` and `rm -f`, with no network (baseline)", &baseline, None);
    let daemon = Daemon::start(&[]);
    daemon.load(&debian_archive());
    let (sdk, own_ms) = sdk(&daemon);
    row("The official SDK: `Sandbox.create`, one command and `kill`", &sdk, Some(&baseline));
    let mut client = daemon.client();
    for (pace, pause) in [("with pauses", PAUSE), ("back to back", Duration::ZERO)] {
        let mut samples = Samples::default();
        for _ in 0..CLIENT_ROUNDS {
            sleep(pause);
            samples.time(|| same_requests(&mut client));
        }
        row(&format!("The same requests from this client, {pace}"), &samples, Some(&baseline));
    }
    println!("\nThe SDK's own CPU time in a round: {own_ms:.1} ms at the median");
}

/// With the limits that the SDK asks for by default.
fn podman() -> Samples {
    let podman = Podman::start();
    let mut samples = Samples::default();
    for _ in 0..PODMAN_ROUNDS {
        samples.time(|| {
            let flags = ["--detach", "--name=one", "--cpus=1", "--memory=2g"];
            succeed(podman.run().args(flags).arg(DEBIAN).args(ENTRYPOINT));
            succeed(podman.command().args(["exec", "one", "bash", "-c", "true"]));
            succeed(podman.command().args(["rm", "--force", "--time=0", "one"]));
        });
    }
    samples
}

/// Also returns the median of the SDK's own CPU time, in milliseconds.
fn sdk(daemon: &Daemon) -> (Samples, f64) {
    let mut python = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.venv/bin/python"));
    python.args(["-c", include_str!("lifecycle.py"), DEBIAN]).env_clear();
    python.env("OPEN_SANDBOX_DOMAIN", &daemon.address).env("OPENSANDBOX_DISABLE_METRICS", "1");
    python.envs(std::env::var("EXECD_ACCESS_TOKEN").map(|token| ("OPEN_SANDBOX_API_KEY", token)));
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut replies = BufReader::new(python.stdout.take().unwrap()).lines();
    let mut round = || -> f64 {
        writeln!(python.stdin.as_ref().unwrap()).unwrap();
        replies.next().expect("the SDK failed").unwrap().parse().unwrap()
    };
    // The first round imports the SDK.
    round();
    let mut samples = Samples::default();
    let mut own_ms = Vec::new();
    for _ in 0..SDK_ROUNDS {
        sleep(PAUSE);
        own_ms.push(samples.time(&mut round));
    }
    assert!(python.wait().unwrap().success());
    own_ms.sort_by(f64::total_cmp);
    (samples, own_ms[SDK_ROUNDS / 2])
}

/// Creates a sandbox as the SDK does by default, and returns its URL.
pub fn create_sandbox(client: &mut Client) -> String {
    let request = json!({
        "image": { "uri": DEBIAN },
        "timeout": 600,
        "resourceLimits": { "cpu": "1", "memory": "2Gi" },
        "entrypoint": ENTRYPOINT,
    });
    let created: Value =
        serde_json::from_str(&client.call("POST", "/v1/sandboxes", &request.to_string())).unwrap();
    format!("/v1/sandboxes/{}", created["id"].as_str().unwrap())
}

fn same_requests(client: &mut Client) {
    let sandbox = create_sandbox(client);
    for suffix in ["endpoints/44772", "endpoints/18080", "proxy/44772/ping"] {
        client.call("GET", &format!("{sandbox}/{suffix}"), "");
    }
    let events = client.call("POST", &format!("{sandbox}/proxy/44772/command"), r#"{"command": "true"}"#);
    assert!(events.contains("execution_complete"), "{events}");
    client.call("DELETE", &sandbox, "");
}
