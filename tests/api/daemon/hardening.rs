//! The floor under host processes, observed from inside them.

use std::os::unix::fs::MetadataExt;

use execd_conf::Settings;
use serde_json::{Value, json};

use crate::support::{Builder, Daemon, UNPRIVILEGED, eventually, host};

const STATUS: &str = "awk '/^(CapEff|CapBnd|CapAmb|NoNewPrivs|Seccomp):/ { sub(/^0+/, \"\", $2); print $2 + 0 }' /proc/self/status | xargs";

fn command(daemon: &Daemon, code: &str) -> (i64, String) {
    let run = daemon.stream("/command", json!({ "command": format!("{{ {code}\n}} 2>&1") })).finish();
    (run.exit_code(), run.stdout())
}

fn layer(daemon: &Daemon, name: &str) -> Value {
    daemon.get("/v1/isolated/capabilities").json(200)["hardening"][name].clone()
}

fn with_toml(text: &str) -> Builder {
    let builder = Daemon::builder().args(["--isolation-config", "{dir}/isolation.toml"]);
    std::fs::write(builder.path("isolation.toml"), text.replace("{dir}", builder.path("").to_str().unwrap()))
        .unwrap();
    builder
}

/// Gives every secret setting a value that holds "sesame".
fn with_secrets(builder: Builder) -> Builder {
    Settings::secret_variables().fold(builder, |builder, name| match name {
        "EXECD_SQL_URL" => builder.env(name, "mysql://root:sesame@127.0.0.1:1/none"),
        "OTEL_EXPORTER_OTLP_HEADERS" => builder.env(name, "key=sesame"),
        "EXECD_ACCESS_TOKEN" => builder.env(name, "sesame"),
        _ => builder.env(name, &format!("sesame-{name}")),
    })
}

#[test]
fn only_hardening_withholds_more_than_the_access_token() {
    let list = "env | grep sesame | cut -d= -f1 | sort | xargs";
    let plain = with_secrets(Daemon::builder()).start();
    assert_eq!(
        command(&plain, list).1,
        "EXECD_METRICS_TOKEN EXECD_SQL_URL JUPYTER_TOKEN OTEL_EXPORTER_OTLP_HEADERS OTEL_EXPORTER_OTLP_METRICS_HEADERS\n"
    );
    let (session, _) = plain.session("");
    assert_eq!(session.ok(list), "\n");

    let builder = with_secrets(Daemon::builder()).args(["--hardening", "--envs-file", "{dir}/envs"]);
    std::fs::write(builder.path("envs"), "COPY=x$EXECD_SQL_URL\n").unwrap();
    let hardened = builder.start();
    assert_eq!(command(&hardened, &format!("{list}; printenv COPY | cut -c1")).1, "\nx\n");
    let own = json!({ "command": "echo $OTEL_EXPORTER_OTLP_HEADERS", "envs": { "OTEL_EXPORTER_OTLP_HEADERS": "a=b" } });
    assert_eq!(hardened.stream("/command", own).finish().stdout(), "a=b\n");
}

/// A change of ids resets the dumpable flag of the memory that it happens in. The files of a process in
/// /proc have its group only while it is dumpable.
#[test]
fn a_command_changes_its_ids_outside_the_daemons_memory() {
    let prelude = format!("set -- setpriv --regid={UNPRIVILEGED} --clear-groups \"$@\"");
    let daemon = Daemon::builder().prelude(&prelude).start();
    let is_dumpable =
        || std::fs::metadata(format!("/proc/{}/environ", daemon.pid())).unwrap().gid() == UNPRIVILEGED;
    assert!(is_dumpable());
    let ids = json!({ "command": "grep ^Uid /proc/self/status | xargs", "uid": UNPRIVILEGED });
    assert_eq!(
        daemon.stream("/command", ids).finish().stdout(),
        format!("Uid:{}\n", format!(" {UNPRIVILEGED}").repeat(4))
    );
    assert!(is_dumpable());
}

#[test]
fn a_child_that_is_stopped_before_its_exec_is_killed() {
    // In a pid namespace of its own, `kill -1` reaches only this daemon's commands.
    let prelude = "set -- unshare --pid --kill-child --mount-proc \"$@\"";
    let daemon = Daemon::builder().prelude(prelude).args(["--init"]).env("EXECD_ACCESS_TOKEN", "t").start();
    let stopper = "test $PPID = 1 && while :; do kill -STOP -1; done 2>/dev/null";
    daemon
        .stream("/command", json!({ "command": stopper, "uid": UNPRIVILEGED, "background": true }))
        .finish();
    // One that is stopped after its exec times out instead. A long path keeps the child busy before it.
    let body = json!({ "argv": ["true"], "uid": UNPRIVILEGED, "timeout": 20, "cwd": "/tmp/..".repeat(500) });
    eventually("one is stopped in time", || {
        let run = daemon.stream("/command", body.clone()).finish();
        run.last()["reason"].is_null() && run.exit_code() != 0
    });
    command(&daemon, "(true &)");
    eventually("no zombie is left", || command(&daemon, "ps -eo state= | grep -c Z").1 == "0\n");
}

