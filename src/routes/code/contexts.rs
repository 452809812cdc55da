//! Creating, finding and deleting contexts.

use execd_actors::Context;
use execd_api::ErrorCode;
use execd_api::code::{ContextInfo, ContextRequest};
use hyper::StatusCode;

use crate::http::request::{Body, Query};
use crate::http::{Answer, ApiError, done, json_reply};
use crate::routes::Scoped;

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

pub async fn create(body: Body, app: Scoped) -> Answer {
    let ContextRequest { language, cwd } = body.json()?;
    if matches!(language.as_str(), "" | "command" | "background-command" | "sql") {
        return Err(ApiError::invalid(format!("the language {language:?} has no contexts")));
    }
    let context =
        app.interpreter().await?.create(language, cwd.as_deref().filter(|cwd| !cwd.is_empty())).await?;
    Ok(json_reply(StatusCode::OK, &describe(&context)))
}

pub async fn list(query: Query, app: Scoped) -> Answer {
    let contexts = app.interpreter().await?.list(query.get("language"));
    Ok(json_reply(StatusCode::OK, &Vec::from_iter(contexts.iter().map(|context| describe(context)))))
}

pub async fn get(id: String, app: Scoped) -> Answer {
    let context = app.interpreter().await?.get(&id).ok_or_else(|| not_found(&id))?;
    Ok(json_reply(StatusCode::OK, &describe(&context)))
}

pub async fn delete(id: String, app: Scoped) -> Answer {
    app.interpreter().await?.delete(&id).await.ok_or_else(|| not_found(&id))?;
    done()
}

pub async fn delete_all(query: Query, app: Scoped) -> Answer {
    app.interpreter().await?.delete_all(Some(query.required("language")?)).await;
    done()
}
