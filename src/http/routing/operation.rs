//! Builds the OpenAPI description of one route. The schemas come from the types in `execd_api`.

use execd_api::{ErrorBody, LINE_ENDINGS_HEADER};
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

/// The names of responses in the document's `components`, by status.
const FOR_ALL: [(u16, &str); 3] = [(401, "Unauthorized"), (403, "Forbidden"), (429, "OverLimit")];
const FOR_BODIES: [(u16, &str); 3] = [(400, "Malformed"), (408, "Stalled"), (413, "TooLarge")];

pub struct Operation {
    fields: Value,
    /// Collects the named schemas of the whole document. It is handed from one operation to the next.
    schemas: SchemaGenerator,
}

impl Operation {
    pub(super) fn new(tag: &str, schemas: SchemaGenerator) -> Self {
        Self { fields: json!({ "tags": [tag] }), schemas }.shared_responses(FOR_ALL)
    }

    pub(super) fn finish(mut self, id_suffix: &str) -> (Value, SchemaGenerator) {
        if let Value::String(id) = &mut self.fields["operationId"] {
            *id += id_suffix;
        }
        (self.fields, self.schemas)
    }

    /// The names of the query parameters.
    pub(super) fn query_names(&self) -> Vec<String> {
        let parameters = self.fields["parameters"].as_array().into_iter().flatten();
        let in_query = parameters.filter(|parameter| parameter["in"] == "query");
        in_query.filter_map(|parameter| parameter["name"].as_str().map(Into::into)).collect()
    }

    fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.fields[field] = value.into();
        self
    }

    pub fn id(self, id: &str) -> Self {
        self.set("operationId", id)
    }

    pub fn summary(self, text: &str) -> Self {
        self.set("summary", text)
    }

    pub fn description(self, text: &str) -> Self {
        self.set("description", text)
    }

    /// Says that `metrics_token` opens this route too.
    pub fn accepts_metrics_token(self) -> Self {
        self.set("security", json!([{ "token": [] }, { "apiKey": [] }, { "bearer": [] }, {}]))
    }

    /// Says that no limit on connections refuses this route.
    pub fn never_over_limit(mut self) -> Self {
        self.fields["responses"].as_object_mut().and_then(|responses| responses.remove("429"));
        self
    }

    /// The schema of `T`, or a reference to it.
    pub fn schema<T: JsonSchema>(&mut self) -> Value {
        self.schemas.subschema_for::<T>().into()
    }

    /// Adds `T` to the named schemas, for a description that mentions it.
    pub fn define<T: JsonSchema>(mut self) -> Self {
        self.schema::<T>();
        self
    }

    /// Adds an OpenAPI parameter object. An empty description is left out.
    pub fn parameter(mut self, mut parameter: Value) -> Self {
        if let Some(fields) = parameter.as_object_mut() {
            fields.retain(|_, value| value != "");
        }
        match &mut self.fields["parameters"] {
            Value::Array(parameters) => parameters.push(parameter),
            none => *none = json!([parameter]),
        }
        self
    }

    pub fn query<T: JsonSchema>(mut self, name: &str, text: &str) -> Self {
        let schema = self.schema::<T>();
        self.query_with(name, text, schema)
    }

    pub fn query_with(self, name: &str, text: &str, schema: Value) -> Self {
        self.parameter(json!({ "name": name, "in": "query", "description": text, "schema": schema }))
    }

    pub fn required_query(self, name: &str, text: &str) -> Self {
        let schema = json!({ "type": "string", "minLength": 1 });
        self.parameter(
            json!({ "name": name, "in": "query", "required": true, "description": text, "schema": schema }),
        )
    }

    pub fn header(self, name: &str, text: &str) -> Self {
        let schema = json!({ "type": "string" });
        self.parameter(json!({ "name": name, "in": "header", "description": text, "schema": schema }))
    }

    pub fn sse(self) -> Self {
        self.query_with("sse", "Frames the events for a generic SSE client", json!({ "enum": ["standard"] }))
    }

    pub fn line_endings(self) -> Self {
        let text = "Whether output events keep their line endings. It wins over the sandbox's choice and the daemon's";
        let schema = json!({ "enum": ["keep", "strip", ""] });
        self.parameter(
            json!({ "name": LINE_ENDINGS_HEADER, "in": "header", "description": text, "schema": schema }),
        )
    }

    pub fn cursor(self) -> Self {
        let schema = json!({ "type": "integer", "minimum": 0, "default": 0 });
        self.query_with("cursor", "The byte offset to read from", schema)
    }

    pub fn body<T: JsonSchema>(mut self) -> Self {
        let content = json_content(self.schema::<T>());
        self.request_body(true, content)
    }

    pub fn optional_body<T: JsonSchema>(mut self) -> Self {
        let content = json_content(self.schema::<T>());
        self.request_body(false, content)
    }

    /// A form whose parts are the fields of `T`. `encoding` is an OpenAPI encoding object for each.
    pub fn upload<T: JsonSchema>(mut self, encoding: Value) -> Self {
        let form = json!({ "schema": self.schema::<T>(), "encoding": encoding });
        self.request_body(true, json!({ "multipart/form-data": form }))
    }

    pub fn binary_body(self) -> Self {
        self.request_body(true, json!({ "application/octet-stream": {} }))
    }

    fn request_body(self, required: bool, content: Value) -> Self {
        self.set("requestBody", json!({ "required": required, "content": content }))
            .shared_responses(FOR_BODIES)
    }

    /// Refers to these for each status that has no description yet.
    fn shared_responses(mut self, names: [(u16, &str); 3]) -> Self {
        for (status, name) in names {
            let response = &mut self.fields["responses"][status.to_string()];
            if response.is_null() {
                *response = json!({ "$ref": format!("#/components/responses/{name}") });
            }
        }
        self
    }

    /// Adds an OpenAPI response object.
    pub fn response(mut self, status: u16, response: Value) -> Self {
        self.fields["responses"][status.to_string()] = response;
        self
    }

    /// An empty reply, or from 400 on an error.
    pub fn status(self, status: u16, text: &str) -> Self {
        match status {
            ..400 => self.response(status, json!({ "description": text })),
            _ => self.json::<ErrorBody>(status, text),
        }
    }

    pub fn json<T: JsonSchema>(mut self, status: u16, text: &str) -> Self {
        let content = json_content(self.schema::<T>());
        self.response(status, json!({ "description": text, "content": content }))
    }

    /// A stream in which the JSON of each frame is a `T`.
    pub fn events<T: JsonSchema>(mut self, status: u16, text: &str) -> Self {
        let event = self.schema::<T>();
        let data =
            json!({ "type": "string", "contentMediaType": "application/json", "contentSchema": event });
        let frame = json!({ "type": "object", "properties": { "id": { "type": "string" }, "data": data } });
        let content = json!({ "text/event-stream": { "schema": frame } });
        self.response(status, json!({ "description": text, "content": content }))
    }

    /// The reply that `log_reply` gives.
    pub fn log(self, cursor_header: &str, text: &str) -> Self {
        let schema = json!({ "type": "integer", "minimum": 0 });
        let cursor = json!({ "description": "The next cursor", "required": true, "schema": schema });
        let content = json!({ "text/plain": { "schema": { "type": "string" } } });
        self.response(
            200,
            json!({ "description": text, "headers": { cursor_header: cursor }, "content": content }),
        )
    }
}

pub(super) fn json_content(schema: Value) -> Value {
    json!({ "application/json": { "schema": schema } })
}
