//! The hooks of the daemon's own container.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::startup::assert_refuses_to_start;
use crate::support::{Builder, Daemon, eventually, host};

fn with_hooks(hooks: Value) -> Builder {
    Daemon::builder().env("OPENSANDBOX_LIFECYCLE", &hooks.to_string())
}

fn sh(code: &str) -> Value {
    json!(["sh", "-c", code])
}

fn read(daemon: &Daemon, name: &str) -> String {
    fs::read_to_string(daemon.path(name)).unwrap_or_default()
}

#[test]
fn the_api_answers_during_pre_start_and_the_entrypoint_follows_it() {
    let hook = "env >hook.env; until test -e go; do sleep .02; done; echo hook says hello; echo hook >>order";
    let daemon = with_hooks(json!({ "preStart": { "command": sh(hook), "extra": 1 }, "unknown": true }))
        .env("EXECD_LIFECYCLE_CONFIG", "{dir}/saved/hooks.toml")
        .env("EXECD_ACCESS_TOKEN", "sesame")
        .env("JUPYTER_TOKEN", "secret")
        .env("ORDINARY", "kept")
        .args(["--init", "--", "sh", "-c", "env >entrypoint.env; echo entrypoint >>order; exec sleep 300"])
        .start();
    daemon.get("/ping").json(200);
    assert_eq!(daemon.get("/ready").json(503), json!({ "initialized": false }));
    daemon.stream("/command", json!({ "command": "env >command.env; touch go" })).finish();
    eventually("it is ready", || daemon.get("/ready").status == 200);
    eventually("both have run", || read(&daemon, "order") == "hook\nentrypoint\n");
    eventually("the hook's output is the daemon's", || daemon.log().contains("hook says hello"));

    let session = daemon.session("").0;
    let written = ["hook.env", "entrypoint.env", "command.env"].map(|name| read(&daemon, name));
    for variables in written.iter().chain([&session.ok("env")]) {
        assert!(variables.contains("ORDINARY=kept"), "{variables}");
        assert!(!variables.contains("LIFECYCLE") && !variables.contains("sesame"), "{variables}");
    }
    assert!(!written[0].contains("JUPYTER_TOKEN"));
}

#[test]
fn the_saved_copy_is_private_and_serves_a_start_without_the_variable() {
    let hook = "echo \"it's é\" >>ran";
    let builder = with_hooks(json!({ "preStart": { "command": sh(hook), "timeoutSeconds": 77 } }));
    let saved = builder.path("home/.execd/lifecycle.toml");
    for (builder, runs) in [(builder.clone(), 1), (builder.env("OPENSANDBOX_LIFECYCLE", ""), 2)] {
        let daemon = builder.start();
        eventually("it is ready", || daemon.get("/ready").status == 200);
        assert_eq!(read(&daemon, "ran"), "it's é\n".repeat(runs));
        assert!(fs::read_to_string(&saved).unwrap().contains("timeout_seconds = 77"));
        let modes =
            [&*saved, saved.parent().unwrap()].map(|path| path.metadata().unwrap().permissions().mode());
        assert_eq!(modes.map(|mode| mode & 0o777), [0o600, 0o700]);
        let session = daemon.session_on(&daemon.path("home"));
        assert_eq!(session.ok("cat .execd/lifecycle.toml 2>/dev/null; ls -A .execd"), "lifecycle.toml\n");
    }
}

#[test]
fn a_named_file_is_read_as_toml_or_json() {
    for text in [
        "\u{feff}version = 1\r\n\r\n[preStart]\r\ncommand = ['touch', 'ran']\r\ntimeout_seconds = 90\r\n",
        "\n{\"preStart\": {\"command\": [\"touch\", \"ran\"]}}\n",
    ] {
        let builder = Daemon::builder().env("EXECD_LIFECYCLE_CONFIG", "{dir}/hooks");
        fs::write(builder.path("hooks"), text).unwrap();
        let daemon = builder.start();
        eventually("it is ready", || daemon.get("/ready").status == 200);
        assert!(daemon.path("ran").exists());
        assert_eq!(read(&daemon, "hooks"), text);
    }
}

