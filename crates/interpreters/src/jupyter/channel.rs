//! One connection to a kernel: requests out, messages in.

use std::time::SystemTime;

use serde_json::{Value, json};
use uuid::Uuid;

use super::message::{Body, Decoder, Message};
use super::server::{Jupyter, Kernel};
use super::socket::Socket;
use crate::event::Fault;

pub struct Channel {
    socket: Socket,
    decoder: Decoder,
    /// New for each connection, or Jupyter would replay what the last one missed.
    client: String,
}

impl Channel {
    pub async fn open(jupyter: &Jupyter, kernel: &Kernel, max_message_bytes: u64) -> Result<Self, Fault> {
        let client = Uuid::new_v4().to_string();
        let socket = jupyter.connect(kernel, &client).await?;
        Ok(Self { socket, decoder: Decoder::new(max_message_bytes), client })
    }

    fn request(&mut self, kind: &str, content: Value) -> String {
        let id = Uuid::new_v4().to_string();
        let mut message = json!({
            "header": {
                "msg_id": id, "msg_type": kind, "session": self.client, "username": "execd", "version": "5.3",
                "date": humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            },
            "parent_header": {}, "metadata": {}, "channel": "shell",
        });
        message["content"] = content;
        self.socket.queue(message.to_string());
        id
    }

    /// Returns the request's id. Silent code leaves no output and no history.
    pub fn execute(&mut self, code: &str, silent: bool) -> String {
        // Cells never queue, so `stop_on_error` could only abort the one that follows a failure closely.
        let content = json!({
            "code": code, "silent": silent, "store_history": !silent, "user_expressions": {},
            "allow_stdin": false, "stop_on_error": false,
        });
        self.request("execute_request", content)
    }

    /// A request with no effect. Its reply and its idle status follow those of all earlier ones.
    pub fn probe(&mut self) -> String {
        self.request("kernel_info_request", json!({}))
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Message, Fault> {
        loop {
            let piece = self.socket.next().await.map_err(|error| Fault::ConnectionLost(error.to_string()))?;
            match self.decoder.push(&piece.bytes, piece.is_last) {
                Some(Message { body: Body::Ended, .. }) => return Err(Fault::KernelDied),
                Some(message) => return Ok(message),
                None => {}
            }
        }
    }

    /// Waits for both the reply to a request and its idle status, which travel separately.
    pub async fn wait_until_done(&mut self, request: &str) -> Result<(), Fault> {
        let mut replied = false;
        let mut idle = false;
        while !(replied && idle) {
            let message = self.next().await?;
            replied |= message.parent == request && matches!(message.body, Body::Reply(_));
            idle |= message.parent == request && matches!(message.body, Body::Idle);
        }
        Ok(())
    }
}
