//! Tells an SDK where to reach a sandbox's port.

use std::sync::Arc;

use execd_api::daemon::Endpoint;
use execd_api::lifecycle::API_PORT;
use execd_api::{TOKEN_HEADER, paths};
use hyper::header::HOST;
use hyper::{HeaderMap, StatusCode};

use super::find;
use crate::App;
use crate::http::request::Query;
use crate::http::{Answer, ApiError, Credential, json_reply};

/// The id under which an SDK reaches the daemon's own host.
const LOCAL: &str = "local";

pub fn get(id: String, port: String, query: Query, headers: HeaderMap, app: Arc<App>) -> Answer {
    let port: u16 = port.parse().expect("the table matches only a valid port");
    let sandbox = (id != LOCAL).then(|| find(&app, &id)).transpose()?;
    // The address that reached us, which is the one that works from where the client is.
    let host = headers
        .get(HOST)
        .and_then(|host| host.to_str().ok())
        .ok_or_else(|| ApiError::invalid("the Host header is missing"))?;
    let (endpoint, token) = match sandbox {
        Some(_) if query.get("expires").is_some() => {
            return Err(ApiError::not_implemented("a signed endpoint (`expires`)"));
        }
        Some(_) if port == 0 => return Err(ApiError::invalid("a port runs from 1 to 65535")),
        Some(sandbox) => {
            (format!("{host}{}/{}/proxy/{port}", paths::SANDBOXES, sandbox.id), Some(sandbox.token().into()))
        }
        None => {
            let endpoint = if port == API_PORT { host.into() } else { format!("{host}/proxy/{port}") };
            // The caller has just sent the token, of which the daemon may know only the hash.
            let settings = app.settings.get();
            let token = Credential::in_force(&settings).and_then(|credential| credential.find_in(&headers));
            (endpoint, token.map(|token| String::from_utf8_lossy(token.as_bytes()).into_owned()))
        }
    };
    let headers = token.map(|token| (TOKEN_HEADER.into(), token)).into_iter().collect();
    Ok(json_reply(StatusCode::OK, &Endpoint { endpoint, headers }))
}
