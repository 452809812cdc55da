//! The eBPF audit, with real events. Each daemon has a new cgroup, and observes nothing else.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Builder, Daemon, UNPRIVILEGED, eventually, host};

const FILE: &str = "log/audit.jsonl";

struct Cgroup(PathBuf);

impl Cgroup {
    fn new() -> Self {
        let mounts = host(Path::new("/"), "findmnt -nt cgroup2 -o TARGET || true");
        let mount = mounts.lines().next().expect("THESE TESTS NEED cgroup2 TO BE MOUNTED");
        Self(tempfile::Builder::new().prefix("execd-test-").tempdir_in(mount).unwrap().keep())
    }

    /// Shell code that moves its shell here.
    fn enter(&self) -> String {
        format!("echo $$ >{}/cgroup.procs", self.0.display())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        eventually("the cgroup is removed", || {
            let _ = fs::remove_dir(self.0.join("child"));
            fs::remove_dir(&self.0).is_ok()
        });
    }
}

struct Audited {
    daemon: Daemon,
    cgroup: Cgroup,
}

impl Audited {
    fn start() -> Self {
        Self::with("", |builder| builder)
    }

    fn with(prelude: &str, adjust: impl FnOnce(Builder) -> Builder) -> Self {
        let cgroup = Cgroup::new();
        let builder = Daemon::builder()
            .prelude(&format!("{}\n{prelude}", cgroup.enter()))
            .env("OPENSANDBOX_ID", "box-1")
            .env("EXECD_HOST", "127.0.0.1")
            .env("EXECD_AUDIT", "true")
            .env("EXECD_AUDIT_FILE", &format!("{{dir}}/{FILE}"));
        Self { daemon: adjust(builder).start(), cgroup }
    }

    /// Runs `code` on the host, in the daemon's cgroup and directory.
    #[track_caller]
    fn run(&self, code: &str) -> String {
        host(&self.daemon.path(""), &format!("{}\n{code}", self.cgroup.enter()))
    }

    fn state(&self) -> Value {
        self.daemon.get("/v1/isolated/capabilities").json(200)["hardening"]["ebpf"].clone()
    }

    /// The events so far that have all the fields of `pattern`.
    fn events(&self, pattern: &Value) -> Vec<Value> {
        let text = fs::read_to_string(self.daemon.path(FILE)).unwrap();
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let fits =
            |event: &Value| pattern.as_object().unwrap().iter().all(|(key, value)| event[key] == *value);
        lines.map(|line| serde_json::from_str(line).expect(line)).filter(fits).collect()
    }

    #[track_caller]
    fn event(&self, pattern: Value) -> Value {
        eventually(&format!("the audit holds {pattern}"), || !self.events(&pattern).is_empty());
        self.events(&pattern).remove(0)
    }

    /// The sum of the losses in the log.
    fn lost(&self) -> usize {
        let count = |rest: &str| rest.split_whitespace().next().unwrap().parse::<usize>().unwrap();
        self.daemon.log().split(" lost=").skip(1).map(count).sum()
    }
}

