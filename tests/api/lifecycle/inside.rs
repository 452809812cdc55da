//! The top-level API at a sandbox's endpoint.

use serde_json::json;

use super::{create, start};
use crate::support::{Daemon, Events, eventually};

#[test]
fn commands_run_on_the_image_with_no_shell_left_behind() {
    for unprivileged in [false, true] {
        let daemon = start(Daemon::builder().unprivileged(unprivileged).env("FROM_DAEMON", "1"));
        let sandbox = create(&daemon, json!({ "env": { "A": "it's $1" } }));
        sandbox.get("/ping").json(200);
        assert_eq!(sandbox.ok("echo $A/$FROM_DAEMON; pwd; id -u"), "it's $1/\n/\n0\n");
        assert_eq!(sandbox.ok("set -- /proc/[0-9]*; echo $#"), "2\n", "only init and the command");
        sandbox.ok(&format!("test ! -e {}", daemon.path("state").display()));

        let ran = sandbox.stream("/command", json!({ "argv": ["sh", "-c", "pwd >&2; exit 3"], "cwd": "~" }));
        assert_eq!((ran.exit_code(), ran.texts("stderr")), (3, vec!["/root\n"]));
        let timed = sandbox.stream("/command", json!({ "command": "sleep 600", "timeout": 10 }));
        assert_eq!(timed.last()["reason"], "timeout");
        // The host has this directory, and the image does not.
        let cwd = daemon.path("home");
        sandbox.post("/command", json!({ "command": "true", "cwd": cwd })).assert_error(
            400,
            "INVALID_REQUEST_BODY",
            "cwd",
        );
        assert_eq!(sandbox.ok(&format!("echo long # {}", "x".repeat(200_000))), "long\n");

        sandbox.ok("echo KEPT=yes >>$EXECD_ENVS");
        assert_eq!(sandbox.ok("echo $KEPT"), "yes\n");
    }
}

#[test]
fn a_request_may_choose_one_of_the_images_users() {
    let daemon = start(Daemon::builder());
    let sandbox = create(&daemon, json!({}));
    let command = "id -un; echo $HOME$SECRET; echo own >/dev/stdout; cat /secret";
    sandbox.ok("umask 077; echo SECRET=1 >/secret; ln -s /secret $EXECD_ENVS");
    let ran = sandbox.stream("/command", json!({ "command": command, "uid": 1000 }));
    assert_eq!((ran.stdout().as_str(), ran.exit_code()), ("user\n/home/user\nown\n", 1));

    sandbox.post("/v1/filesystem/1000/1000/directories", json!({ "~/made": {} })).json(200);
    assert_eq!(sandbox.ok("stat -c %U /home/user/made"), "user\n");
    sandbox.get("/v1/filesystem/1000/1000/files/download?path=/secret").assert_error(
        500,
        "RUNTIME_ERROR",
        "denied",
    );
}

#[test]
fn a_background_command_has_a_status_and_a_log_in_its_own_sandbox_alone() {
    let daemon = start(Daemon::builder().args(["--max-runs-per-session=2"]));
    let (sandbox, other) = (create(&daemon, json!({})), create(&daemon, json!({})));
    let id = sandbox.background("echo started; sleep 600");
    eventually("it has a log", || sandbox.get(&format!("/command/{id}/logs")).text() == "started\n");
    let on_host =
        daemon.stream("/command", json!({ "command": "true" })).finish().texts("init")[0].to_owned();

    assert_eq!(sandbox.get("/command").json(200)["commands"].as_array().unwrap().len(), 1);
    assert_eq!(other.get("/command").json(200)["commands"], json!([]));
    assert_eq!(other.get(&format!("/command/status/{id}")).status, 404);
    assert_eq!(other.get(&format!("/command/{id}/events")).status, 404);
    assert_eq!(daemon.get(&format!("/command/status/{id}")).status, 404);
    assert_eq!(sandbox.get(&format!("/command/status/{on_host}")).status, 404);
    assert_eq!(daemon.delete(&format!("{}/command?id={id}", other.api)).status, 500);

    sandbox.background("sleep 600");
    sandbox.post("/command", json!({ "command": "true" })).assert_error(
        429,
        "LIMIT_EXCEEDED",
        "max_runs_per_session",
    );
    other.ok("true");

    daemon.delete(&format!("{}/command?id={id}", sandbox.api)).json(200);
    assert_eq!(sandbox.get(&format!("/command/status/{id}")).json(200)["reason"], "interrupted");
    let resumed = Events::from(daemon.open("GET", &format!("{}/command/{id}/events", sandbox.api), &[], b""));
    assert_eq!(resumed.finish().stdout(), "started\n");
}

