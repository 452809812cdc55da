//! Pulls from Debian's `docker-registry` on loopback, beside `tar xzf` of the same layer.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use serde_json::json;

use crate::baselines::{bash, succeed};
use crate::daemon::{Daemon, memory_kb, terminate};
use crate::report::{Samples, header, row};

const ROUNDS: usize = 7;
const LAYOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-images/layout");

struct Registry {
    child: Child,
    address: String,
}

impl Registry {
    /// It has the image `source` of an OCI layout, under the name `task`.
    fn with(source: &str, scratch: &Path) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let storage = json!({ "filesystem": { "rootdirectory": scratch.join("registry") } });
        let config = json!({ "version": "0.1", "storage": storage, "http": { "addr": address } });
        fs::write(scratch.join("config.yml"), config.to_string()).unwrap();
        let log = File::create(scratch.join("log")).unwrap();
        let mut serve = Command::new("docker-registry");
        serve.args(["serve", "config.yml"]).current_dir(scratch).stdout(log.try_clone().unwrap()).stderr(log);
        let mut registry = Self { child: serve.spawn().expect("this needs docker-registry"), address };
        while TcpStream::connect(&registry.address).is_err() {
            assert!(registry.child.try_wait().unwrap().is_none(), "the registry has ended");
            std::thread::sleep(Duration::from_millis(10));
        }
        let places = [format!("oci:{source}"), format!("docker://{}/task", registry.address)];
        succeed(Command::new("skopeo").args(["copy", "-q", "--dest-tls-verify=false"]).args(places));
        registry
    }

    /// Times a pull by a new daemon, and returns the most memory that it had resident, in MB.
    fn pull(&self, samples: &mut Samples) -> u64 {
        let daemon = Daemon::start(&[]);
        let body = json!({ "uri": format!("{}/task", self.address) }).to_string();
        rustix::fs::sync();
        let events = samples.time(|| daemon.client().call("POST", "/v1/images/pull", &body));
        assert!(events.contains("execution_complete"), "{events}");
        memory_kb(daemon.pid(), "status", "VmHWM:") / 1000
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        terminate(&mut self.child);
    }
}

pub fn pull() {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let run = |code: &str| succeed(bash(code).current_dir(&scratch));
    let registry = Registry::with(&format!("{LAYOUT}:debian"), scratch.path());
    // The largest blob is the image's only layer.
    run("ln \"$(ls -S registry/docker/registry/v2/blobs/*/*/*/data | head -1)\" layer.tar.gz");
    let [mut pulls, mut baseline] = <[Samples; 2]>::default();
    let mut peak = 0;
    for _ in 0..ROUNDS {
        run("rm -rf tree; mkdir tree; sync");
        baseline.time(|| run("tar xzf layer.tar.gz -C tree"));
        peak = peak.max(registry.pull(&mut pulls));
    }
    header();
    row("`tar xzf` of the Debian image's layer (baseline)", &baseline, None);
    row("Pull the Debian image", &pulls, Some(&baseline));
    println!("\nThe daemon had at most {peak} MB resident.");
}

pub fn pull_large() {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let make = "set -e; head -c 2G /dev/urandom >data; tar cf layer.tar --remove-files data
        umoci init --layout layout; umoci new --image layout:large
        umoci raw add-layer --image layout:large layer.tar; rm layer.tar";
    succeed(bash(make).current_dir(&scratch));
    let registry = Registry::with(&format!("{}/layout:large", scratch.path().display()), scratch.path());
    fs::remove_dir_all(scratch.path().join("layout")).unwrap();
    let mut pulls = Samples::default();
    let peak = registry.pull(&mut pulls);
    header();
    row("Pull a 2 GiB layer that does not compress", &pulls, None);
    println!("\nThe daemon had at most {peak} MB resident.");
}
