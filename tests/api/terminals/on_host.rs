//! Terminals on the host: what starts, and how it is typed at, signalled and ended.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

use crate::support::{Client, Daemon, eventually};

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Starts a foreground job that has its own group, and waits until it runs.
pub fn start_sleeper(client: &mut Client) {
    client.type_in("/usr/bin/python3 -c 'import signal; signal.signal(2, signal.SIG_DFL); print(6 * 7, \"asleep\"); signal.pause()'\n");
    client.expect("42 asleep");
}

/// Checks what any interactive shell must be able to do.
pub fn exercise_job_control(client: &mut Client) {
    assert_eq!(client.ask("$(stty size)"), "24 80");
    client.send(json!({ "type": "resize", "cols": 132, "rows": 43 }));
    assert_eq!(client.ask("$(stty size </dev/tty)"), "43 132");
    start_sleeper(client);
    client.type_in("\x03");
    assert_eq!(client.ask("$?"), "130");
    start_sleeper(client);
    client.send(json!({ "type": "signal", "signal": "SIGTERM" }));
    assert_eq!(client.ask("$?"), "143");
}

#[test]
fn the_first_holder_starts_a_shell_with_job_control() {
    let daemon = Daemon::start();
    let id = daemon.request("POST", "/pty", &[], b"").json(201)["session_id"].clone();
    let idle = daemon.get(&format!("/pty/{}", id.as_str().unwrap())).json(200);
    assert_eq!(idle, json!({ "session_id": id, "running": false, "output_offset": 0 }));

    let terminal = daemon.terminal(json!({}));
    let mut client = terminal.connect("");
    let id = &terminal.status()["session_id"];
    assert_eq!(
        client.connected,
        json!({ "type": "connected", "session_id": id, "mode": "pty", "role": "holder" })
    );
    assert_eq!(terminal.status()["running"], true);
    assert_eq!(
        client.ask("${BASH_VERSION:+bash} $PWD"),
        format!("bash {}", daemon.path("").components().as_path().display())
    );
    exercise_job_control(&mut client);
    client.send(json!({ "type": "stdin", "data": "exit 3\n" }));
    assert_eq!(client.exit_code(), 3);
    assert_eq!(
        terminal.status(),
        json!({ "session_id": id, "running": false, "output_offset": client.stdout.len() })
    );
}

#[test]
fn a_full_screen_editor_can_be_driven_interrupted_and_resized() {
    let daemon = Daemon::start();
    let terminal =
        daemon.terminal(json!({ "command": "vim -u NONE -i NONE -N -n note", "envs": { "TERM": "xterm", "LANG": "C.UTF-8" } }));
    let mut client = terminal.connect("");
    client.expect("\x1b[?1049h");
    client.type_in(":autocmd VimResized * call setline(1, &columns . 'x' . &lines)\r:echo 6 * 7 . 'set'\r");
    client.expect("42set");
    client.send(json!({ "type": "resize", "cols": 120, "rows": 40 }));
    client.expect("120x40");
    client.type_in(
        ":exe 'try | echo 6 * 7 . \"busy\" | redraw | sleep 600 | catch | echo \"FREE\" . 7 * 8 | endtry'\r",
    );
    client.expect("42busy");
    client.type_in("\x03");
    client.expect("FREE56");
    client.type_in("ogrüße\x1b:wq\r");
    assert_eq!(client.exit_code(), 0);
    client.expect("\x1b[?1049l");
    assert_eq!(fs::read_to_string(daemon.path("note")).unwrap(), "120x40\ngrüße\n");
}

#[test]
fn dash_and_busybox_serve_on_the_host_and_in_a_session() {
    for program in ["dash", "busybox"] {
        // BusyBox goes by the name that it is called by.
        let prelude = format!("mount --bind \"$(command -v {program})\" \"$(realpath /bin/sh)\"");
        let daemon = Daemon::builder().prelude(&prelude).args(["--shell", "/bin/sh"]).start();
        let (session, _) = daemon.session("");
        for place in [json!(null), session.created["session_id"].clone()] {
            let mut client =
                daemon.terminal(json!({ "isolated_session_id": place, "cwd": "new" })).connect("");
            let shell = client
                .ask(&format!("${{BASH_VERSION-}}$(cmp /proc/$$/exe /usr/bin/{program} && basename $PWD)"));
            assert_eq!(shell, "new", "{program}");
            exercise_job_control(&mut client);
            let mut client = daemon
                .terminal(json!({ "isolated_session_id": place, "command": "echo a; exit 4" }))
                .connect("pty=0");
            assert_eq!((client.exit_code(), &*client.text()), (4, "a\n"));
        }
    }
}

