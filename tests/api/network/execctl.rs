//! `--allow`, `--host-port` and `forward`.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::ports::serve;
use super::{CURL, offline, online, rules};
use crate::support::{Daemon, host};

const EXECCTL: &str = env!("CARGO_BIN_EXE_execctl");

#[test]
fn try_reaches_only_what_is_allowed_and_says_what_was_refused() {
    online(|internet| {
        let place = Daemon::builder();
        let code = format!(
            "{}\nmkdir project scratch; export TMPDIR=$PWD/scratch HOME=$PWD/home; cd project
             {EXECCTL} try --allow site.test,six.test -c '{CURL} site.test/address && ! {CURL} other.test' 2>&1",
            internet.resolver_mounts()
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "bash", "-ec", &code]).env_clear().env("PATH", "/usr/bin:/bin:/usr/sbin");
        let output = command.current_dir(place.path("")).stdin(Stdio::null()).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{output:?}");
        assert!(text.contains("203.0.113.10") && text.contains("The network refused other.test."), "{text}");
    });
}

#[test]
fn forward_joins_a_local_port_to_a_sessions() {
    offline(|| {
        let daemon = Daemon::builder().env("EXECD_ACCESS_TOKEN", "sesame").start();
        let workspace = daemon.workspace("head -c 1M /dev/urandom >file");
        let execctl = format!("{EXECCTL} --url {} --token sesame", daemon.address);
        let created =
            host(&workspace, &format!("{execctl} create --json --allow '*.site.test' --host-port 9000"));
        let session = daemon.attach(serde_json::from_str::<Value>(&created).unwrap());
        let policy = json!({ "defaultAction": "deny", "egress": rules("allow", &["*.site.test"]), "host_ports": [9000] });
        assert_eq!(session.created["network"], policy);

        let id = session.created["session_id"].as_str().unwrap();
        let forked = host(&workspace, &format!("{execctl} fork {id} --json --allow other.test"));
        let forked: Value = serde_json::from_str(&forked).unwrap();
        assert_eq!(forked["sessions"][0]["network"]["egress"], rules("allow", &["other.test"]));
        for other in ["--no-net", "--share-net"] {
            let refusal = host(&workspace, &format!("! {execctl} fork {id} --allow a.test {other} 2>&1"));
            assert!(refusal.contains("cannot be used with"), "{refusal}");
        }

        let mut command = Command::new("bash");
        command.args(["-c", &format!("exec timeout 120 {execctl} forward {id} 0:8000")]);
        let mut forward = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let first_line = |stream: &mut dyn Read| BufReader::new(stream).lines().next().unwrap().unwrap();
        let address = first_line(forward.stdout.as_mut().unwrap());
        host(&workspace, &format!("! {CURL} --noproxy '*' {address}/file"));
        assert!(first_line(forward.stderr.as_mut().unwrap()).contains("8000: Connection refused"));
        serve(&session, "127.0.0.1", 8000);
        host(&workspace, &format!("for _ in 1 2; do {CURL} --noproxy '*' {address}/file | cmp - file; done"));
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&forward),
            rustix::process::Signal::TERM,
        )
        .unwrap();
        forward.wait().unwrap();
    });
}

#[test]
fn doctor_and_create_agree_on_whether_networks_work() {
    offline(|| {
        for (prelude, works) in [("", true), (r#"set -- setpriv --bounding-set=-net_admin "$@""#, false)] {
            let daemon = Daemon::builder().prelude(prelude).start();
            let workspace = daemon.workspace("");
            let report = host(&workspace, &format!("{EXECCTL} --url {} doctor --json", daemon.address));
            let report: Value = serde_json::from_str(&report).unwrap();
            let checks = report["checks"].as_array().unwrap();
            let check = checks.iter().find(|check| check["name"] == "Egress policies").unwrap();
            assert_eq!([&check["ok"], &report["capabilities"]["network_supported"]], [works; 2]);
            assert_eq!([check["detail"].is_null(), check["fix"].is_null()], [works; 2], "{check}");
            let reply = daemon.try_create(json!({ "workspace": { "path": workspace }, "network": {} }));
            assert_eq!(reply.status, if works { 201 } else { 503 }, "{}", reply.text());
        }
    });
}
