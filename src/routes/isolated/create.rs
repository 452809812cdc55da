//! Creating a session.

use std::sync::Arc;

use execd_actors::spec::RequestError;
use hyper::StatusCode;

use super::state::describe;
use crate::App;
use crate::http::request::Body;
use crate::http::{Answer, ApiError, json_reply};

pub async fn create(body: Body, app: Arc<App>) -> Answer {
    let spec = app.sessions.spec_for(body.json()?)?;
    Ok(json_reply(StatusCode::CREATED, &describe(&app.sessions.create(spec).await?)))
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        let message = error.to_string();
        match error {
            RequestError::Invalid(_) => Self::invalid(message),
            // OpenSandbox answers an unknown profile as it does a bad path.
            RequestError::UnknownProfile(_) => Self::bad_path(message),
            RequestError::NoSnapshot(name) => execd_actors::Error::NoSnapshot(name).into(),
            RequestError::NotSupported(_) => Self::not_supported(message),
        }
    }
}
