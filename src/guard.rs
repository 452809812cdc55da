//! Decides whether a request may reach any route.

use std::net::IpAddr;

use execd_conf::Settings;
use hyper::header::{HOST, HeaderValue, ORIGIN};
use hyper::{HeaderMap, StatusCode, Uri};
use subtle::ConstantTimeEq;
use warp::Reply;
use warp::reply::Response;

use crate::error::ApiError;
use crate::routes::json_reply;

pub const TOKEN_HEADER: &str = "X-EXECD-ACCESS-TOKEN";
/// How the SDKs send their API key, which serves as the token when there is no control plane.
pub const API_KEY_HEADER: &str = "OPEN-SANDBOX-API-KEY";

pub fn refusal(settings: &Settings, headers: &HeaderMap) -> Option<Response> {
    if let Some(token) = settings.access_token.expose() {
        let matches =
            |name| headers.get(name).is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into());
        let error =
            || serde_json::json!({ "error": format!("the {TOKEN_HEADER} header is missing or wrong") });
        return (!matches(TOKEN_HEADER) && !matches(API_KEY_HEADER))
            .then(|| json_reply(StatusCode::UNAUTHORIZED, &error()));
    }
    // Any web page can make a browser call loopback, or point its own name there.
    let foreign = [HOST, ORIGIN]
        .into_iter()
        .find(|name| settings.host.is_loopback() && !headers.get_all(name).iter().all(is_local))?;
    let message = format!("the {foreign} header names another site; set an access token to allow that");
    Some(ApiError::new(StatusCode::FORBIDDEN, "FORBIDDEN", message).into_response())
}

fn is_local(value: &HeaderValue) -> bool {
    let Ok(uri) = Uri::try_from(value.as_bytes()) else { return false };
    let host = uri.host().unwrap_or_default();
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
