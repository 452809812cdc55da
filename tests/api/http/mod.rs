//! What all routes share, and the proxy.

mod ignored_fields;
mod openapi;
mod proxy;
mod session_guard;
