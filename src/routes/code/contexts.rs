//! Creating, finding and deleting contexts.

use std::sync::Arc;

use execd_actors::Context;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::App;
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, done, json_reply};

#[derive(Deserialize)]
#[serde(expecting = "an object with `language`")]
struct Fields {
    language: String,
    cwd: Option<String>,
}

fn describe(context: &Context) -> Value {
    let mut fields = json!({ "id": context.id, "language": context.spec.language });
    if let Some(cwd) = &context.spec.cwd {
        fields["cwd"] = cwd.to_string_lossy().into();
    }
    fields
}

fn not_found(id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "CONTEXT_NOT_FOUND", format!("context {id} not found"))
}

pub async fn create(body: Body, app: Arc<App>) -> Answer {
    let Fields { language, cwd } = body.json()?;
    if matches!(language.as_str(), "" | "command" | "background-command" | "sql") {
        return Err(ApiError::invalid(format!("the language {language:?} has no contexts")));
    }
    let context = app.interpreter.create(language, cwd.as_deref().filter(|cwd| !cwd.is_empty())).await?;
    Ok(json_reply(StatusCode::OK, &describe(&context)))
}

pub fn list(query: Query, app: Arc<App>) -> Answer {
    let contexts = app.interpreter.list(query.get("language"));
    Ok(json_reply(StatusCode::OK, &Value::from_iter(contexts.iter().map(|context| describe(context)))))
}

pub fn get(id: String, app: Arc<App>) -> Answer {
    let context = app.interpreter.get(&id).ok_or_else(|| not_found(&id))?;
    Ok(json_reply(StatusCode::OK, &describe(&context)))
}

pub async fn delete(id: String, app: Arc<App>) -> Answer {
    app.interpreter.delete(&id).await.ok_or_else(|| not_found(&id))?;
    done()
}

pub async fn delete_all(query: Query, app: Arc<App>) -> Answer {
    app.interpreter.delete_all(Some(query.required("language")?)).await;
    done()
}
