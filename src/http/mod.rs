//! HTTP: accepting connections, authenticating, routing, reading requests and streaming replies.

mod accept;
mod auth;
mod connection;
mod credential;
mod endpoints;
mod error;
pub mod events;
mod fds;
mod log_reply;
mod proxy;
mod reply;
mod reply_body;
pub mod request;
mod request_id;
mod routing;
mod self_wake;
mod server;
mod socket;
pub mod transfer;
pub mod websocket;

pub use self::accept::{Acceptor, listen};
pub use self::connection::MIN_READ_BYTES;
pub use self::credential::Credential;
pub use self::endpoints::InSandbox;
pub use self::error::{ApiError, terminal_error_code};
pub use self::log_reply::log_reply;
pub use self::reply::{Answer, done, json_reply};
pub use self::reply_body::holding;
pub use self::routing::{Group, Operation, Params, Route, Table, document, param, params};
pub use self::server::Server;
