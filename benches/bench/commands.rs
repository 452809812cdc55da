//! What a command costs to start, and its output to stream.

use std::io::{self, Write};
use std::process::Stdio;
use std::thread::sleep;

use serde_json::{Value, json};

use crate::baselines::bash;
use crate::client::Client;
use crate::daemon::Daemon;
use crate::report::{Samples, header, row};
use crate::sessions::PAUSE;

const LINES: usize = 1_000_000;

/// Returns the URL that runs code in a new shell session.
fn shell_session(client: &mut Client) -> String {
    let reply: Value = serde_json::from_str(&client.call("POST", "/session", "")).unwrap();
    format!("/session/{}/run", reply["session_id"].as_str().unwrap())
}

pub fn start() {
    let daemon = Daemon::start(&[]);
    let mut client = daemon.client();
    let session = shell_session(&mut client);
    let mut run = |url: &str| {
        let events = client.call("POST", url, r#"{"command":"true"}"#);
        assert!(events.contains("execution_complete"), "{events}");
    };
    let bare = || assert!(bash("true").status().unwrap().success());
    header();
    for (pace, pause, rounds) in [("back to back", None, 2000), ("on an idle machine", Some(PAUSE), 150)] {
        let [mut baseline, mut command, mut in_session] = <[Samples; 3]>::default();
        let rest = || pause.into_iter().for_each(sleep);
        for _ in 0..rounds {
            rest();
            baseline.time(bare);
            rest();
            command.time(|| run("/command"));
        }
        // Apart, because the shell saves its state after its reply.
        for _ in 0..rounds {
            rest();
            in_session.time(|| run(&session));
        }
        row(&format!("Bare `bash -c true`, {pace} (baseline)"), &baseline, None);
        row(&format!("`/command` with `true`, {pace}"), &command, Some(&baseline));
        row(&format!("`true` in a `/session`, {pace}"), &in_session, Some(&baseline));
    }
}

/// Proves that all of the output came.
struct Newlines(usize);

impl Write for Newlines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += memchr::memchr_iter(b'\n', bytes).count();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn through_sed(code: &str) {
    let mut pipeline = bash(&format!("{code} | sed 's/.*/{{text:&}}/'"));
    // The locale in which sed is fastest.
    pipeline.env("LC_ALL", "C");
    let (mut child, mut newlines) = (pipeline.stdout(Stdio::piped()).spawn().unwrap(), Newlines(0));
    io::copy(&mut child.stdout.take().unwrap(), &mut newlines).unwrap();
    assert!(child.wait().unwrap().success() && newlines.0 == LINES);
}

pub fn stream() {
    const ROUNDS: usize = 15;
    let daemon = Daemon::start(&[]);
    let (mut client, code) = (daemon.client(), format!("seq {LINES}"));
    let isolated = client.create(&json!({ "workspace": { "path": daemon.workspace("w", 1) } }));
    let mut routes = [
        ("`/command`", "/command".into(), json!({ "command": code })),
        ("`/session`", shell_session(&mut client), json!({ "command": code })),
        ("An isolated run", format!("{isolated}/run"), json!({ "code": code })),
    ]
    .map(|(name, url, body)| (name, url, body.to_string(), Samples::default()));
    let mut baseline = Samples::default();
    for _ in 0..ROUNDS {
        sleep(PAUSE);
        baseline.time(|| through_sed(&code));
        for (_, url, body, samples) in &mut routes {
            sleep(PAUSE);
            let mut newlines = Newlines(0);
            samples.time(|| client.copy("POST", url, body, &mut newlines));
            assert!(newlines.0 > 2 * LINES);
        }
    }
    header();
    row(&format!("`{code}` through sed (baseline)"), &baseline, None);
    for (name, _, _, samples) in &routes {
        row(name, samples, Some(&baseline));
    }
}