#[test]
fn pipe_mode_keeps_the_streams_apart_and_the_bytes_exact() {
    let daemon = Daemon::start();
    let terminal =
        daemon.terminal(json!({ "command": "[ -t 0 ] || echo piped >&2; head -c 3000000; sleep 600" }));
    let mut client = terminal.connect("pty=0");
    assert_eq!(client.connected["mode"], "pipe");
    let mut bytes = vec![0; 3_000_000];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    client.send(json!({ "type": "resize", "cols": 1, "rows": 1 }));
    for piece in bytes.chunks(500_000) {
        client.type_in(piece);
    }
    while client.stdout.len() < bytes.len() {
        assert_eq!(client.step(), None);
    }
    client.send(json!({ "type": "signal", "signal": "SIGKILL" }));
    assert_eq!(client.exit_code(), -1);
    assert!(client.stdout == bytes);
    assert_eq!(client.stderr, b"piped\n");
}

#[test]
fn the_exit_follows_the_last_output_and_waits_for_no_background_job() {
    let daemon = Daemon::start();
    let terminal = daemon.terminal(json!({ "command": "seq 20000; trap '' HUP; yes >&2 & exit 7" }));
    for query in ["pty=0", "pty=1"].repeat(5) {
        let mut client = terminal.connect(&format!("{query}&since={}", u64::MAX));
        assert_eq!(client.exit_code(), 7);
        assert!(client.text().replace('\r', "").contains("19999\n20000\n"));
    }
}

#[test]
fn a_shell_gets_its_directory_and_variables_but_nothing_of_the_daemons_own() {
    let daemon = Daemon::builder()
        .prelude("ulimit -Sn 777; trap '' INT QUIT")
        .env("EXECD_ACCESS_TOKEN", "sesame")
        .env("INHERITED", "yes")
        .start();
    let odd = "it's $(x) \"y\"";
    // The C library keeps the signals from 32 up for itself.
    let command = "pwd; echo $INHERITED ${EXECD_ACCESS_TOKEN-none} $(ulimit -n)
        echo ignored $((0x$(grep SigIgn /proc/self/status | cut -f2) & 0x7fffffff)); ls /proc/self/fd";
    let terminal =
        daemon.terminal(json!({ "cwd": "~/$INHERITED/${ODD}", "envs": { "ODD": odd }, "command": command }));
    let directory = daemon.path("home/yes").join(odd);
    assert!(directory.is_dir());
    let mut client = terminal.connect("pty=0");
    assert_eq!(client.exit_code(), 0);
    assert_eq!(client.text(), format!("{}\nyes none 777\nignored 0\n0\n1\n2\n3\n", directory.display()));

    fs::remove_dir(&directory).unwrap();
    let mut client = terminal.open("since=9999");
    let error = client.notice();
    assert_eq!(error["code"], "START_FAILED");
    assert!(error["error"].as_str().unwrap().contains("home/yes"), "{error}");
    assert_eq!((client.notice(), &terminal.status()["running"]), (json!({ "close": 1006 }), &json!(false)));
}

