//! What travels over HTTP: requests, replies, events and error codes. The daemon and `execctl` share
//! these types, and the OpenAPI schemas are derived from them.

pub mod files;
pub mod isolated;
