//! Puts the OpenAPI 3.1 document together from the routes' descriptions.

use execd_api::{API_KEY_HEADER, ErrorBody, TOKEN_HEADER, Unauthorized, paths};
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Value, json};

use super::operation::{Operation, json_content};
use super::{Group, parameters};

const INTRODUCTION: &str = "\
A JSON body is read whatever its content type. In it, `null` means omitted, and unknown fields are
ignored unless the schema forbids them. An empty query value counts as omitted. The header
`Execd-Ignored-Fields` of a reply names the fields and query parameters that were ignored.

An event stream is a series of JSON objects, each on one line and followed by a blank line. With
`sse=standard` they come in `id:` and `data:` frames. A stream's schema describes one such frame.

Each sandbox serves `/ping`, `/metrics`, `/proxy` and the routes for files, commands, code and
terminals below `/v1/sandboxes/{sandbox_id}/proxy/44772`.

Under `runtime_init`, and during any runtime init, all but `/ping`, `/ready` and `/internal/init` give 503
until one has succeeded.

An unknown path gives 404 `NOT_FOUND`, and an unknown method 405 `METHOD_NOT_ALLOWED`.

Past `max_connections`, or with no descriptors left, a new connection gets 429 for all but `/ping`,
`/ready` and `DELETE`. So does work for a session in which `max_queued_per_session` requests wait.
A body past `bodies_total_max_bytes` gets 429, as does a stream or a large reply past
`streams_total_max_bytes`, and any request that lacks a descriptor.
Headers that take longer than `header_timeout` get 408.
";

const TAGS: [(&str, &str); 11] = [
    ("daemon", "The daemon and its host"),
    ("sessions", "Isolated sessions and their runs"),
    ("layers", "A session's changes: diff, commit, checkpoints and forks"),
    ("images", "Stored images, and their way to and from archives and registries"),
    ("snapshots", "The files and shell state of sessions, kept beyond their end"),
    ("networks", "A session's private network: its egress policy, and its servers"),
    ("sandboxes", "OpenSandbox's lifecycle API"),
    ("files", "Files of the host, of a chosen identity or of a session"),
    ("commands", "Commands and shells on the host, with no isolation, or in a sandbox"),
    ("code", "Jupyter kernels and SQL"),
    ("terminals", "Shells over a WebSocket"),
];

pub fn document(groups: &[Group]) -> Value {
    let mut schemas = schema_generator();
    let mut items = json!({
        paths::PROXY: proxy_item(paths::PROXY, "proxy", "daemon"),
        paths::SESSION_PROXY: proxy_item(paths::SESSION_PROXY, "proxyToSession", "networks"),
        paths::SANDBOX_PROXY: proxy_item(paths::SANDBOX_PROXY, "proxyToSandbox", "sandboxes"),
    });
    for group in groups {
        for route in &group.routes {
            let described = (route.describe)((group.describe)(Operation::new(group.tag, schemas)));
            let operation;
            (operation, schemas) = described.finish(group.id_suffix);
            let path = [group.prefix, route.path].concat();
            items[&path]["parameters"] = parameters::describe(&path);
            items[&path][route.method.as_str().to_lowercase()] = operation;
        }
    }
    let responses = shared_responses(&mut schemas);
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "execd",
            "summary": "Isolated shell sessions over HTTP",
            "description": INTRODUCTION,
            "license": { "name": env!("CARGO_PKG_LICENSE"), "identifier": env!("CARGO_PKG_LICENSE") },
            "version": env!("CARGO_PKG_VERSION"),
        },
        "servers": [{ "url": "/" }],
        // The empty requirement is for a daemon with no access token.
        "security": [{ "token": [] }, { "apiKey": [] }, {}],
        "tags": TAGS.map(|(name, text)| json!({ "name": name, "description": text })),
        "paths": items,
        "components": {
            "securitySchemes": security_schemes(),
            "responses": responses,
            "schemas": schemas.take_definitions(true),
        },
    })
}

fn schema_generator() -> SchemaGenerator {
    // `"default": null` only repeats that a field is optional.
    let drop_null_default = |schema: &mut schemars::Schema| {
        if schema.get("default").is_some_and(Value::is_null) {
            schema.remove("default");
        }
    };
    let settings = SchemaSettings::draft2020_12().with_transform(RecursiveTransform(drop_null_default));
    settings.with(|settings| settings.definitions_path = "/components/schemas".into()).into_generator()
}

fn security_schemes() -> Value {
    let bearer = "`metrics_token`, which can only read the metrics";
    json!({
        "token": { "type": "apiKey", "in": "header", "name": TOKEN_HEADER },
        "apiKey": { "type": "apiKey", "in": "header", "name": API_KEY_HEADER, "description": "The same token" },
        "bearer": { "type": "http", "scheme": "bearer", "description": bearer },
    })
}

/// The responses to which `Operation` refers.
fn shared_responses(schemas: &mut SchemaGenerator) -> Value {
    let unauthorized = json_content(schemas.subschema_for::<Unauthorized>().into());
    let content = json_content(schemas.subschema_for::<ErrorBody>().into());
    let error = |text| json!({ "description": text, "content": content });
    json!({
        "Malformed": error("The body or a parameter is malformed. The message names the field"),
        "Unauthorized": { "description": "The access token is missing or wrong", "content": unauthorized },
        "Forbidden": error("No token is set, and the request may come from a session or from a web page"),
        "Stalled": error("The body stopped arriving for `stall_timeout`"),
        "TooLarge": error("The body exceeds `max_body_bytes` or `max_json_depth`"),
        "OverLimit": error("A limit is reached. The message names it"),
    })
}

/// The proxy has no row in the table, because it takes any method and any path below its port.
fn proxy_item(path: &str, id: &str, tag: &str) -> Value {
    let anything = |text| json!({ "description": text, "content": { "*/*": {} } });
    let responses = json!({
        "400": anything("The server's reply, or plain text if the port is no port"),
        "401": anything("The server's reply, or the access token is missing or wrong"),
        "403": anything("The server's reply, or the daemon refuses the caller"),
        "429": anything("The server's reply, or a limit is reached"),
        "502": anything("The server's reply, or plain text if it gave none"),
        "508": anything("The server's reply, or plain text after 8 hops"),
        "default": anything("The server's reply"),
    });
    let mut item = json!({ "parameters": parameters::describe(path) });
    for method in ["Get", "Head", "Post", "Put", "Patch", "Delete", "Options", "Trace"] {
        item[method.to_lowercase()] = json!({
            "operationId": format!("{id}{method}"),
            "summary": "Pass a request to a server on loopback",
            "tags": [tag],
            "responses": responses,
        });
    }
    item["get"]["description"] =
        "Any method is passed on. Bodies are streamed, and upgrades are tunnelled.".into();
    item
}
