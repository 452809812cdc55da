//! `X-Request-ID`, which OpenSandbox's SDKs quote in their errors.

use execd_api::paths;
use hyper::header::{HeaderName, HeaderValue};
use hyper::{HeaderMap, Request};
use uuid::Uuid;

const HEADER: HeaderName = HeaderName::from_static("x-request-id");
const MAX_BYTES: usize = 256;

pub struct RequestId(Option<HeaderValue>);

impl RequestId {
    /// The client's own, or on the lifecycle API a new one.
    pub fn of<B>(request: &Request<B>) -> Self {
        let given = request.headers().get(HEADER).filter(|id| id.len() <= MAX_BYTES).cloned();
        let make = || paths::is_lifecycle(request.uri().path()).then(|| Uuid::new_v4().simple().to_string());
        Self(given.or_else(|| make()?.try_into().ok()))
    }

    /// A proxied server's own id stays.
    pub fn write_to(self, reply: &mut HeaderMap) {
        if let Some(id) = self.0 {
            reply.entry(HEADER).or_insert(id);
        }
    }
}