#[test]
fn shell_sessions_keep_their_own_state_and_end_with_their_jobs() {
    let daemon = start(Daemon::builder().args(["--max-shell-sessions=2"]));
    let (sandbox, other) = (create(&daemon, json!({})), create(&daemon, json!({})));
    let open = |cwd| {
        format!(
            "/session/{}",
            sandbox.post("/session", json!({ "cwd": cwd })).json(200)["session_id"].as_str().unwrap()
        )
    };
    let run = |shell: &str, command| {
        sandbox.stream(&format!("{shell}/run"), json!({ "command": command })).stdout()
    };
    let (first, second) = (open("/new/directory"), open(""));
    run(&first, "export A=1; sleep 601 &");
    run(&second, "export A=2; sleep 602 &");
    assert_eq!(run(&first, "echo $A $PWD"), "1 /new/directory\n");
    assert_eq!(run(&second, "echo $A $PWD"), "2 /\n");
    assert_eq!(other.post(&format!("{first}/run"), json!({ "command": "true" })).status, 500);
    assert_eq!(daemon.delete(&first).status, 404);

    sandbox.eventually("test $(ps -o args | grep -c '^sleep 60[12]') = 2");
    daemon.delete(&format!("{}{first}", sandbox.api)).json(200);
    sandbox.ok("! ps -o args | grep '^sleep 601' && ps -o args | grep '^sleep 602'");

    daemon.post(&format!("{}/reset", sandbox.session), json!({})).json(200);
    assert_eq!(run(&second, "echo $A; ls /new 2>/dev/null"), "2\n");

    open("");
    daemon.delete(&sandbox.url).json(204);
    eventually("their room is free", || other.post("/session", json!({})).status == 200);
}

#[test]
fn files_and_terminals_are_the_sandboxs() {
    let daemon = start(Daemon::builder());
    let (sandbox, other) =
        (create(&daemon, json!({ "env": { "PLACE": "/srv" } })), create(&daemon, json!({})));
    sandbox.post("/directories", json!({ "$PLACE/made": {} })).json(200);
    sandbox.ok("echo text >/srv/made/file; echo home >~/file");
    assert_eq!(sandbox.get("/files/download?path=srv/made/file").text(), "text\n");
    assert_eq!(sandbox.get("/files/download?path=~/file").text(), "home\n");
    assert_eq!(other.get("/files/download?path=/srv/made/file").status, 404);
    assert_eq!(sandbox.get(&format!("/files/info?path={}", daemon.path("execd").display())).status, 404);

    let mut terminal = daemon.terminal_at(&sandbox.api, json!({ "cwd": "/srv/made" }));
    let mut client = terminal.connect("");
    client.type_in("cat file | tr a-z A-Z\n");
    client.expect("TEXT");
    terminal.url = terminal.url.replace(&sandbox.id, &other.id);
    assert_eq!(terminal.refusal("").status, 404);
    assert_eq!(other.get(&daemon.terminal(json!({})).url).status, 404);
    other.post("/pty", json!({ "isolated_session_id": sandbox.id })).assert_error(
        400,
        "INVALID_REQUEST_BODY",
        "isolated_session_id",
    );
}