#[test]
fn bad_requests_name_their_cause() {
    let daemon = Daemon::start();
    for (body, cause) in [
        (json!({ "cwd": 1 }), "cwd"),
        (json!({ "cwd": "$UNSET/x" }), "$UNSET"),
        (json!({ "cwd": "execd/x" }), "Not a directory"),
        (json!({ "command": "a\0" }), "NUL"),
        (json!({ "command": "x".repeat(128 << 10) }), "command exceeds"),
        (json!({ "envs": { "A=B": "" } }), "variable name"),
    ] {
        daemon.post("/pty", body).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    for id in ["", "nothing"] {
        daemon.post("/pty", json!({ "isolated_session_id": id })).assert_error(404, "SESSION_NOT_FOUND", id);
    }
    for reply in
        [daemon.get("/pty/x"), daemon.delete("/pty/x"), *daemon.websocket("/pty/x/ws", &[]).unwrap_err()]
    {
        reply.assert_error(404, "CONTEXT_NOT_FOUND", "no terminal x");
    }
    let terminal = daemon.terminal(json!({}));
    let url = format!("{}/ws", terminal.url);
    daemon.get(&url).assert_error(400, "INVALID_REQUEST_BODY", "WebSocket");
    terminal.refusal("mode=veiwer").assert_error(400, "INVALID_REQUEST_BODY", "veiwer");
    daemon.websocket(&url, &[("Origin", "https://example.com")]).unwrap_err().assert_error(
        403,
        "FORBIDDEN",
        "origin",
    );
    assert_eq!(terminal.status()["running"], false);
}

#[test]
fn bad_frames_harm_nothing() {
    let daemon = Daemon::builder().args(["--max-body-bytes", "64KiB"]).start();
    let terminal = daemon.terminal(json!({}));
    let mut client = terminal.connect("");
    for ignored in [Message::binary(vec![]), Message::binary(b"\x07exit\n".to_vec()), Message::text("{")] {
        client.socket.send(ignored).unwrap();
    }
    for (cols, rows) in [(0, 9), (9, -1), (70000, 9)] {
        client.send(json!({ "type": "resize", "cols": cols, "rows": rows }));
    }
    client.send(json!({ "type": "signal", "signal": "SIGSTOP" }));
    client.send(json!({ "type": "ping" }));
    assert_eq!(client.notice(), json!({ "type": "pong" }));
    client.send(json!({ "type": "paste" }));
    assert_eq!(client.notice()["code"], "INVALID_FRAME");
    assert_eq!(client.ask("$(stty size)"), "24 80");
    client.type_in(vec![b'#'; 100_000]);
    assert_eq!(client.notice()["close"], 1009);
    assert_eq!(terminal.connect("since=99999").ask("$((6 * 7))"), "42");
}

#[test]
fn input_that_is_not_read_holds_up_no_signal() {
    let daemon = Daemon::start();
    let mut client = daemon.terminal(json!({ "command": "sleep 600" })).connect("pty=0");
    client.type_in(vec![b'x'; 500_000]);
    client.send(json!({ "type": "signal", "signal": "SIGINT" }));
    assert_eq!(client.exit_code(), -1);

    let terminal = daemon.terminal(json!({ "command": "exec <&-; echo closed; sleep 600" }));
    let mut client = terminal.connect("pty=0");
    client.expect("closed");
    client.type_in("x");
    assert_eq!(client.notice()["code"], "STDIN_WRITE_FAILED");
    assert_eq!(client.notice(), json!({ "close": 1006 }));
    terminal.delete();
}

#[test]
fn delete_hangs_up_on_every_job_and_leaves_nothing_behind() {
    let daemon = Daemon::builder().args(["--pool-size", "0"]).start();
    let terminal = daemon.terminal(json!({}));
    let mut client = terminal.connect("");
    client.type_in("sleep 600 & job=$!; nohup sh -c 'touch ready; until [ -e go ]; do sleep .05; done; touch lived' &>/dev/null &\n");
    let pids = client.ask("$$ $job");
    eventually("nohup has started", || daemon.path("ready").exists());
    client.type_in("sh -c 'trap \"\" HUP; echo front$((6 * 7)) $$.; exec sleep 600'\n");
    client.expect("front42 ");
    let front = client.expect(".");
    terminal.delete();
    assert_eq!(client.exit_code(), -1);
    assert_eq!(daemon.get(&terminal.url).status, 404);
    eventually("the jobs are gone", || !pids.split(' ').chain([&*front]).any(is_alive));
    fs::write(daemon.path("go"), "").unwrap();
    eventually("the nohup job has finished", || daemon.path("lived").exists());

    let descriptors = || Path::new(&format!("/proc/{}/fd", daemon.pid())).read_dir().unwrap().count();
    let before = descriptors();
    for query in ["pty=0", "pty=1"].repeat(25) {
        let terminal = daemon.terminal(json!({}));
        let _client = terminal.open(query);
        terminal.delete();
    }
    eventually("the descriptors are closed", || descriptors() <= before);
    eventually("the shells are reaped", || daemon.has_no_workload());
}

#[test]
fn at_the_limit_only_an_exited_terminal_gives_way() {
    let daemon = Daemon::builder().args(["--max-terminals", "2"]).start();
    let [first, second] = [(); 2].map(|()| daemon.terminal(json!({ "command": "read" })));
    let (_running, mut exiting) = (first.connect(""), second.connect(""));
    daemon.post("/pty", json!({})).assert_error(429, "LIMIT_EXCEEDED", "max_terminals (2)");
    exiting.type_in("\n");
    assert_eq!(exiting.exit_code(), 0);
    daemon.terminal(json!({}));
    assert_eq!((daemon.get(&first.url).status, daemon.get(&second.url).status), (200, 404));
}

#[test]
fn a_shutdown_ends_the_shells_and_tells_their_clients() {
    let mut daemon = Daemon::start();
    let mut client = daemon.terminal(json!({})).connect("");
    let shell = client.ask("$$");
    let client = std::thread::spawn(move || client.exit_code());
    assert!(daemon.signal(Signal::TERM).success());
    assert_eq!((client.join().unwrap(), is_alive(&shell)), (-1, false));
}
