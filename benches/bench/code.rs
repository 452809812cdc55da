//! What the daemon adds to a cell, beside a WebSocket straight to the same kernel.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tungstenite::WebSocket;
use tungstenite::protocol::WebSocketConfig;

use crate::client::Client;
use crate::daemon::{Daemon, memory_kb};
use crate::report::{Samples, header, row};

const ROUNDS: usize = 300;
const FLOOD_ROUNDS: usize = 3;
const TOKEN: &str = "benchmark";
/// Lets the kernel finish what it does after a cell.
const PAUSE: Duration = Duration::from_millis(5);

struct Jupyter {
    child: Child,
    address: String,
    _home: TempDir,
}

impl Jupyter {
    fn start() -> Self {
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let child = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.venv/bin/python"))
            .args(["-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1", "--ServerApp.port_retries=0"])
            .args([format!("--port={}", address.port()), format!("--IdentityProvider.token={TOKEN}")])
            .arg("--ZMQChannelsWebsocketConnection.limit_rate=False")
            .env("HOME", home.path())
            .current_dir(home.path())
            .stdin(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("Jupyter is missing: run the benchmark with `make bench`");
        Self { child, address: address.to_string(), _home: home }
    }
}

impl Drop for Jupyter {
    fn drop(&mut self) {
        crate::daemon::terminate(&mut self.child);
    }
}

struct Direct {
    socket: WebSocket<TcpStream>,
    /// Acknowledges each message at once, as the daemon does.
    quick_ack: bool,
}

impl Direct {
    fn connect(jupyter: &Jupyter, context: &str, quick_ack: bool) -> Self {
        let path = format!("/api/sessions/{context}?token={TOKEN}");
        let session: Value =
            serde_json::from_str(&Client::connect(&jupyter.address).call("GET", &path, "")).unwrap();
        let url = format!(
            "ws://{}/api/kernels/{}/channels?token={TOKEN}",
            jupyter.address,
            session["kernel"]["id"].as_str().unwrap()
        );
        let stream = TcpStream::connect(&jupyter.address).unwrap();
        stream.set_nodelay(true).unwrap();
        let unlimited = WebSocketConfig::default().max_frame_size(None).max_message_size(None);
        let (socket, _) = tungstenite::client::client_with_config(url, stream, Some(unlimited)).unwrap();
        Self { socket, quick_ack }
    }

    /// Returns when both the reply and the idle status have come.
    fn run(&mut self, code: &str) {
        let id = uuid::Uuid::new_v4().to_string();
        let request = json!({
            "header": { "msg_id": id, "msg_type": "execute_request", "session": "direct", "version": "5.3" },
            "parent_header": {}, "metadata": {}, "channel": "shell",
            "content": { "code": code, "silent": false, "store_history": true, "allow_stdin": false },
        });
        self.socket.send(request.to_string().into()).unwrap();
        let (mut replied, mut idle) = (false, false);
        while !(replied && idle) {
            let data = self.socket.read().unwrap().into_data();
            if self.quick_ack {
                rustix::net::sockopt::set_tcp_quickack(self.socket.get_ref(), true).unwrap();
            }
            let message: Value = serde_json::from_slice(&data).unwrap_or_default();
            if message["parent_header"]["msg_id"] == id {
                replied |= message["content"]["status"] == "ok";
                idle |= message["content"]["execution_state"] == "idle";
            }
        }
    }
}

pub fn cells() {
    let jupyter = Jupyter::start();
    let start = || {
        let daemon = Daemon::start(&["--jupyter-host", &jupyter.address, "--jupyter-token", TOKEN]);
        let context = daemon.client().call("POST", "/code/context", r#"{"language":"python"}"#);
        (daemon, serde_json::from_str::<Value>(&context).unwrap())
    };
    let body = |context: &Value, code: &str| json!({ "context": context, "code": code }).to_string();

    let (daemon, context) = start();
    let (mut client, id) = (daemon.client(), context["id"].as_str().unwrap());
    let [mut baseline, mut through, mut plain] = <[Samples; 3]>::default();
    let (mut direct, trivial) = (Direct::connect(&jupyter, id, true), body(&context, "1 + 1"));
    // Both connections get every cell's output. An untimed cell clears the backlog of each.
    for _ in 0..ROUNDS {
        direct.run("0");
        sleep(PAUSE);
        baseline.time(|| direct.run("1 + 1"));
        client.call("POST", "/code", &body(&context, "0"));
        sleep(PAUSE);
        let events = through.time(|| client.call("POST", "/code", &trivial));
        assert!(events.contains(r#""text":"2""#) && events.contains("execution_complete"), "{events}");
    }
    direct = Direct::connect(&jupyter, id, false);
    direct.run("0");
    for _ in 0..ROUNDS / 6 {
        sleep(PAUSE);
        plain.time(|| direct.run("1 + 1"));
    }
    header();
    row("`1 + 1` over a direct WebSocket with `TCP_QUICKACK` (baseline)", &baseline, None);
    row("`1 + 1` through the daemon", &through, Some(&baseline));
    row("`1 + 1` over a direct WebSocket with `TCP_NODELAY` alone", &plain, Some(&baseline));

    println!(
        "\n| A cell that prints 100 MB | Samples | Median, ms | Daemon's peak RSS, kB |\n|---|---|---|---|"
    );
    for (how, code) in [
        ("In one `print`", "print('x' * 100_000_000)"),
        ("In 100,000 lines", "for _ in range(100_000): print('x' * 999)"),
    ] {
        let ((daemon, context), mut samples) = (start(), Samples::default());
        for _ in 0..FLOOD_ROUNDS {
            let events = samples.time(|| daemon.client().call("POST", "/code", &body(&context, code)));
            assert!(events.len() > 100_000_000 && events.contains("execution_complete"));
        }
        let peak = memory_kb(daemon.pid(), "status", "VmHWM:");
        println!("| {how} | {FLOOD_ROUNDS} | {:.0} | {peak} |", samples.median_ms());
    }
}
