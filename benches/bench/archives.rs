//! Loads archives into an empty store, beside `tar xzf` of the same layer.

use std::path::Path;
use std::process::Command;

use crate::baselines::{bash, succeed};
use crate::daemon::{Daemon, memory_kb};
use crate::podman::built_image;
use crate::report::{Samples, header, row};

const ROUNDS: usize = 7;
const LARGE_ROUNDS: usize = 3;

/// Times a load by a new daemon, and returns the most memory that it had resident, in MB.
fn time_load(archive: &Path, samples: &mut Samples) -> u64 {
    let daemon = Daemon::start(&[]);
    let mut curl = Command::new("curl");
    curl.args(["-fsS", "--noproxy", "*", "-o", "/dev/null", "-X", "POST", "-T"]).arg(archive);
    curl.arg(format!("http://{}/v1/images/load?uri=task", daemon.address));
    rustix::fs::sync();
    samples.time(|| succeed(&mut curl));
    memory_kb(daemon.pid(), "status", "VmHWM:") / 1000
}

/// `prepare` makes each of `archives`, and their only layer as `layer.tar.gz`.
fn compare(image: &str, prepare: &str, archives: &[(&str, &str)], rounds: usize) {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let run = |code: &str| {
        succeed(bash(&format!("set -e; {code}")).env("IMAGES", built_image("")).current_dir(&scratch))
    };
    run(prepare);
    let mut baseline = Samples::default();
    let mut loads: Vec<_> = archives.iter().map(|_| Samples::default()).collect();
    let mut peak = 0;
    for _ in 0..rounds {
        run("mkdir tree; sync");
        baseline.time(|| run("tar xzf layer.tar.gz -C tree"));
        run("rm -rf tree");
        for ((file, _), samples) in archives.iter().zip(&mut loads) {
            peak = peak.max(time_load(&scratch.path().join(file), samples));
        }
    }
    header();
    row(&format!("`tar xzf` of {image} (baseline)"), &baseline, None);
    for ((_, format), samples) in archives.iter().zip(&loads) {
        row(&format!("Load {image}: {format}"), samples, Some(&baseline));
    }
    println!("\nThe daemon had at most {peak} MB resident.");
}

pub fn load() {
    // The largest blob is Debian's layer.
    let prepare = r#"ln -s "$(ls -S "$IMAGES"/layout/blobs/sha256/* | head -1)" layer.tar.gz; ln -s "$IMAGES"/debian*.tar ."#;
    let archives =
        [("debian.tar", "OCI archive, gzip"), ("debian-docker.tar", "`docker save`, uncompressed")];
    compare("the Debian image", prepare, &archives, ROUNDS);
}

pub fn load_large() {
    let prepare = r#"head -c 2G /dev/urandom >data; tar cf layer.tar --remove-files data
        umoci init --layout layout; umoci new --image layout:large
        umoci raw add-layer --image layout:large layer.tar; rm layer.tar
        tar cf large.tar -C layout .; mv "$(ls -S layout/blobs/sha256/* | head -1)" layer.tar.gz"#;
    compare("a 2 GiB layer of random bytes", prepare, &[("large.tar", "OCI archive, gzip")], LARGE_ROUNDS);
}
