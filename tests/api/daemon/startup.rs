//! Settings, the access token, and hosts that lack something.

use serde_json::{Value, json};

use crate::support::{Builder, Daemon};

fn capabilities(daemon: &Daemon) -> Value {
    daemon.get("/v1/isolated/capabilities").json(200)
}

#[track_caller]
pub fn assert_refuses_to_start(builder: Builder, cause: &str) {
    let output = builder.command().output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains(cause), "no {cause:?} in {message:?}");
}

#[test]
fn flags_beat_variables_which_beat_yaml_which_beats_toml() {
    let builder = Daemon::builder().env("EXECD_ISOLATION_CONFIG", "{dir}/old.toml").env("EXECD_RETAIN", "");
    let toml = "\u{feff}upper_max_bytes = 1\r\nunknown = 1\r\nallowed_writable = [\"/toml\"]\r\n\r\n[landlock]\r\nenabled = true\r\n";
    std::fs::write(builder.path("old.toml"), toml).unwrap();
    std::fs::write(builder.path("new.yaml"), "\u{feff}# note\r\nupper_max_bytes: 2KiB\r\n\r\nretain: 1m\r\n")
        .unwrap();
    let yaml = builder.clone().args(["--config={dir}/new.yaml"]);
    let variable = yaml.clone().env("EXECD_UPPER_MAX_BYTES", "3");
    let flag =
        variable.clone().args(["-isolation-upper-max-bytes", "4", "-log-level=7", "tail", "-f", "/dev/null"]);
    for (builder, limit, retention) in
        [(builder, 1, 3600), (yaml, 2048, 60), (variable, 3, 60), (flag, 4, 60)]
    {
        let found = capabilities(&builder.start());
        assert_eq!(
            [&found["persist"]["max_size_bytes_limit"], &found["persist"]["retain_seconds_default"]],
            [limit, retention]
        );
        assert_eq!(found["allowed_extra_writable_prefixes"], json!(["/toml"]));
        assert_eq!(found["hardening"]["landlock"]["state"], "degraded");
    }
}

#[test]
fn the_example_config_is_valid_and_names_every_setting() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/conf/execd.example.yaml");
    let text = std::fs::read_to_string(example).unwrap();
    let help =
        String::from_utf8(Daemon::builder().args(["--help"]).command().output().unwrap().stdout).unwrap();
    for flag in help.lines().filter_map(|line| line.trim().strip_prefix("--")?.split(' ').next()) {
        assert!(
            flag.ends_with("config") || text.contains(&format!("{}:", flag.replace('-', "_"))),
            "{flag} is missing"
        );
    }
    assert_eq!(Daemon::builder().args(["--config", example]).start().get("/ping").status, 200);
}

#[test]
fn bad_settings_stop_the_start() {
    for (flag, text, cause) in [
        ("--config", "port: 1\npool_sise: 2\n", "unknown field `pool_sise`"),
        ("--config", "\nretain: soon\n", "line 2"),
        ("--config", "allowed_writable: [data]\n", "not an absolute path"),
        ("--isolation-config", "upper_root = \n", "line 1"),
    ] {
        let builder = Daemon::builder().args([flag, "{dir}/file"]);
        std::fs::write(builder.path("file"), text).unwrap();
        assert_refuses_to_start(builder, cause);
    }
    assert_refuses_to_start(Daemon::builder().args(["--config", "{dir}/missing"]), "No such file");
    assert_refuses_to_start(Daemon::builder().args(["--prot", "1"]), "--prot");

    let running = Daemon::builder().args(["--isolation-config", "{dir}/missing"]).start();
    assert_refuses_to_start(running.builder.clone(), "another execd");
    let builder = running.builder.clone();
    drop(running);
    std::fs::write(builder.path("state/format"), "99\n").unwrap();
    assert_refuses_to_start(builder, "format \"99\"");
}

