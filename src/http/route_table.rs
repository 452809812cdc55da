//! Names the route of a request, for its metrics, and the methods that a path takes. A new route needs a row here.

use std::sync::LazyLock;

const SESSION_PREFIX: &str = "/v1/isolated/session/:sessionId";
const IDENTITY_PREFIX: &str = "/v1/filesystem/:uid/:gid";

/// Methods and path.
const SESSION_ROUTES: &[(&str, &str)] = &[
    ("POST", "/run"),
    ("GET DELETE", ""),
    ("GET DELETE", "/runs/:runId"),
    ("GET", "/runs/:runId/logs"),
    ("GET", "/diff"),
    ("GET", "/changes"),
    ("POST", "/commit"),
    ("POST", "/refresh"),
    ("POST", "/reset"),
    ("GET POST", "/checkpoints"),
    ("DELETE", "/checkpoints/:checkpointId"),
    ("POST", "/rollback"),
    ("POST", "/fork"),
    ("GET", "/watch"),
];

const OTHER_ROUTES: &[(&str, &str)] = &[
    ("POST", "/v1/isolated/session"),
    ("POST", "/v1/isolated/run"),
    ("GET", "/v1/isolated/sessions"),
    ("GET", "/v1/isolated/capabilities"),
    ("GET", "/ping"),
    ("GET POST DELETE", "/command"),
    ("GET", "/command/status/:id"),
    ("GET", "/command/:id/logs"),
    ("GET", "/command/:id/events"),
    ("POST", "/session"),
    ("DELETE", "/session/:sessionId"),
    ("POST", "/session/:sessionId/run"),
    ("POST DELETE", "/code"),
    ("POST", "/code/context"),
    ("GET DELETE", "/code/contexts"),
    ("GET DELETE", "/code/contexts/:contextId"),
    ("POST", "/pty"),
    ("GET DELETE", "/pty/:sessionId"),
    ("GET", "/pty/:sessionId/ws"),
    ("GET", "/metrics"),
    ("GET", "/metrics/prometheus"),
    ("GET", "/metrics/watch"),
    ("GET", "/openapi.json"),
    ("GET", "/v1/sandboxes/:sandboxId/endpoints/:port"),
];

/// Method, path and operation. These are served under every prefix.
const FILE_ROUTES: &[(&str, &str, &str)] = &[
    ("GET", "/files/info", "info"),
    ("GET", "/files/search", "search"),
    ("GET", "/files/download", "download"),
    ("POST", "/files/upload", "upload"),
    ("POST", "/files/mv", "rename"),
    ("POST", "/files/permissions", "chmod"),
    ("POST", "/files/replace", "replace"),
    ("DELETE", "/files", "delete"),
    ("GET", "/directories/list", "listdir"),
    ("POST", "/directories", "mkdir"),
    ("DELETE", "/directories", "rmdir"),
];

pub struct Route {
    methods: &'static str,
    suffix: &'static str,
    pub label: String,
    pub file_operation: Option<&'static str>,
}

/// The routes under each prefix.
static GROUPS: LazyLock<[(&str, Vec<Route>); 3]> = LazyLock::new(|| {
    [(SESSION_PREFIX, SESSION_ROUTES), (IDENTITY_PREFIX, &[]), ("", OTHER_ROUTES)].map(|(prefix, own)| {
        let files = FILE_ROUTES.iter().map(|&(method, suffix, operation)| (method, suffix, Some(operation)));
        let rows = own.iter().map(|&(methods, suffix)| (methods, suffix, None)).chain(files);
        let route = |(methods, suffix, file_operation)| Route {
            methods,
            suffix,
            label: format!("{prefix}{suffix}"),
            file_operation,
        };
        (prefix, rows.map(route).collect())
    })
});

fn at(path: &str) -> impl Iterator<Item = &'static Route> {
    let path = path.strip_suffix('/').unwrap_or(path).as_bytes();
    let group = GROUPS.iter().find_map(|(prefix, routes)| Some((strip(prefix, path)?, routes)));
    group.into_iter().flat_map(|(rest, routes)| {
        routes.iter().filter(move |route| strip(route.suffix, rest).is_some_and(<[u8]>::is_empty))
    })
}

pub fn find(method: &str, path: &str) -> Option<&'static Route> {
    at(path).find(|route| route.methods.split(' ').any(|name| name == method))
}

/// The value of an `Allow` header.
pub fn allowed_methods(path: &str) -> String {
    at(path).flat_map(|route| route.methods.split(' ')).collect::<Vec<_>>().join(", ")
}

/// What follows `pattern` at the start of `path`. A `:name` stands for one segment.
fn strip<'a>(pattern: &str, mut path: &'a [u8]) -> Option<&'a [u8]> {
    let after_segment = |text: &[u8]| memchr::memchr(b'/', text).unwrap_or(text.len());
    let mut pattern = pattern.as_bytes();
    loop {
        (pattern, path) = match (pattern, path) {
            ([], _) => return Some(path),
            ([b':', ..], [_, ..]) => (&pattern[after_segment(pattern)..], &path[after_segment(path)..]),
            ([wanted, pattern @ ..], [found, path @ ..]) if wanted == found => (pattern, path),
            _ => return None,
        };
    }
}
