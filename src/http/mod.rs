//! HTTP: accepting connections, authenticating, reading requests and streaming replies.

mod accept;
mod auth;
mod connection;
mod descriptors;
mod error;
pub mod events;
mod proxy;
mod reply;
mod reply_body;
pub mod request;
mod route_table;
mod server;
pub mod transfer;
pub mod websocket;

pub use self::accept::Acceptor;
pub use self::auth::TOKEN_HEADER;
pub use self::connection::MIN_READ_BYTES;
pub use self::descriptors::used;
pub use self::error::ApiError;
pub use self::reply::{Answer, Routes, done, json_reply, rfc3339};
pub use self::reply_body::holding;
pub use self::route_table::{allowed_methods, find};
pub use self::server::Server;
