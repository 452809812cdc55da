//! What a route of the top-level API works on: the host, or the sandbox whose endpoint was called.

use std::ops::Deref;
use std::sync::Arc;

use execd_actors::{Interpreter, ManagedSandbox, Scope};
use execd_api::{Encoding, LINE_ENDINGS_HEADER};
use hyper::header::HeaderValue;
use warp::Filter;
use warp::filters::BoxedFilter;

use super::with;
use crate::App;
use crate::http::events::{Frames, OutputEncoder};
use crate::http::{ApiError, InSandbox};

pub(crate) struct Scoped {
    app: Arc<App>,
    pub scope: Scope,
    pub sandbox: Option<Arc<ManagedSandbox>>,
    line_endings: Option<HeaderValue>,
}

pub fn scoped(app: &Arc<App>) -> BoxedFilter<(Scoped,)> {
    let line_endings =
        warp::header::value(LINE_ENDINGS_HEADER).map(Some).or(warp::any().map(|| None)).unify();
    let combine = |app, endpoint: Option<InSandbox>, line_endings| {
        let (sandbox, scope) = endpoint.map(|InSandbox { sandbox, scope }| (sandbox, scope)).unzip();
        Scoped { app, scope: scope.unwrap_or_default(), sandbox, line_endings }
    };
    with(app).and(warp::ext::optional()).and(line_endings).map(combine).boxed()
}

impl Deref for Scoped {
    type Target = App;

    fn deref(&self) -> &App {
        &self.app
    }
}

impl Scoped {
    pub async fn interpreter(&self) -> Result<Arc<Interpreter>, ApiError> {
        match &self.sandbox {
            Some(sandbox) => Ok(sandbox.interpreter().await?),
            None => Ok(self.host_interpreter.clone()),
        }
    }

    /// The line endings are the request's, else the sandbox's, else the daemon's.
    pub fn encoder(&self, frames: Frames, encoding: Option<Encoding>) -> Result<OutputEncoder, ApiError> {
        let line_endings = match self.line_endings.as_ref().filter(|header| !header.is_empty()) {
            Some(header) => serde_json::from_value(String::from_utf8_lossy(header.as_bytes()).into())
                .map_err(|error| ApiError::invalid(format!("{LINE_ENDINGS_HEADER}: {error}")))?,
            None => (self.sandbox.as_ref().and_then(|sandbox| sandbox.line_endings()))
                .unwrap_or_else(|| self.settings.get().line_endings),
        };
        Ok(OutputEncoder::new(frames, encoding.unwrap_or_default(), line_endings))
    }
}
