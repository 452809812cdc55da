//! A terminal inside an isolated session.

use serde_json::{Value, json};

use super::on_host::exercise_job_control;
use crate::support::{Daemon, Session, Terminal, UNPRIVILEGED, eventually};

fn terminal_in<'a>(session: &Session<'a>, mut body: Value) -> Terminal<'a> {
    body["isolated_session_id"] = session.created["session_id"].clone();
    session.daemon.terminal(body)
}

#[test]
fn it_shares_the_sessions_files_identity_and_confinement() {
    let cases = [
        (false, json!({}), 0),
        (false, json!({ "uid": UNPRIVILEGED }), UNPRIVILEGED),
        (false, json!({ "uid": 1234, "uid_mode": "userns" }), 1234),
        (true, json!({}), UNPRIVILEGED),
    ];
    for (unprivileged, mut body, uid) in cases {
        let builder = Daemon::builder().unprivileged(unprivileged);
        let daemon = builder.env("EXECD_ACCESS_TOKEN", "sesame").env("MY_SECRET", "x").start();
        let workspace = daemon.workspace("chmod 777 .");
        body["workspace"] = json!({ "path": workspace });
        let session = daemon.create(body);
        let terminal = terminal_in(&session, json!({}));
        assert_eq!(terminal.status()["isolated_session_id"], session.created["session_id"]);
        let mut client = terminal.connect("");
        assert_eq!(
            client.ask("$(id -u) $PWD $PPID $(tty) $EXECD_ACCESS_TOKEN$MY_SECRET$(grep Seccomp: /proc/self/status | cut -f2)"),
            format!("{uid} {} 1 /dev/pts/0 2", workspace.display())
        );
        assert_eq!(client.ask("$(echo >/dev/pts/0 && echo typed >note; echo $?)"), "0");
        assert_eq!(session.ok("cat note"), "typed\n");
        assert!(!workspace.join("note").exists());
        exercise_job_control(&mut client);

        let mut piped = terminal_in(&session, json!({ "command": "echo e >/dev/stderr" })).connect("pty=0");
        assert_eq!((piped.exit_code(), &*piped.stderr), (0, &b"e\n"[..]));
    }
}

#[test]
fn its_directory_is_made_inside_with_the_sessions_rights() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    let odd = "it's $(x)\n\"y\"";
    let mut client =
        terminal_in(&session, json!({ "cwd": "a/$ODD", "envs": { "ODD": odd }, "command": "pwd" }))
            .connect("pty=0");
    assert_eq!((client.exit_code(), client.text()), (0, format!("{}/a/{odd}\n", workspace.display())));
    assert!(!workspace.join("a").exists());
    daemon
        .post(
            "/pty",
            json!({ "isolated_session_id": session.created["session_id"], "cwd": "/usr/execd-test" }),
        )
        .assert_error(400, "INVALID_REQUEST_BODY", "Read-only file system");
}

#[test]
fn deleting_either_ends_the_shell_but_the_session_outlives_the_terminal() {
    let daemon = Daemon::start();
    let (session, _) = daemon.session("");
    let [first, second, unstarted] = [(); 3].map(|()| terminal_in(&session, json!({})));
    let (mut one, mut two) = (first.connect(""), second.connect(""));
    one.type_in("sleep 601 &\n");
    eventually("the job runs", || session.run("pgrep -x sleep").exit_code() == 0);
    first.delete();
    assert_eq!(one.exit_code(), -1);
    eventually("the job is gone", || session.run("pgrep -x sleep").exit_code() == 1);
    assert_eq!(two.ask("$((6 * 7))"), "42");

    session.delete("").json(200);
    assert_eq!(two.exit_code(), -1);
    eventually("the terminals are gone", || {
        [&second, &unstarted].iter().all(|gone| daemon.get(&gone.url).status == 404)
    });
}

#[test]
fn the_session_is_not_idle_while_the_shell_runs() {
    let daemon = Daemon::start();
    let body = json!({ "workspace": { "path": daemon.workspace("") }, "idle_timeout_seconds": 2 });
    let session = daemon.create(body.clone());
    let terminal = terminal_in(&session, json!({}));
    terminal.connect("").leave();
    let younger = daemon.create(body);
    eventually("a younger session has idled out", || younger.get("").status == 404);
    let mut client = terminal.connect("");
    client.type_in("exit 6\n");
    assert_eq!(client.exit_code(), 6);
    eventually("the session idles out", || session.get("").status == 404);
}

#[test]
fn writing_past_the_quota_ends_the_session() {
    let daemon = Daemon::builder().args(["--upper-max-bytes", "8MiB"]).start();
    let (session, _) = daemon.session("");
    let mut client =
        terminal_in(&session, json!({ "command": "sleep 1; head -c 12M /dev/zero >big; sleep 600" }))
            .connect("");
    assert_eq!(client.exit_code(), -1);
    assert!(session.get("").json(200)["message"].as_str().unwrap().contains("cap"));
    daemon.post("/pty", json!({ "isolated_session_id": session.created["session_id"] })).assert_error(
        409,
        "SESSION_ENDED",
        "cap",
    );
}

#[test]
fn a_commit_goes_ahead_and_leaves_the_foreground_job_in_front() {
    let daemon = Daemon::start();
    let (session, workspace) = daemon.session("");
    let mut client = terminal_in(&session, json!({})).connect("");
    client.type_in("bash --norc\n");
    assert_eq!(client.ask("$(echo kept >note; echo $SHLVL)"), "2");
    client.type_in("sed -u s/ping/pong/\nping\n");
    client.expect("\npong\r\n");
    for _ in 0..30 {
        session.commit();
        client.type_in("ping\n");
        let shown = client.expect("ping\r\n") + &client.expect("\n");
        assert_eq!(shown, "pong\r");
    }
    assert_eq!(std::fs::read_to_string(workspace.join("note")).unwrap(), "kept\n");
    session.post("/commit", json!({ "reset_upper_after": true })).assert_error(409, "SESSION_BUSY", "bash");
}
