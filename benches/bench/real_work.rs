//! What a session costs real work: a Python test suite and a `git status` in an image, beside the same in podman.

use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::baselines::{bash, succeed};
use crate::daemon::Daemon;
use crate::podman::{Podman, built_image};
use crate::report::{Samples, header, row};
use crate::sessions::PAUSE;

const ROUNDS: usize = 15;
const IMAGE: &str = "project:latest";
/// Adds the directory `project` to the Debian image, as a repository with 500 tests that use files and processes.
const BUILD_IMAGE: &str = r#"set -e
for n in $(seq 100); do cat >project/test_$n.py <<END
import json, pathlib, subprocess, tempfile, unittest
class Case(unittest.TestCase):
    def test_read(self): self.assertIn("file", pathlib.Path("d0/f1.txt").read_text())
    def test_list(self): self.assertEqual(len(list(pathlib.Path("d1").iterdir())), 100)
    def test_json(self): self.assertEqual(json.loads(json.dumps([$n] * 1000))[0], $n)
    def test_child(self): self.assertEqual(subprocess.check_output(["echo", "$n"]), b"$n\n")
    def test_write(self):
        with tempfile.TemporaryDirectory() as path: self.assertEqual(pathlib.Path(path, "f").write_text("x"), 1)
END
done
(cd project; git init -q; git add .; git -c gc.auto=0 -c user.name=n -c user.email=e commit -qm files)
tar -cf layer.tar project; cp -r "$LAYOUT" layout; umoci raw add-layer --image layout:debian layer.tar
skopeo copy --quiet oci:layout:debian docker-archive:image.tar:project:latest"#;

/// The code prints how long the work itself took.
fn timed(work: &str) -> String {
    format!(
        "cd /project; began=${{EPOCHREALTIME/.}}; {work} >/dev/null 2>&1 && echo took $((${{EPOCHREALTIME/.}} - began)) us"
    )
}

fn printed_time(output: &str) -> Duration {
    let digits = output.split_once("took ").and_then(|(_, rest)| rest.split(' ').next());
    Duration::from_micros(digits.unwrap_or_else(|| panic!("the work failed: {output}")).parse().unwrap())
}

pub fn real_work() {
    let daemon = Daemon::start(&[]);
    let scratch = daemon.workspace("project", 10_000).with_file_name("");
    succeed(bash(BUILD_IMAGE).env("LAYOUT", built_image("layout")).current_dir(&scratch));
    let podman = Podman::start();
    succeed(podman.command().args(["load", "--quiet", "--input"]).arg(scratch.join("image.tar")));
    daemon.load(&scratch.join("image.tar"));
    rustix::fs::sync();
    let mut client = daemon.client();
    header();
    for (name, work) in
        [("500 Python tests", "python3 -m unittest"), ("`git status` of 10,000 files", "git status")]
    {
        let code = timed(work);
        let [mut their_whole, mut their_work, mut our_whole, mut our_work] = <[Samples; 4]>::default();
        for _ in 0..ROUNDS {
            sleep(PAUSE);
            let mut run = podman.run();
            run.args(["--rm", IMAGE, "bash", "-c", &code]).stdout(Stdio::piped());
            let output = their_whole.time(|| run.output().unwrap());
            their_work.add(printed_time(&String::from_utf8_lossy(&output.stdout)));
            sleep(PAUSE);
            our_work.add(printed_time(&our_whole.time(|| {
                let session = client.create(&json!({ "image": IMAGE }));
                let events =
                    client.call("POST", &format!("{session}/run"), &json!({ "code": code }).to_string());
                client.call("DELETE", &session, "");
                events
            })));
        }
        row(&format!("{name}, timed inside podman (baseline)"), &their_work, None);
        row("The same, timed inside a session", &our_work, Some(&their_work));
        row(&format!("{name}, with podman's start and end (baseline)"), &their_whole, None);
        row("The same, with the session's create and delete", &our_whole, Some(&their_whole));
    }
}