fn listener(address: &str) -> (TcpListener, u16) {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

#[test]
fn events_have_the_id_of_a_runtime_init() {
    let audited = Audited::with("", |builder| builder.env("EXECD_ACCESS_TOKEN", "sesame"));
    audited.daemon.post("/internal/init", json!({ "sandboxId": "box-2", "generation": 1 })).json(200);
    audited.run("ln -s /bin/true marker; ./marker");
    assert_eq!(audited.event(json!({ "filename": "./marker" }))["sandbox_id"], "box-2");
}

#[test]
fn an_exec_is_recorded_with_its_envelope() {
    let audited = Audited::start();
    assert_eq!(audited.state(), json!({ "state": "active" }));
    let before = SystemTime::now();
    let pids = audited.run("ln -s /bin/true marker; ./marker & echo $! $$; wait");
    let (pid, ppid) = pids.trim().split_once(' ').unwrap();
    let event = audited.event(json!({ "filename": "./marker" }));
    let time = humantime::parse_rfc3339(event["ts"].as_str().unwrap()).unwrap();
    assert!(before <= time && time <= SystemTime::now(), "{event}");
    let expected = json!({
        "ts": event["ts"], "event": "exec", "sandbox_id": "box-1", "comm": "marker", "filename": "./marker",
        "pid": pid.parse::<u32>().unwrap(), "ppid": ppid.parse::<u32>().unwrap(),
    });
    assert_eq!(event, expected);
    assert_eq!(fs::metadata(audited.daemon.path(FILE)).unwrap().permissions().mode() & 0o777, 0o600);

    audited.run(r#"name=$'a"\n\xff'; ln -s /bin/true "$name"; "./$name""#);
    audited.event(json!({ "filename": "./a\"\n\u{fffd}", "comm": "a\"\n\u{fffd}" }));
    let longest = format!("{}bin/true", "/".repeat(4087));
    audited.run(&longest);
    audited.event(json!({ "filename": longest }));
}

#[test]
fn connects_are_recorded_for_both_families() {
    let audited = Audited::start();
    for (listen, dial) in [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")] {
        let (_listener, port) = listener(listen);
        let pid: u32 =
            audited.run(&format!("exec 3<>/dev/tcp/{dial}/{port}; echo $$")).trim().parse().unwrap();
        let pattern = json!({ "event": "connect", "pid": pid });
        let event = audited.event(pattern.clone());
        assert_eq!(json!([event["dst_ip"], event["dst_port"], event["proto"]]), json!([listen, port, "tcp"]));
        assert_eq!(audited.events(&pattern).len(), 1);
    }
}

#[test]
fn privilege_changes_are_recorded() {
    let audited = Audited::with("mkdir suid; mount -t tmpfs tmpfs suid", |builder| builder);
    let as_user = format!("setpriv --reuid={UNPRIVILEGED} --regid={UNPRIVILEGED} --clear-groups");
    audited.run(&format!("{as_user} true"));
    audited.event(json!({ "event": "privilege", "comm": "setpriv", "old_uid": 0, "new_uid": UNPRIVILEGED }));
    audited.event(json!({ "comm": "setpriv", "old_gid": 0, "new_gid": UNPRIVILEGED }));

    // A setuid program changes only the effective uid.
    audited.daemon.in_namespace(&format!(
        "{}; cd {}; install -m 4755 /bin/true raised; {as_user} env ./raised",
        audited.cgroup.enter(),
        audited.daemon.path("suid").display()
    ));
    let raised = audited
        .event(json!({ "comm": "raised", "new_uid": UNPRIVILEGED, "old_euid": UNPRIVILEGED, "new_euid": 0 }));
    assert!(raised["cap_added"].as_array().unwrap().contains(&json!("CAP_CHOWN")), "{raised}");

    // The very first call of a new process counts too.
    audited.run("python3 -c 'import os; os.wait() if os.fork() else os.setgid(77)'");
    assert_eq!(audited.event(json!({ "old_gid": 0, "new_gid": 77 })).get("cap_added"), None);
    assert_eq!(audited.events(&json!({ "event": "privilege", "comm": "install" })), [] as [Value; 0]);
}

#[test]
fn only_the_daemons_cgroup_and_those_below_it_are_observed() {
    let (audited, sibling) = (Audited::start(), Cgroup::new());
    let (_listener, port) = listener("127.0.0.1");
    let act =
        |gid| format!("setpriv --regid={gid} --keep-groups bash -c 'exec 3<>/dev/tcp/127.0.0.1/{port}'");
    let outsider = audited.daemon.workspace("");
    let outsider: u32 =
        host(&outsider, &format!("{}; echo $$; exec {}", sibling.enter(), act(71))).trim().parse().unwrap();
    let child = audited.cgroup.0.join("child");
    audited.run(&format!("mkdir {0}; echo $$ >{0}/cgroup.procs; {1}", child.display(), act(72)));

    let insider = audited.event(json!({ "new_gid": 72 }))["pid"].clone();
    audited.event(json!({ "event": "exec", "pid": insider }));
    audited.event(json!({ "dst_port": port, "pid": insider }));
    assert_eq!(audited.events(&json!({ "pid": outsider })), [] as [Value; 0]);
}

#[test]
fn events_from_a_session_carry_its_id() {
    // As in a container: own pid and cgroup namespaces, and no CAP_SYS_PTRACE.
    let contained = "exec unshare --pid --cgroup --fork --kill-child --mount-proc \
        setpriv --bounding-set=-sys_ptrace \"$@\"";
    for prelude in ["", contained] {
        let audited = Audited::with(prelude, |builder| builder);
        let (_listener, port) = listener("127.0.0.1");
        let workspace = audited.daemon.workspace("");
        let create = |uid_mode| {
            let body = json!({ "workspace": { "path": workspace }, "share_net": true, "uid_mode": uid_mode });
            audited.daemon.create(body)
        };
        let sessions = ["setpriv", "userns", "setpriv"].map(create);
        for (index, session) in sessions.iter().enumerate() {
            session.ok(&format!("ln -s /bin/true m{index}; ./m{index}; (exec 3<>/dev/tcp/127.0.0.1/{port})"));
            let id = &session.created["session_id"];
            assert_eq!(audited.event(json!({ "filename": format!("./m{index}") }))["session_id"], *id);
            audited.event(json!({ "dst_port": port, "session_id": id }));
        }

        audited.run("ln -s /bin/true on-host; ./on-host");
        sessions[0].ok("ln -s /bin/true last; ./last");
        audited.event(json!({ "filename": "./last" }));
        let on_host = audited.events(&json!({ "filename": "./on-host" }));
        if prelude.is_empty() {
            assert_eq!(on_host[0].get("session_id"), None);
        } else {
            assert_eq!(on_host, [] as [Value; 0], "the daemon cannot see this process");
            audited.event(json!({ "event": "exec", "ppid": 1 }));
        }
    }
}

#[test]
fn rotation_keeps_three_backups_and_sessions_see_none() {
    let prelude =
        format!("mkdir log; echo old >{FILE}.2; touch -d '8 days ago' {FILE}.2; echo new >{FILE}.1");
    let audited = Audited::with(&prelude, |builder| builder.env("EXECD_POOL_SIZE", "0"));
    let directory = audited.daemon.path("log");
    assert_eq!(host(&directory, "cat audit.jsonl.?"), "new\n");
    // This profile shares /tmp, where the files are.
    let session = audited
        .daemon
        .create(json!({ "workspace": { "path": audited.daemon.workspace("") }, "profile": "balanced" }));
    for round in 1..=5 {
        // Only this test's own commands cause events now.
        session.ok(&format!("ln -s /bin/true before{round}; ./before{round}"));
        audited.event(json!({ "filename": format!("./before{round}") }));
        host(&directory, &format!("echo {round} >audit.jsonl; truncate -s 100M audit.jsonl"));
        session.ok(&format!("./before{round}"));
        eventually("the file is rotated", || host(&directory, "head -c1 audit.jsonl") == "{");
        let seen = session
            .ok(&format!("cd {}; ls; cat * 2>/dev/null | wc -c; cd - >/dev/null", directory.display()));
        assert_eq!(seen, "audit.jsonl\naudit.jsonl.1\naudit.jsonl.2\naudit.jsonl.3\n0\n");
    }
    assert_eq!(host(&directory, "head -qc1 audit.jsonl.*"), "543");
}

#[test]
fn every_event_is_written_or_counted_as_lost() {
    let mut audited = Audited::with("", |builder| {
        builder
            .env("EXECD_AUDIT_OBSERVE", "privilege")
            .env("EXECD_ISOLATOR", "bwrap")
            .env("EXECD_BWRAP_PATH", "/absent")
    });
    let pid = audited.daemon.pid();
    audited.run(&format!(
        "kill -STOP {pid}; trap 'kill -CONT {pid}' EXIT
        python3 -c 'import os\nfor n in range(30000): os.setegid(n + 1)'"
    ));
    assert!(audited.daemon.signal(Signal::TERM).success());
    let written = audited.events(&json!({})).len();
    assert!((8000..30000).contains(&written), "{written}");
    eventually("the rest is logged as lost", || written + audited.lost() == 30000);
}

#[test]
fn a_full_disk_loses_whole_lines_and_recording_resumes() {
    let audited = Audited::with("mkdir log; mount -t tmpfs -o size=64k tmpfs log", |builder| builder);
    let in_log = |code: &str| {
        audited.daemon.in_namespace(&format!("cd {}; {code}", audited.daemon.path("log").display()))
    };
    audited.run("python3 -c 'import os\nfor n in range(1000): os.setegid(n + 1)'");
    eventually("the loss is logged", || audited.daemon.log().contains("No space left on device"));
    assert!(audited.lost() > 0);
    in_log("mount -o remount,size=1m \"$PWD\"");
    audited.run("ln -s /bin/true resumed; ./resumed");
    eventually("recording resumes", || in_log("cat audit.jsonl").contains("./resumed"));
    for line in in_log("cat audit.jsonl").lines() {
        serde_json::from_str::<Value>(line).expect(line);
    }
}

#[test]
fn the_isolation_config_sets_the_audit_up() {
    let toml = format!("[ebpf]\nenabled = true\nobserve = [\"connect\"]\naudit_file = \"{{dir}}/{FILE}\"");
    let audited = Audited::with(&format!("echo '{toml}' >isolation.toml"), |builder| {
        builder
            .env("EXECD_AUDIT", "")
            .env("EXECD_AUDIT_FILE", "")
            .args(["--isolation-config", "isolation.toml"])
    });
    assert_eq!(audited.state(), json!({ "state": "active" }));
    let (_listener, port) = listener("127.0.0.1");
    audited.run(&format!("setpriv --regid=71 --keep-groups true; exec 3<>/dev/tcp/127.0.0.1/{port}"));
    audited.event(json!({ "dst_port": port }));
    assert_eq!(audited.events(&json!({})), audited.events(&json!({ "event": "connect" })));
}

#[test]
fn what_is_missing_is_reported_and_never_blocks_start_up() {
    let no_capabilities = "exec setpriv --bounding-set=-sys_admin,-perfmon \"$@\"";
    let only_bpf = "exec setpriv --bounding-set=-all,+bpf,+perfmon \"$@\"";
    for (prelude, state, reason) in [
        ("unset EXECD_AUDIT", "disabled", "not enabled"),
        (no_capabilities, "unsupported", "CAP_PERFMON"),
        ("mount -t tmpfs tmpfs /sys/kernel/btf", "unsupported", "BTF"),
        ("mkdir log; mkfifo log/audit.jsonl", "unsupported", "not a regular file"),
        ("export EXECD_AUDIT_OBSERVE=open", "unsupported", "\"open\""),
        ("export EXECD_AUDIT_OBSERVE=exec,open", "degraded", "\"open\""),
        (&format!("unset OPENSANDBOX_ID; {only_bpf}"), "degraded", "OPENSANDBOX_ID"),
    ] {
        let audited = Audited::with(prelude, |builder| builder);
        let report = audited.state();
        assert_eq!(report["state"], state, "{prelude}: {report}");
        assert!(report["message"].as_str().unwrap().contains(reason), "{prelude}: {report}");
        if state == "degraded" {
            audited.run("/bin/true");
            audited.event(json!({ "filename": "/bin/true" }));
        } else {
            let held = host(
                Path::new("/proc"),
                &format!("cd {}; ls -l fd/ || true; cat task/*/comm || true", audited.daemon.pid()),
            );
            assert!(!held.contains("anon_inode:bpf") && !held.contains("\naudit\n"), "{prelude}: {held}");
            assert!(!audited.daemon.path(FILE).is_file());
        }
    }
}
