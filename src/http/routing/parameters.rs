//! The `{name}` segments of paths: matching, reading, labelling and describing them.

use execd_api::MAX_UNIX_ID;
use execd_api::paths::parameter_name;
use hyper::Uri;
use serde_json::{Value, json};
use warp::{Filter, Rejection};

/// Whether `path` fits `pattern`. It may have one more slash at its end.
pub fn matches(pattern: &str, path: &str) -> bool {
    let mut segments = path.strip_suffix('/').unwrap_or(path).split('/');
    let fits = |wanted| match (parameter_name(wanted), segments.next()) {
        (_, None) => false,
        (None, Some(segment)) => segment == wanted,
        (Some("port"), Some(segment)) => segment.parse::<u16>().is_ok(),
        (Some(_), Some(segment)) => !segment.is_empty(),
    };
    pattern.split('/').all(fits) && segments.next().is_none()
}

/// The parameters in a request's path.
#[derive(Clone)]
pub struct Params {
    pattern: &'static str,
    uri: Uri,
}

impl Params {
    pub(super) fn new(pattern: &'static str, uri: Uri) -> Self {
        Self { pattern, uri }
    }

    /// The segment as it was sent, with no percent-decoding.
    pub fn get(&self, name: &str) -> Option<&str> {
        let index = self.pattern.split('/').position(|segment| parameter_name(segment) == Some(name))?;
        self.uri.path().split('/').nth(index)
    }
}

pub fn params() -> impl Filter<Extract = (Params,), Error = Rejection> + Clone {
    warp::ext::get()
}

pub fn param(name: &'static str) -> impl Filter<Extract = (String,), Error = Rejection> + Clone {
    params().map(move |params: Params| params.get(name).expect("the route's path has it").to_owned())
}

/// `pattern` as the request metrics name it: `{run_id}` becomes `:runId`.
pub fn label(pattern: &str) -> String {
    let segments = pattern.split('/').map(|segment| match parameter_name(segment) {
        None => segment.into(),
        Some("shell_id" | "terminal_id") => ":sessionId".into(),
        Some("command_id") => ":id".into(),
        Some(name) => format!(":{}", name.replace("_id", "Id")),
    });
    segments.collect::<Vec<String>>().join("/")
}

/// The OpenAPI parameters of `pattern`.
pub fn describe(pattern: &str) -> Value {
    let describe = |name| {
        let mut parameter = json!({ "name": name, "in": "path", "required": true });
        parameter["schema"] = match name {
            "port" => json!({ "type": "integer", "minimum": 0, "maximum": u16::MAX }),
            "uid" | "gid" => json!({ "type": "integer", "minimum": 0, "maximum": MAX_UNIX_ID }),
            "sandbox_id" => json!({ "type": "string", "examples": ["local"] }),
            _ => json!({ "type": "string" }),
        };
        if name == "rest" {
            parameter["description"] = "The server's own path, which may be empty or hold slashes".into();
        }
        parameter
    };
    pattern.split('/').filter_map(parameter_name).map(describe).collect()
}
