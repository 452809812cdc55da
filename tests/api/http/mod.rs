//! What all routes share, and the proxy.

mod openapi;
mod proxy;
mod session_guard;
