//! `/code`: cells, SQL, and the contexts that keep a kernel's state.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::never_null;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with `code`")]
#[schemars(example = json!({ "code": "6 * 7", "context": { "language": "python" } }))]
pub struct CodeRequest {
    #[schemars(length(min = 1))]
    pub code: String,
    pub context: Option<ContextChoice>,
}

#[derive(Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with `language`")]
pub struct ContextChoice {
    /// By default the language's own context
    pub id: Option<String>,
    /// `command` (the default), `background-command`, `sql`, or a kernel's language
    pub language: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(expecting = "an object with `language`")]
pub struct ContextRequest {
    #[schemars(length(min = 1))]
    pub language: String,
    /// Made if it is missing
    pub cwd: Option<String>,
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(rename = "Context", transform = never_null)]
pub struct ContextInfo {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    pub id: String,
    pub language: String,
}