#[test]
fn every_kind_of_host_process_gets_the_floor() {
    let look = format!("{STATUS}; env | grep -cE '^(EXECD_(ENVS|ISOLATION)|JUPYTER)|^[A-Z_]*=.*sesame'");
    let entrypoint = format!("({look}) >part; mv part entrypoint; sleep 300");
    let builder = with_secrets(with_toml("[hardening]\nenabled = true"));
    let mut daemon = builder.args(["--init", "--", "sh", "-c", &entrypoint]).start();
    let floor = "0 0 0 1 2\n0\n";
    assert_eq!(command(&daemon, &look).1, floor);

    let shell = daemon.post("/session", json!({})).json(200)["session_id"].clone();
    let run = daemon.stream(&format!("/session/{}/run", shell.as_str().unwrap()), json!({ "command": look }));
    assert_eq!(run.finish().stdout(), floor);

    let terminal =
        daemon.post("/pty", json!({ "command": format!("({look}) >part2; mv part2 terminal") })).json(201);
    let url = format!("ws://{}/pty/{}/ws", daemon.address, terminal["session_id"].as_str().unwrap());
    let mut request = tungstenite::client::IntoClientRequest::into_client_request(url).unwrap();
    request.headers_mut().insert("X-EXECD-ACCESS-TOKEN", "sesame".parse().unwrap());
    let _holder =
        tungstenite::client(request, std::net::TcpStream::connect(&daemon.address).unwrap()).unwrap();
    eventually("both have written", || {
        ["terminal", "entrypoint"].iter().all(|name| daemon.path(name).exists())
    });
    // The entrypoint starts Jupyter, so it loses only the access token.
    let kept = Settings::secret_variables().count() - 1;
    assert_eq!(host(&daemon.path(""), "cat terminal entrypoint"), format!("{floor}0 0 0 1 2\n{kept}\n"));

    assert!(command(&daemon, "unshare -U true").1.contains("Permission denied"));
    assert!(command(&daemon, &format!("cat /proc/{}/environ", daemon.pid())).1.contains("Permission denied"));
    assert_eq!(
        [layer(&daemon, "cap_drop"), layer(&daemon, "seccomp")],
        [0; 2].map(|_| json!({ "state": "active" }))
    );
    assert_eq!(layer(&daemon, "landlock")["state"], "disabled");
    daemon.session("").0.ok("touch isolated-sessions-still-work");
    daemon.signal(rustix::process::Signal::TERM);
}

#[test]
fn kept_capabilities_survive_a_change_of_user() {
    let daemon =
        with_toml("[hardening]\nenabled = true\nkeep_capabilities = [\"CAP_NET_BIND_SERVICE\"]").start();
    for uid in [0, UNPRIVILEGED] {
        assert_eq!(
            daemon.stream("/command", json!({ "command": STATUS, "uid": uid })).finish().stdout(),
            "400 400 400 1 2\n"
        );
    }
    let report = layer(&daemon, "cap_drop");
    assert!(
        report["state"] == "degraded" && report["message"].as_str().unwrap().contains("EXECD_INIT"),
        "{report}"
    );
}

#[test]
fn without_setpcap_the_rest_still_applies() {
    let daemon = Daemon::builder().args(["--hardening", "--init"]).unprivileged(true).start();
    assert!(layer(&daemon, "cap_drop")["message"].as_str().unwrap().contains("CAP_SETPCAP"));
    assert_eq!(layer(&daemon, "seccomp")["state"], "active");
    assert!(command(&daemon, STATUS).1.ends_with(" 0 1 2\n"));
    assert!(command(&daemon, &format!("cat /proc/{}/environ", daemon.pid())).1.contains("Permission denied"));
    daemon.session("").0.ok("true");
}

