//! The server's side of a WebSocket handshake. warp's own filter cannot size the buffers, and turns a
//! bad handshake into a rejection that names no cause.

mod metered;

use std::convert::Infallible;

use hyper::header::{
    CONNECTION, HeaderValue, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, StatusCode};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use warp::reply::with_header;
use warp::{Filter, Reply};

use self::metered::Metered;
use super::error::ApiError;
use super::reply::Answer;

/// The library zeroes this much before every read, also that of one keystroke.
const READ_BUFFER_BYTES: usize = 4096;
/// Above the largest message that we send. It bounds the pongs owed to a client that does not read.
const WRITE_BUFFER_BYTES: usize = 2 << 20;

/// Room for a frame is reserved when its header arrives, so there must be some limit.
const MAX_MESSAGE_BYTES: u64 = 64 << 20;

pub type Socket = WebSocketStream<Metered>;

pub struct Handshake {
    headers: HeaderMap,
    upgrade: Option<OnUpgrade>,
}

pub fn handshake() -> impl Filter<Extract = (Handshake,), Error = Infallible> + Clone {
    warp::header::headers_cloned()
        .and(warp::ext::optional())
        .map(|headers, upgrade| Handshake { headers, upgrade })
}

impl Handshake {
    /// Returns the reply that completes the handshake. `serve` runs once the client has it.
    pub fn accept<F: Future<Output = ()> + Send>(
        self,
        max_message_bytes: u64,
        serve: impl FnOnce(Socket) -> F + Send + 'static,
    ) -> Answer {
        let has = |name, wanted: &str| {
            self.headers
                .get(name)
                .is_some_and(|value: &HeaderValue| value.as_bytes().eq_ignore_ascii_case(wanted.as_bytes()))
        };
        let is_websocket = has(UPGRADE, "websocket") && has(SEC_WEBSOCKET_VERSION, "13");
        let (true, Some(upgrade), Some(key)) =
            (is_websocket, self.upgrade, self.headers.get(SEC_WEBSOCKET_KEY))
        else {
            return Err(ApiError::invalid("this route takes a WebSocket handshake, version 13"));
        };
        let max_message_bytes = max_message_bytes.min(MAX_MESSAGE_BYTES);
        let limit = usize::try_from(max_message_bytes).ok();
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER_BYTES)
            .max_write_buffer_size(WRITE_BUFFER_BYTES)
            .max_message_size(limit)
            .max_frame_size(limit);
        tokio::spawn(async move {
            if let Ok(connection) = upgrade.await {
                let connection = Metered::new(connection, max_message_bytes);
                serve(Socket::from_raw_socket(connection, Role::Server, Some(config)).await).await;
            }
        });
        let reply = with_header(StatusCode::SWITCHING_PROTOCOLS, CONNECTION, "Upgrade");
        let reply = with_header(reply, UPGRADE, "websocket");
        Ok(with_header(reply, SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes())).into_response())
    }
}
