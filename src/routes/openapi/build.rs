//! The build script. It puts the description of every route together from the YAML files beside it.
//!
//! Each file has `paths`, `parameters` and `schemas` as in OpenAPI 3.1, with these short forms:
//!
//! | Written | Stands for |
//! |---|---|
//! | `$ref: Name`, `parameters: [name]` | A reference to that schema or parameter |
//! | `{name}` in a path | The parameter of that name |
//! | `body: Name`, `body: Name?` | A required or optional JSON body, and the ways in which reading one fails |
//! | `200: [Name, text]` | A JSON reply |
//! | `200: [events, Name, text]` | A stream of such events |
//! | `200: text`, `404: text` | An empty reply; an error |
//! | `prefixes` | The file's paths are served under each of these |

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

const HEAD: &str = include_str!("head.yaml");
const PARTS: [(&str, &str); 7] = [
    ("daemon", include_str!("daemon.yaml")),
    ("sessions", include_str!("sessions.yaml")),
    ("layers", include_str!("layers.yaml")),
    ("files", include_str!("files.yaml")),
    ("commands", include_str!("commands.yaml")),
    ("code", include_str!("code.yaml")),
    ("terminals", include_str!("terminals.yaml")),
];
const FOR_ALL: [(&str, &str); 2] = [("401", "Unauthorized"), ("403", "Forbidden")];
const FOR_BODIES: [(&str, &str); 3] = [("400", "Malformed"), ("408", "Stalled"), ("413", "TooLarge")];

type Object = Map<String, Value>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Part {
    prefixes: Vec<Prefix>,
    paths: Object,
    parameters: Object,
    schemas: Object,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Prefix {
    path: String,
    /// Ends each `operationId`.
    suffix: String,
    /// For the statuses that an operation does not describe itself.
    responses: Object,
}

fn main() {
    // Cargo watches the included files by itself. This keeps it from watching all others.
    println!("cargo::rerun-if-changed={}", file!());
    let directory = std::env::var_os("OUT_DIR").expect("Cargo sets it");
    std::fs::write(Path::new(&directory).join("openapi.json"), document().to_string())
        .expect("the build directory is writable");
}

fn document() -> Value {
    let mut document: Value = serde_yaml::from_str(HEAD).unwrap_or_else(|error| panic!("head.yaml: {error}"));
    document["info"]["version"] = env!("CARGO_PKG_VERSION").into();
    for (tag, text) in PARTS {
        let mut part: Part = serde_yaml::from_str(text).unwrap_or_else(|error| panic!("{tag}.yaml: {error}"));
        if part.prefixes.is_empty() {
            part.prefixes.push(Prefix::default());
        }
        for prefix in &part.prefixes {
            for (path, item) in &part.paths {
                let path = format!("{}{path}", prefix.path);
                document["paths"][&path] = path_item(&path, item.clone(), prefix, tag);
            }
        }
        for (kind, components) in [("parameters", part.parameters), ("schemas", part.schemas)] {
            for (name, component) in components {
                document["components"][kind][name] = component;
            }
        }
    }
    complete_references(&mut document);
    document
}

fn reference(kind: &str, name: &str) -> Value {
    json!({ "$ref": format!("#/components/{kind}/{name}") })
}

fn path_item(path: &str, mut item: Value, prefix: &Prefix, tag: &str) -> Value {
    for operation in item.as_object_mut().into_iter().flat_map(Map::values_mut) {
        expand(operation, prefix);
        operation["tags"] = json!([tag]);
    }
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    item["parameters"] = names.map(|name| reference("parameters", name)).collect();
    item
}

fn expand(operation: &mut Value, prefix: &Prefix) {
    if let Value::String(id) = &mut operation["operationId"] {
        *id += &prefix.suffix;
    }
    for parameter in operation.get_mut("parameters").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Value::String(name) = parameter {
            *parameter = reference("parameters", name);
        }
    }
    if let Some(Value::String(name)) = operation.as_object_mut().and_then(|fields| fields.remove("body")) {
        let content = json_content(name.trim_end_matches('?'));
        operation["requestBody"] = json!({ "required": !name.ends_with('?'), "content": content });
    }
    let for_bodies = FOR_BODIES.iter().filter(|_| operation.get("requestBody").is_some());
    let crowded = [("429", "Crowded")].iter().filter(|_| operation["operationId"] != "ping");
    let shared = FOR_ALL.iter().chain(for_bodies).chain(crowded);
    let mut responses: Object =
        shared.map(|(status, name)| (status.to_string(), reference("responses", name))).collect();
    for (status, given) in
        prefix.responses.iter().chain(operation["responses"].as_object().into_iter().flatten())
    {
        responses.insert(status.clone(), response(status, given));
    }
    operation["responses"] = responses.into();
}

fn response(status: &str, given: &Value) -> Value {
    let with_body = |text, schema| json!({ "description": text, "content": json_content(schema) });
    match (given, given.as_array().map_or(&[][..], Vec::as_slice)) {
        (Value::String(_), _) if status < "400" => json!({ "description": given }),
        (Value::String(_), _) => with_body(given, "Error"),
        (_, [Value::String(schema), text]) => with_body(text, schema),
        (_, [_, event, text]) => {
            let data = json!({ "type": "string", "contentMediaType": "application/json", "contentSchema": { "$ref": event } });
            let frame =
                json!({ "type": "object", "properties": { "id": { "type": "string" }, "data": data } });
            json!({ "description": text, "content": { "text/event-stream": { "schema": frame } } })
        }
        _ => given.clone(),
    }
}

fn json_content(schema: &str) -> Value {
    json!({ "application/json": { "schema": { "$ref": schema } } })
}

fn complete_references(value: &mut Value) {
    if let Some(Value::String(name)) = value.get_mut("$ref")
        && !name.starts_with('#')
    {
        name.insert_str(0, "#/components/schemas/");
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(complete_references),
        Value::Array(items) => items.iter_mut().for_each(complete_references),
        _ => {}
    }
}