#[test]
fn a_custom_deny_list_replaces_the_built_in_one() {
    let daemon = with_toml("[hardening]\nenabled = true\n[seccomp]\ndeny = [\"mkdir\", \"mkdirat\"]").start();
    assert!(command(&daemon, "mkdir d").1.contains("Permission denied"));
    assert_eq!(command(&daemon, "setarch -R true").0, 0);

    for (toml, cause) in
        [("[seccomp]\ndeny = [\"execve\"]", "execve"), ("keep_capabilities = [\"CAP_FLY\"]", "CAP_FLY")]
    {
        let output = with_toml(&format!("[hardening]\nenabled = true\n{toml}")).command().output().unwrap();
        assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause));
    }
}

/// Prints the errno of a system call that is given no valid argument.
fn errno_of(number: u32) -> String {
    format!(
        "python3 -c 'import ctypes; ctypes.CDLL(None, use_errno=True).syscall({number}, 0, 0); print(ctypes.get_errno())'"
    )
}

#[test]
#[cfg(target_arch = "x86_64")]
fn x32_calls_are_denied() {
    assert_eq!(command(&Daemon::builder().args(["--hardening"]).start(), &errno_of(0x4000_0027)).1, "13\n");
}

#[test]
fn clone3_can_be_made_to_look_missing() {
    for (value, errno) in [("off", "22\n"), ("1", "38\n"), ("reexec", "38\n")] {
        let daemon = Daemon::builder().env("EXECD_CLONE3_COMPAT", value).start();
        assert_eq!(command(&daemon, &errno_of(435)).1, errno);
        assert_eq!(command(&daemon, "grep NoNewPrivs /proc/self/status").1, "NoNewPrivs:\t0\n");
        daemon.session("").0.ok("true");
    }
}

#[test]
fn landlock_allows_its_list_and_nothing_else() {
    // The test's own directory is under /tmp, which is allowed, so these go on a private /var/tmp.
    let prelude = "mount -t tmpfs t /var/tmp; cd /var/tmp; mkdir r w usual none; mount -t tmpfs t w; echo x | tee r/f none/f; cd {dir}";
    let toml = "allowed_writable = [\"/var/tmp/usual\", \"/var/tmp/missing\"]\n[hardening]\nenabled = true\n\
        [landlock]\nenabled = true\nextra_writable = [\"/var/tmp/w\"]\nextra_readable = [\"/var/tmp/r\"]";
    let daemon = with_toml(toml).prelude(prelude).args(["--init"]).start();
    assert_eq!(layer(&daemon, "landlock")["state"], "active");
    for allowed in [
        "cat /var/tmp/r/f /etc/passwd /proc/meminfo",
        "touch /var/tmp/{w,usual}/f here; mv here home",
        "read x </proc/self/status",
    ] {
        assert_eq!(command(&daemon, allowed).0, 0, "{allowed}");
    }
    for denied in [
        "touch /var/tmp/r/g",
        "cat /var/tmp/none/f",
        "ls /var/tmp",
        &format!("cat /proc/{}/cmdline", daemon.pid()),
    ] {
        assert!(command(&daemon, denied).1.contains("Permission denied"), "{denied}");
    }
    let shell = daemon.post("/session", json!({})).json(200)["session_id"].clone();
    let run = |code| {
        daemon
            .stream(&format!("/session/{}/run", shell.as_str().unwrap()), json!({ "command": code }))
            .finish()
            .stdout()
    };
    assert_eq!([run("export A=1; exit"), run("echo $A")], ["", "1\n"]);

    let daemon = with_toml(toml).start();
    assert!(layer(&daemon, "landlock")["message"].as_str().unwrap().contains("/var/tmp/r"));
    assert_eq!(command(&daemon, "ls /var").0, 0);
}

#[test]
fn an_old_landlock_is_reported_with_what_it_lacks() {
    for (version, cause) in [(1, "gives EXDEV"), (2, "before Linux 6.2")] {
        let call = "landlock_create_ruleset";
        let old = format!(
            "set -- strace -D -o /dev/null --trace={call} --inject={call}:retval={version}:when=1 \"$@\""
        );
        let daemon = Daemon::builder().prelude(&old).args(["--landlock", "--init"]).start();
        let found = layer(&daemon, "landlock");
        assert!(found["state"] == "degraded" && found["message"].to_string().contains(cause), "{found}");
        assert!(command(&daemon, "ls /var").1.contains("Permission denied"));
    }
}

#[test]
fn a_command_gets_its_streams_though_it_may_not_move_them() {
    let builder = with_toml("[hardening]\nenabled = true\n[seccomp]\ndeny = [\"dup2\", \"dup3\"]");
    let daemon = builder.start();
    assert_eq!(daemon.stream("/command", json!({ "argv": ["echo", "heard"] })).finish().stdout(), "heard\n");
}
