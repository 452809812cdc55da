//! Private networks. Each test has a network namespace of its own, with no route out. Those that need an
//! "internet" join it to a second one, in which `internet.py` serves.

mod clients;
mod execctl;
mod limits;
mod policy;
mod ports;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Builder, Daemon, Reply, Session, host};

/// The daemon's side of the link. All addresses here are set aside for documentation.
const HOST_ADDRESS: &str = "203.0.113.2";
const ZONE: &str = "\
site.test 203.0.113.10
www.site.test 203.0.113.10
neighbour.test 203.0.113.10
other.test 203.0.113.11
six.test 2001:db8::10
both.test 203.0.113.12 2001:db8::12
host.test 203.0.113.2 2001:db8::2
";
const CURL: &str = "curl -qfsS";

/// A process in a new network namespace. It ends with its input.
struct Namespace(Child);

impl Namespace {
    /// Returns once `code` has printed a line.
    fn running(directory: &Path, code: &str) -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "bash", "-ec", &format!("ip link set lo up; {code}")]).current_dir(directory);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
        let namespace = Self(child);
        assert!(line.is_some(), "`{code}` failed");
        namespace
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Runs `test` on a thread that has only a loopback. Its threads and child processes inherit that.
fn offline(test: impl FnOnce() + Send) {
    let namespace = Namespace::running(Path::new("/"), "echo; exec cat");
    let handle = File::open(format!("/proc/{}/ns/net", namespace.0.id())).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            move_into_link_name_space(handle.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            test();
        });
    });
}

struct Internet {
    _servers: Namespace,
    directory: TempDir,
}

/// As `offline`, with a link to an `Internet`.
fn online(test: impl FnOnce(&Internet) + Send) {
    offline(|| test(&Internet::start()));
}

impl Internet {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("internet.py"), include_str!("internet.py")).unwrap();
        fs::write(directory.path().join("zone"), ZONE).unwrap();
        host(
            directory.path(),
            "mkdir www; touch queries
             openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site.test \
                 -addext subjectAltName=DNS:site.test,DNS:www.site.test,DNS:neighbour.test \
                 -keyout key.pem -out certificate.pem",
        );
        let servers = Namespace::running(directory.path(), "exec /usr/bin/python3 internet.py");
        let pid = servers.0.id();
        let link = format!(
            "ip link add wan type veth peer name wan netns {pid}
             ip address add {HOST_ADDRESS}/24 dev wan
             ip address add 2001:db8::2/64 dev wan nodad
             ip link set wan up
             for last in 10 11 12; do
                 echo address add 203.0.113.$last/24 dev wan
                 echo address add 2001:db8::$last/64 dev wan nodad
                 echo link set wan up
             done | nsenter --net --target {pid} ip -batch -
             {CURL} --noproxy '*' --retry 5 --retry-all-errors 203.0.113.10/address '[2001:db8::10]/address'"
        );
        host(directory.path(), &link);
        Self { _servers: servers, directory }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Code for a private mount namespace, after which the only resolver is this internet's.
    fn resolver_mounts(&self) -> String {
        format!(
            "cd {}; echo nameserver 203.0.113.10 >resolv.conf; echo 127.0.0.1 localhost >hosts
             {{ grep -v ^hosts: /etc/nsswitch.conf; echo hosts: files dns; }} >nsswitch.new; mv nsswitch.new nsswitch.conf
             for file in resolv.conf hosts nsswitch.conf; do mount --bind $file /etc/$file; done
             if [ -d /run/nscd ]; then mount -t tmpfs none /run/nscd; fi; cd - >/dev/null",
            self.directory.path().display()
        )
    }

    fn daemon(&self) -> Builder {
        Daemon::builder().prelude(&self.resolver_mounts())
    }

    /// A session whose workspace holds the servers' certificate, as `ca.pem`.
    fn session<'a>(&self, daemon: &'a Daemon, network: Value) -> Session<'a> {
        let workspace = daemon.workspace(&format!("cp {} ca.pem", self.path("certificate.pem").display()));
        daemon.create(json!({ "workspace": { "path": workspace }, "network": network }))
    }
}

fn allowing(targets: &[&str]) -> Value {
    json!({ "egress": rules("allow", targets) })
}

fn rules(action: &str, targets: &[&str]) -> Value {
    targets.iter().map(|target| json!({ "action": action, "target": target })).collect()
}

/// `suffix` follows `S/network`.
fn change(session: &Session, method: &str, suffix: &str, body: Value) -> Reply {
    session.daemon.request(
        method,
        &format!("{}/network{suffix}", session.url),
        &[],
        body.to_string().as_bytes(),
    )
}

/// Each as "reason name address port", without the parts that it lacks.
fn denials(session: &Session) -> Vec<String> {
    let describe = |denial: &Value| {
        let parts = ["reason", "name", "address", "port"].into_iter().filter_map(|key| denial.get(key));
        parts.map(|part| part.to_string().replace('"', "")).collect::<Vec<_>>().join(" ")
    };
    session.get("/network/denied").json(200)["denied"].as_array().unwrap().iter().map(describe).collect()
}

/// The address at which the server was reached.
#[track_caller]
fn fetch(session: &Session, site: &str) -> String {
    session.ok(&format!("{CURL} --cacert ca.pem {site}/address")).trim().into()
}

/// Checks that the request fails, and how that is recorded.
#[track_caller]
fn assert_refused(session: &Session, site: &str, denial: &str) {
    session.fails(&format!("{CURL} --cacert ca.pem {site}/address"));
    assert_eq!(denials(session).last().map(String::as_str), Some(denial), "{site}");
}
