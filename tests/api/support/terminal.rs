//! A terminal, and a real WebSocket client at it.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::http::HeaderName;
use tokio_tungstenite::tungstenite::{self, Error, HandshakeError, Message, WebSocket};

use super::TIMEOUT;
use super::daemon::Daemon;
use super::http::Reply;

/// Linux never restarts an interrupted read that has a timeout, and tungstenite would take it for the end.
#[derive(Debug)]
pub struct Resuming(TcpStream);

impl Read for Resuming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut *buffer))?)
    }
}

impl Write for Resuming {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

pub struct Terminal<'a> {
    daemon: &'a Daemon,
    pub url: String,
}

impl Daemon {
    #[track_caller]
    pub fn terminal(&self, body: Value) -> Terminal<'_> {
        self.terminal_at("", body)
    }

    /// `prefix` is that of a sandbox's endpoint.
    #[track_caller]
    pub fn terminal_at(&self, prefix: &str, body: Value) -> Terminal<'_> {
        let created = self.post(&format!("{prefix}/pty"), body).json(201);
        Terminal { daemon: self, url: format!("{prefix}/pty/{}", created["session_id"].as_str().unwrap()) }
    }

    /// The socket and the reply to its handshake, or else the refusal.
    pub fn websocket(
        &self,
        path: &str,
        headers: &[(&str, &str)],
    ) -> Result<(WebSocket<Resuming>, Reply), Box<Reply>> {
        let mut request = format!("ws://{}{path}", self.address).into_client_request().unwrap();
        let token = self.token.as_deref().map(|token| ("X-EXECD-ACCESS-TOKEN", token));
        for (name, value) in token.iter().chain(headers) {
            request.headers_mut().insert(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        }
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        let reply = |response: tungstenite::handshake::client::Response| {
            let (head, body) = response.into_parts();
            Reply { status: head.status.as_u16(), headers: head.headers, body: body.unwrap_or_default() }
        };
        match tungstenite::client(request, Resuming(stream)) {
            Ok((socket, response)) => Ok((socket, reply(response))),
            Err(HandshakeError::Failure(Error::Http(response))) => Err(Box::new(reply(*response))),
            Err(error) => panic!("{error}"),
        }
    }
}

impl Terminal<'_> {
    #[track_caller]
    pub fn status(&self) -> Value {
        self.daemon.get(&self.url).json(200)
    }

    #[track_caller]
    pub fn delete(&self) {
        self.daemon.delete(&self.url).json(200);
    }

    /// Completes the handshake, and reads nothing.
    #[track_caller]
    pub fn open(&self, query: &str) -> Client {
        let socket = self.daemon.websocket(&format!("{}/ws?{query}", self.url), &[]).unwrap().0;
        Client { socket, connected: Value::Null, stdout: vec![], stderr: vec![], offsets: vec![], seen: 0 }
    }

    /// Reads up to `connected`.
    #[track_caller]
    pub fn connect(&self, query: &str) -> Client {
        let mut client = self.open(query);
        client.connected = client.notice();
        assert_eq!(client.connected["type"], "connected", "{}", client.connected);
        client
    }

    #[track_caller]
    pub fn refusal(&self, query: &str) -> Reply {
        *self.daemon.websocket(&format!("{}/ws?{query}", self.url), &[]).expect_err("it was accepted")
    }
}

pub struct Client {
    pub socket: WebSocket<Resuming>,
    pub connected: Value,
    /// Replayed and live.
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// The offset and length of each `0x03` frame.
    pub offsets: Vec<(usize, usize)>,
    /// How much of `stdout` is behind the last `expect`.
    seen: usize,
}

impl Client {
    pub fn send(&mut self, frame: Value) {
        self.socket.send(Message::text(frame.to_string())).unwrap();
    }

    pub fn type_in(&mut self, keys: impl AsRef<[u8]>) {
        self.socket.send(Message::binary([&[0], keys.as_ref()].concat())).unwrap();
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Takes in one message. Text frames are returned, and the connection's end as if it were one.
    pub fn step(&mut self) -> Option<Value> {
        match self.socket.read() {
            Ok(Message::Text(text)) => return Some(serde_json::from_str(&text).unwrap()),
            Ok(Message::Close(Some(frame))) => {
                return Some(json!({ "close": u16::from(frame.code), "reason": frame.reason.as_str() }));
            }
            Ok(Message::Binary(frame)) => match frame.split_first().unwrap() {
                (1, bytes) if bytes.len() <= 32 << 10 => self.stdout.extend_from_slice(bytes),
                (2, bytes) => self.stderr.extend_from_slice(bytes),
                (3, rest) => {
                    let (offset, bytes) = rest.split_first_chunk().unwrap();
                    self.offsets.push((u64::from_be_bytes(*offset).try_into().unwrap(), bytes.len()));
                    self.stdout.extend_from_slice(bytes);
                }
                (kind, rest) => panic!("a frame of kind {kind} with {} bytes", rest.len()),
            },
            Ok(_) => {}
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                panic!("nothing came after {:?}", self.text().get(self.stdout.len().saturating_sub(2000)..))
            }
            Err(_) => return Some(json!({ "close": 1006 })),
        }
        None
    }

    /// Reads on to the next text frame, or the connection's end.
    pub fn notice(&mut self) -> Value {
        std::iter::repeat_with(|| self.step()).flatten().next().unwrap()
    }

    /// Reads until `text` appears, and returns what came between the last such text and this.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some(start) = memchr::memmem::find(&self.stdout[self.seen..], text.as_bytes()) {
                let before = String::from_utf8_lossy(&self.stdout[self.seen..][..start]).into_owned();
                self.seen += start + text.len();
                return before;
            }
            if let Some(notice) = self.step() {
                panic!("{notice} came before {text:?}, after {:?}", self.text());
            }
        }
    }

    /// Has the shell expand `words`, and returns the result.
    #[track_caller]
    pub fn ask(&mut self, words: &str) -> String {
        self.type_in(format!("printf '<%s%s>\\n' = \"{words}\"\n"));
        self.expect("<=");
        self.expect(">")
    }

    /// Reads to the end of a shell that exits, and returns its code.
    #[track_caller]
    pub fn exit_code(&mut self) -> i64 {
        let exit = self.notice();
        assert_eq!(exit["type"], "exit", "{exit}");
        assert_eq!(self.notice(), json!({ "close": 1000, "reason": "process exited" }));
        exit["exit_code"].as_i64().unwrap()
    }

    /// Closes, and waits for the daemon to agree.
    pub fn leave(&mut self) {
        self.socket.close(None).unwrap();
        while self.notice().get("close").is_none() {}
    }
}