#[test]
fn a_bad_hook_stops_the_start() {
    let periodic = |schedule| json!({ "name": "a", "schedule": schedule, "command": ["true"] });
    for (hooks, cause) in [
        (json!([]), "expected a map"),
        (json!({ "version": 2 }), "version 2"),
        (json!({ "preStart": { "command": [" "] } }), "preStart has no command"),
        (json!({ "preStart": { "command": "true" } }), "preStart.command"),
        (json!({ "preStart": { "command": ["true"], "timeoutSeconds": -1 } }), "preStart.timeoutSeconds"),
        (json!({ "periodic": [periodic("61 * * * *")] }), "\"a\" has a bad schedule"),
        (json!({ "periodic": [periodic("@daily"), periodic("@hourly")] }), "a name of its own"),
    ] {
        let builder = with_hooks(hooks);
        assert_refuses_to_start(builder.clone().args(["--check-config"]), "OPENSANDBOX_LIFECYCLE: ");
        assert_refuses_to_start(builder.clone(), cause);
        assert!(!builder.path("home/.execd").exists());
    }
    let builder = Daemon::builder().env("EXECD_LIFECYCLE_CONFIG", "{dir}/hooks");
    fs::write(builder.path("hooks"), "version = 1\n[preStart\n").unwrap();
    assert_refuses_to_start(builder, "hooks, line 2");
    assert_refuses_to_start(
        with_hooks(json!({})).env("EXECD_LIFECYCLE_CONFIG", "{dir}/execd/x"),
        "cannot save it",
    );
}

#[test]
fn a_failed_pre_start_ends_the_daemon_before_the_entrypoint() {
    for (hook, cause) in [
        (json!({ "command": sh("exit 3") }), "preStart exited with status 3"),
        (json!({ "command": ["no-such-program"] }), "preStart did not start"),
        (json!({ "command": ["sleep", "300"], "timeoutSeconds": 1 }), "preStart timed out"),
    ] {
        let builder = with_hooks(json!({ "preStart": hook })).args(["--init", "--", "touch", "ran"]);
        let output = builder.command().output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
        assert_eq!((output.status.code(), builder.path("ran").exists()), (Some(1), false));
    }
}

#[test]
fn periodic_hooks_repeat_without_overlap_and_end_with_the_daemon() {
    let every_second = |name, code| json!({ "name": name, "schedule": "@every 1s", "command": sh(code) });
    let periodic =
        [every_second("slow", "echo $$ >>slow; exec sleep 300"), every_second("bad", "echo >>bad; exit 5")];
    let mut daemon = with_hooks(json!({ "periodic": periodic })).args(["--max-commands=1"]).start();
    daemon.stream("/command", json!({ "command": "sleep 300", "background": true })).finish();
    eventually("a failed hook runs again", || {
        read(&daemon, "bad").len() >= 2 && !read(&daemon, "slow").is_empty()
    });
    eventually("it is logged", || daemon.log().contains("exited with status 5"));
    assert_eq!(daemon.signal(Signal::TERM).code(), Some(0));
    assert_eq!(read(&daemon, "slow").lines().count(), 1);
    host(&daemon.path(""), "test ! -e /proc/$(cat slow)");
}

#[test]
fn a_second_daemon_in_the_same_home_runs_no_hook() {
    let first = with_hooks(json!({ "preStart": { "command": sh("echo once >>ran") } })).start();
    eventually("it is ready", || first.get("/ready").status == 200);
    let second = Daemon::builder().env("HOME", first.path("home").to_str().unwrap()).start();
    eventually("the second is ready", || second.get("/ready").status == 200);
    assert_eq!([read(&first, "ran"), read(&second, "ran")], ["once\n", ""]);
}
