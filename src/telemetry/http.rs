//! Times requests. Labels come from a fixed table, so no client can multiply them.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Instant;

use execd_actors::metrics::histogram;
use hyper::body::{Body, Frame, SizeHint};
use hyper::{Method, Response, StatusCode};
use prometheus::HistogramVec;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;

pub const REQUEST_DURATION: &str = "execd_http_request_duration_seconds";
pub const FILE_DURATION: &str = "execd_file_operation_duration_seconds";

const PROXY_ROUTE: &str = "/proxy/:port";
/// As nginx logs it: the client left before there was an answer.
const CLIENT_LEFT: u16 = 499;

static REQUESTS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram(
        REQUEST_DURATION,
        "Time from a request to the end of its reply.",
        &["method", "route", "status"],
    )
});
static FILE_OPERATIONS: LazyLock<HistogramVec> =
    LazyLock::new(|| histogram(FILE_DURATION, "Time that file requests take.", &["operation", "result"]));

pub fn collect() -> Vec<MetricFamily> {
    [&REQUESTS, &FILE_OPERATIONS].into_iter().flat_map(|histogram| histogram.collect()).collect()
}

/// Records its request when it is dropped.
pub struct RequestTimer {
    began: Instant,
    method: &'static str,
    route: &'static str,
    file_operation: Option<&'static str>,
    status: StatusCode,
}

impl RequestTimer {
    pub fn start_proxied(method: &Method) -> Self {
        Self::start(method, PROXY_ROUTE, None)
    }

    pub fn start_unmatched(method: &Method) -> Self {
        Self::start(method, "unknown", None)
    }

    pub fn start(method: &Method, route: &'static str, file_operation: Option<&'static str>) -> Self {
        let usual = ["GET", "POST", "DELETE", "PUT", "PATCH", "HEAD", "OPTIONS"];
        Self {
            began: Instant::now(),
            method: usual.into_iter().find(|name| *name == method.as_str()).unwrap_or("other"),
            route,
            file_operation,
            status: StatusCode::from_u16(CLIENT_LEFT).expect("it has three digits"),
        }
    }

    /// The reply's body takes the timer along, so a stream is timed to its end.
    pub fn until_end_of<B>(mut self, reply: Response<B>) -> Response<Timed<B>> {
        let status = reply.status();
        // A workload chooses a proxied status, so only its class is kept.
        let class = || StatusCode::from_u16(status.as_u16() / 100 * 100).unwrap_or(status);
        self.status = if self.route == PROXY_ROUTE { class() } else { status };
        reply.map(|body| Timed { body, _timer: self })
    }
}

impl Drop for RequestTimer {
    fn drop(&mut self) {
        let seconds = self.began.elapsed().as_secs_f64();
        REQUESTS.with_label_values(&[self.method, self.route, self.status.as_str()]).observe(seconds);
        if let Some(operation) = self.file_operation {
            let result = if self.status.as_u16() < 400 { "success" } else { "error" };
            FILE_OPERATIONS.with_label_values(&[operation, result]).observe(seconds);
        }
    }
}

pub struct Timed<B> {
    body: B,
    _timer: RequestTimer,
}

impl<B: Body + Unpin> Body for Timed<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
