//! Creating, finding and deleting contexts.

use std::sync::Arc;

use execd_actors::Context;
use execd_api::ErrorCode;
use execd_api::code::{ContextInfo, ContextRequest};
use hyper::StatusCode;

use crate::App;
use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, done, json_reply};

fn describe(context: &Context) -> ContextInfo {
    ContextInfo {
        cwd: context.spec.cwd.as_ref().map(|cwd| cwd.to_string_lossy().into()),
        id: context.id.clone(),
        language: context.spec.language.clone(),
    }
}

fn not_found(id: &str) -> ApiError {
    ApiError::of(ErrorCode::ContextNotFound, format!("context {id} not found"))
}

pub async fn create(body: Body, app: Arc<App>) -> Answer {
    let ContextRequest { language, cwd } = body.json()?;
    if matches!(language.as_str(), "" | "command" | "background-command" | "sql") {
        return Err(ApiError::invalid(format!("the language {language:?} has no contexts")));
    }
    let context = app.interpreter.create(language, cwd.as_deref().filter(|cwd| !cwd.is_empty())).await?;
    Ok(json_reply(StatusCode::OK, &describe(&context)))
}

pub fn list(query: Query, app: Arc<App>) -> Answer {
    let contexts = app.interpreter.list(query.get("language"));
    Ok(json_reply(StatusCode::OK, &Vec::from_iter(contexts.iter().map(|context| describe(context)))))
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