#[test]
fn a_variable_for_the_workload_does_not_stop_the_start() {
    let foreign = [
        ("EXECD_PORT", "tcp://192.0.2.1:44772"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "5s"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "not a URL"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "no pairs"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/missing"),
        ("JUPYTER_HOST", "0.0.0.0"),
        ("HTTPS_PROXY", ":::"),
        ("SSL_CERT_FILE", "/missing"),
        ("DOCKER_CONFIG", "/etc/passwd"),
        ("TOKIO_WORKER_THREADS", "auto"),
        ("TMPDIR", "/missing"),
    ];
    let builder = foreign.iter().fold(Daemon::builder(), |builder, (name, value)| builder.env(name, value));
    let daemon = builder.clone().args(["--port=0"]).start();
    let code = json!({ "command": "echo $OTEL_METRIC_EXPORT_INTERVAL" });
    assert_eq!(daemon.stream("/command", code).finish().stdout(), "5s\n");
    for name in ["EXECD_PORT", "OTEL_METRIC_EXPORT_INTERVAL"] {
        assert!(daemon.log().contains(&format!("{name} is ignored")));
    }
    let printed = builder.clone().args(["--print-config"]).command().output().unwrap().stdout;
    assert!(String::from_utf8(printed).unwrap().contains("\nport: 44772\n"));
    // A mistake in a variable of our own is still named.
    assert_refuses_to_start(builder.env("EXECD_PORT", "http"), "--port");
}

#[test]
fn the_token_guards_every_route_and_stays_out_of_the_log() {
    let mut daemon =
        Daemon::builder().env("EXECD_ACCESS_TOKEN", "hunter2").args(["--log-level", "debug"]).start();
    daemon.session("").0.start(json!({ "code": "echo hunter2", "envs": { "A": "hunter2" } })).finish();
    daemon.token = None;
    for path in ["/ping", "/v1/isolated/capabilities", "/v1/sandboxes/local/endpoints/44772", "/nothing"] {
        for headers in [&[][..], &[("X-EXECD-ACCESS-TOKEN", "hunter")]] {
            assert!(daemon.request("GET", path, headers, b"").json(401)["error"].is_string());
        }
    }
    let endpoint = daemon.request(
        "GET",
        "/v1/sandboxes/local/endpoints/44772",
        &[("OPEN-SANDBOX-API-KEY", "hunter2")],
        b"",
    );
    assert_eq!(
        endpoint.json(200),
        json!({ "endpoint": daemon.address, "headers": { "X-EXECD-ACCESS-TOKEN": "hunter2" } })
    );
    assert!(daemon.log().contains("session created") && !daemon.log().contains("hunter"));
    assert!(
        !String::from_utf8_lossy(&daemon.builder.clone().args(["--help"]).command().output().unwrap().stdout)
            .contains("hunter")
    );
}

#[test]
fn on_loopback_without_a_token_other_sites_are_refused() {
    let daemon = Daemon::start();
    assert!(daemon.address.starts_with("127.0.0.1:"));
    for header in [("Origin", "https://example.com"), ("Origin", "null"), ("Host", "localhost.example.com")] {
        daemon.request("GET", "/ping", &[header], b"").assert_error(403, "FORBIDDEN", "another site");
    }
    for header in [("Origin", "http://localhost:3000"), ("Host", "[::1]:80")] {
        assert_eq!(daemon.request("GET", "/ping", &[header], b"").status, 200);
    }
}

#[test]
fn under_a_control_plane_it_listens_on_every_address() {
    let prelude = "set -- unshare --net \"$@\"";
    assert!(
        Daemon::builder()
            .prelude(prelude)
            .env("OPENSANDBOX_ID", "box")
            .start()
            .address
            .starts_with("0.0.0.0:")
    );
}

#[test]
fn without_isolation_the_daemon_starts_and_says_why() {
    let hosts = [
        (
            Daemon::builder().args(["--isolator", "bwrap", "--bwrap-path", "no-such-bwrap"]),
            "install bubblewrap",
        ),
        // A covered part of /proc forbids a fresh one to anyone but root.
        (Daemon::builder().prelude("mount -t tmpfs t /proc/bus").unprivileged(true), "proc"),
        (Daemon::builder().args(["--seccomp-profile", "/etc/passwd/x"]), "/etc/passwd/x"),
    ];
    for (builder, cause) in hosts {
        let daemon = builder.start();
        let found = capabilities(&daemon);
        assert_eq!([&found["available"], &found["diff_supported"], &found["userns_available"]], [false; 3]);
        assert!(found["message"].as_str().unwrap().contains(cause), "{found}");
        daemon.try_create(json!({ "workspace": { "path": daemon.path("new") } })).assert_error(
            503,
            "SERVICE_UNAVAILABLE",
            cause,
        );
        daemon.get("/v1/isolated/sessions").assert_error(503, "SERVICE_UNAVAILABLE", cause);
        assert!(daemon.get("/ping").status == 200 && !daemon.path("new").exists());
    }
}

#[test]
fn without_a_place_for_layers_only_persist_is_lost() {
    let on_overlay =
        "mkdir -p o/l o/u o/w state; mount -t overlay o -o lowerdir=o/l,upperdir=o/u,workdir=o/w state";
    for (prelude, cause) in
        [(on_overlay, "is on an overlay"), ("mkdir state; mount -t tmpfs -o ro t state", "Read-only")]
    {
        let daemon = Daemon::builder().prelude(prelude).start();
        let found = capabilities(&daemon);
        assert_eq!(
            [&found["available"], &found["persist"]["available"], &found["commit_supported"]],
            [true, false, false]
        );
        assert!(found["persist"]["message"].as_str().unwrap().contains(cause), "{found}");
        let (session, path) = daemon.session("");
        session.ok("touch a");
        assert_eq!(session.created["overlays"][0]["persist"], false);
        daemon.try_create(json!({ "overlays": [{ "path": path, "persist": true }] })).assert_error(
            503,
            "NOT_SUPPORTED",
            cause,
        );
    }
}

#[test]
fn without_root_only_real_id_switches_are_lost() {
    let daemon = Daemon::builder().unprivileged(true).start();
    let found = capabilities(&daemon);
    assert_eq!(
        [&found["setpriv_available"], &found["commit_supported"], &found["identity_switch_available"]],
        [true, true, false]
    );
    let workspace = json!({ "path": daemon.workspace("") });
    daemon.try_create(json!({ "workspace": workspace, "uid": 0 })).assert_error(
        503,
        "NOT_SUPPORTED",
        "userns",
    );
    assert_eq!(
        daemon.create(json!({ "workspace": workspace, "uid": 0, "uid_mode": "userns" })).ok("touch a; id -u"),
        "0\n"
    );
}

#[test]
fn dockers_capabilities_plus_sys_admin_are_enough() {
    let set = "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,+net_bind_service,+net_raw,+sys_chroot,+mknod,+audit_write,+setfcap,+sys_admin";
    let daemon = Daemon::builder().prelude(&format!("set -- setpriv --bounding-set={set} \"$@\"")).start();
    let path = daemon.workspace("mkdir d; chown -R 1000 .");
    let session = daemon.create(json!({ "workspace": { "path": path }, "uid": 1000 }));
    session.ok("mv d e; (cd /; sleep 300) & sleep .1");
    session.post("/commit", json!({ "reset_upper_after": true })).json(200);
    assert!(path.join("e").is_dir());
    // A private network needs CAP_NET_ADMIN, and the two replies agree about that.
    let private = daemon.try_create(json!({ "workspace": { "path": path }, "share_net": false }));
    assert_eq!((private.status, &capabilities(&daemon)["setpriv_net_available"]), (503, &json!(false)));
}