#[test]
fn each_sandbox_has_its_own_ports() {
    let daemon = start(Daemon::builder());
    let sandboxes = [(); 2].map(|()| create(&daemon, json!({})));
    for sandbox in &sandboxes {
        sandbox.ok(&format!("mkdir /www; echo {} >/www/index.html; httpd -p 80 -h /www", sandbox.id));
    }
    for sandbox in &sandboxes {
        assert_eq!(daemon.get(&format!("{}/proxy/80/", sandbox.url)).text().trim(), sandbox.id);
        assert_eq!(sandbox.get("/proxy/80/index.html").text().trim(), sandbox.id);
        let daemons_port = daemon.address.rsplit(':').next().unwrap();
        assert_eq!(sandbox.get(&format!("/proxy/{daemons_port}/ping")).status, 502);
    }
}

#[test]
fn line_endings_come_from_the_request_then_the_sandbox_then_the_daemon() {
    let daemon = start(Daemon::builder());
    let (plain, stripping) =
        (create(&daemon, json!({})), create(&daemon, json!({ "env": { "EXECD_LINE_ENDINGS": "strip" } })));
    let body = br#"{"command": "echo a", "code": "echo a"}"#;
    for (path, header, text) in [
        (format!("{}/command", plain.api), "", "a\n"),
        (format!("{}/command", plain.api), "strip", "a"),
        (format!("{}/command", stripping.api), "", "a"),
        (format!("{}/command", stripping.api), "keep", "a\n"),
        (format!("{}/run", plain.session), "strip", "a"),
        ("/command".into(), "strip", "a"),
    ] {
        let events = Events::from(daemon.open("POST", &path, &[("Execd-Line-Endings", header)], body));
        assert_eq!(events.finish().stdout(), text, "{path} {header}");
    }
    let body = br#"{"command": "touch /ran"}"#;
    let reply =
        daemon.request("POST", &format!("{}/command", plain.api), &[("Execd-Line-Endings", "crlf")], body);
    reply.assert_error(400, "INVALID_REQUEST_BODY", "execd-line-endings");
    plain.ok("test ! -e /ran");
}

#[test]
fn metrics_are_the_sandboxs_own() {
    let daemon = start(Daemon::builder());
    let host = daemon.get("/metrics").json(200);
    for (limits, total) in [
        (json!({ "cpu": "500m", "memory": "128Mi" }), json!(128.0)),
        (json!({}), host["mem_total_mib"].clone()),
    ] {
        let sandbox = create(&daemon, json!({ "resourceLimits": limits }));
        let used = || sandbox.get("/metrics").json(200)["mem_used_mib"].as_f64().unwrap();
        assert!(used() < 16.0);
        sandbox.background("dd if=/dev/zero bs=32M count=1 | sleep 600");
        eventually("its memory shows", || (32.0..64.0).contains(&used()));
        let reply =
            daemon.request("GET", &format!("{}/metrics", sandbox.api), &[("Accept", "text/plain")], b"");
        assert_eq!(reply.json(200)["mem_total_mib"], total);
    }
}

#[test]
fn code_needs_a_server_on_the_sandboxs_own_loopback() {
    let daemon = start(Daemon::builder().env("JUPYTER_HOST", "127.0.0.1:1").env("JUPYTER_TOKEN", "daemon"));
    let cell = |language| json!({ "code": "hostname", "context": { "language": language } });
    let sandbox = create(&daemon, json!({}));
    sandbox.post("/code", cell("python")).assert_error(
        500,
        "RUNTIME_ERROR",
        "the sandbox's JUPYTER_HOST is not set",
    );
    sandbox.post("/code", cell("sql")).assert_error(400, "INVALID_REQUEST_BODY", "sql");
    assert_eq!(sandbox.stream("/code", cell("command")).stdout(), sandbox.ok("hostname"));
    let elsewhere = create(&daemon, json!({ "env": { "JUPYTER_HOST": "http://jupyter.invalid:8888" } }));
    elsewhere.post("/code", cell("python")).assert_error(500, "RUNTIME_ERROR", "not its own loopback");
}
