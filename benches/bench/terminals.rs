//! What a terminal and the proxy add to a round trip.

use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use crate::daemon::Daemon;
use crate::report::{Samples, header, row};

const ROUNDS: usize = 2000;

struct Keyboard(WebSocket<TcpStream>);

impl Keyboard {
    /// Starts a terminal, and waits for its prompt.
    fn open(daemon: &Daemon, mut body: Value) -> Self {
        body["envs"] = json!({ "TERM": "xterm", "HISTFILE": "" });
        let created: Value =
            serde_json::from_str(&daemon.client().call("POST", "/pty", &body.to_string())).unwrap();
        let url = format!("ws://{}/pty/{}/ws", daemon.address, created["session_id"].as_str().unwrap());
        let stream = TcpStream::connect(&daemon.address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        let config = WebSocketConfig::default().read_buffer_size(4096);
        let mut keyboard =
            Self(tungstenite::client::client_with_config(url, stream, Some(config)).unwrap().0);
        keyboard.wait_for(b'>');
        keyboard
    }

    fn wait_for(&mut self, byte: u8) {
        while !matches!(self.0.read().unwrap(), Message::Binary(frame) if frame[1..].contains(&byte)) {}
    }

    fn press(&mut self, key: u8, echo: u8) {
        self.0.send(Message::binary(vec![0, key])).unwrap();
        self.wait_for(echo);
    }
}

pub fn keystroke() {
    let daemon = Daemon::start(&[]);
    let mut client = daemon.client();
    let session = client.create(&json!({ "workspace": { "path": daemon.workspace("w", 1) } }));
    let mut keyboards = [
        ("Echo by the terminal, under `read`", json!({ "command": "while printf '>'; read; do :; done" })),
        ("Echo by bash's line editor", json!({ "command": "PS1='>' exec bash --norc" })),
        ("The same, in an isolated session", json!({ "command": "PS1='>' exec bash --norc", "isolated_session_id": session.rsplit('/').next() })),
    ]
    .map(|(work, body)| (work, Keyboard::open(&daemon, body)));
    for (pace, pause) in [("back to back", Duration::ZERO), ("1 ms apart", Duration::from_millis(1))] {
        let (mut ping, mut echoes) = (Samples::default(), <[Samples; 3]>::default());
        // The kinds take turns in short bursts, so that a drift in the machine's speed touches all alike.
        for _ in 0..ROUNDS / 20 {
            for _ in 0..20 {
                sleep(pause);
                ping.time(|| client.call("GET", "/ping", ""));
            }
            for ((_, keyboard), samples) in keyboards.iter_mut().zip(&mut echoes) {
                keyboard.press(b'#', b'#');
                for key in b'a'..b'a' + 20 {
                    sleep(pause);
                    samples.time(|| keyboard.press(key, key));
                }
                keyboard.press(b'\r', b'>');
            }
        }
        println!("Samples {pace}:\n");
        header();
        row("`/ping` (baseline)", &ping, None);
        for ((work, _), samples) in keyboards.iter().zip(&echoes) {
            row(work, samples, Some(&ping));
        }
        println!();
    }
}

pub fn proxy() {
    let (daemon, behind) = (Daemon::start(&[]), Daemon::start(&[]));
    let through = |to: &Daemon| format!("/proxy/{}/ping", to.address.rsplit_once(':').unwrap().1);
    let mut paths = [
        ("`/ping` (baseline)", "/ping".into()),
        ("`/ping` through `/proxy` to the daemon itself", through(&daemon)),
        ("`/ping` through `/proxy` to a second daemon", through(&behind)),
        ("`/metrics`", "/metrics".into()),
    ]
    .map(|(work, path)| (work, path, Samples::default()));
    let mut client = daemon.client();
    for _ in 0..ROUNDS {
        for (_, path, samples) in &mut paths {
            samples.time(|| client.call("GET", path, ""));
        }
    }
    header();
    for (index, (work, _, samples)) in paths.iter().enumerate() {
        row(work, samples, (index > 0).then_some(&paths[0].2));
    }
}
