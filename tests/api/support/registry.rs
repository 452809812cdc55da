//! Debian's `docker-registry`, on a loopback port of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::json;
use tempfile::TempDir;

use super::{eventually, host};

pub const USERNAME: &str = "ada";
pub const PASSWORD: &str = "correct:horse-7f3a";
/// The registry reads only bcrypt. This has its lowest cost.
const PASSWORD_HASH: &str = "$2b$04$abcdefghijklmnopqrstuuLK6xtEPBmYeltk7j8Hv00C5nx7KUMs2";

const MAKE_CERTIFICATES: &str = "
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    $new -subj /CN=authority -keyout ca.key -out ca.pem
    $new -subj /CN=registry -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:registry.test";

pub struct Registry {
    child: Child,
    /// Host and port.
    pub address: String,
    directory: TempDir,
}

impl Registry {
    pub fn plain() -> Self {
        Self::start(false)
    }

    /// It wants `USERNAME` and `PASSWORD`. Its certificate is also good for the name `registry.test`.
    pub fn with_tls_and_password() -> Self {
        Self::start(true)
    }

    fn start(is_secure: bool) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let mut config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": path("storage") } },
            "http": { "addr": "127.0.0.1:0" },
        });
        if is_secure {
            host(directory.path(), MAKE_CERTIFICATES);
            fs::write(path("passwords"), format!("{USERNAME}:{PASSWORD_HASH}\n")).unwrap();
            config["http"]["tls"] = json!({ "certificate": path("server.pem"), "key": path("server.key") });
            config["auth"] = json!({ "htpasswd": { "realm": "test", "path": path("passwords") } });
        }
        fs::write(path("config.yml"), config.to_string()).unwrap();
        let log = File::create(path("log")).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(path("config.yml")).stdout(log.try_clone().unwrap()).stderr(log);
        let child = command.spawn().expect("THESE TESTS NEED docker-registry");
        let mut registry = Self { child, address: String::new(), directory };
        eventually("the registry listens", || {
            let log = registry.log();
            assert!(registry.child.try_wait().unwrap().is_none(), "{log}");
            let announced = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once(['"', ',']));
            registry.address = announced.map(|(address, _)| address.into()).unwrap_or_default();
            announced.is_some()
        });
        registry
    }

    /// `name` is a repository, perhaps with a tag.
    pub fn uri(&self, name: &str) -> String {
        format!("{}/{name}", self.address)
    }

    pub fn ca_file(&self) -> PathBuf {
        self.directory.path().join("ca.pem")
    }

    fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    /// Puts an OCI archive in the registry with skopeo. `format` is `oci` or `v2s2`. Returns the digest.
    pub fn upload(&self, archive: &Path, name: &str, format: &str) -> String {
        let flags = format!("--dest-tls-verify=false --dest-creds {USERNAME}:{PASSWORD} --format {format}");
        let places = format!("oci-archive:{} docker://{}", archive.display(), self.uri(name));
        host(
            self.directory.path(),
            &format!("skopeo copy -q --digestfile digest {flags} {places}; cat digest"),
        )
    }

    /// Has skopeo fetch an image, which checks every digest, and write it to `target`, such as `oci:layout:tag`.
    pub fn download(&self, name: &str, target: &str) {
        let flags = format!("--src-tls-verify=false --src-creds {USERNAME}:{PASSWORD}");
        host(self.directory.path(), &format!("skopeo copy -q {flags} docker://{} {target}", self.uri(name)));
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- registry log ---\n{}", self.log());
        }
    }
}
