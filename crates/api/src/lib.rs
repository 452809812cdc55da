//! What travels over HTTP: requests, replies, events and error codes. The daemon and `execctl` share
//! these types, and the OpenAPI schemas are derived from them. So a doc comment on a type or a field
//! is its description in `/openapi.json`, and the order of the fields is their order in a reply.

pub mod code;
pub mod command;
pub mod daemon;
mod error;
mod event;
mod fields;
pub mod files;
pub mod images;
pub mod isolated;
pub mod lifecycle;
pub mod network;
pub mod paths;
pub mod terminal;

pub use self::error::{ErrorBody, ErrorCode, Unauthorized};
pub use self::event::{Event, Failure, Output, RunReport, StopReason, Timestamped};
pub use self::fields::{Encoding, MAX_UNIX_ID, Time, Variables, milliseconds, never_null, unix_milliseconds};

/// The header of a reply that names the fields and query parameters which the daemon did not know.
pub const IGNORED_FIELDS_HEADER: &str = "Execd-Ignored-Fields";
/// `keep` or `strip`. It chooses the line endings of one request's output events.
pub const LINE_ENDINGS_HEADER: &str = "execd-line-endings";
pub const TOKEN_HEADER: &str = "X-EXECD-ACCESS-TOKEN";
/// How the SDKs send their API key, which serves as the token when there is no control plane.
pub const API_KEY_HEADER: &str = "OPEN-SANDBOX-API-KEY";
