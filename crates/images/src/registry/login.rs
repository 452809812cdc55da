//! Answers a registry's challenge, with a password or with a token from its token service.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Body, Method, Response, Url};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::credentials::look_up;
use super::endpoint::{authority, check_target};
use super::repository::{Repository, Request};
use super::{Credentials, ErrorKind, RegistryError, Result};

const MAX_TOKEN_REPLY_BYTES: usize = 1 << 20;

/// It lasts for one pull or push, so one caller's token never serves another.
pub struct Login {
    /// The daemon's own are looked up at the first challenge. An error says why they could not be.
    credentials: OnceCell<std::result::Result<Option<Credentials>, String>>,
    scopes: Vec<String>,
    authorization: Mutex<Option<HeaderValue>>,
    /// Held while logging in, so that parallel requests get one token between them.
    turn: tokio::sync::Mutex<()>,
}

enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Login {
    pub fn new(given: Option<Credentials>, scope: String) -> Self {
        Self {
            credentials: OnceCell::new_with(given.map(|given| Ok(Some(given)))),
            scopes: vec![scope],
            authorization: Mutex::default(),
            turn: Default::default(),
        }
    }

    /// Also asks for the right to read `repository`.
    pub fn add_source(&mut self, repository: &str) {
        let scope = format!("repository:{repository}:pull");
        if !self.scopes.contains(&scope) {
            self.scopes.push(scope);
        }
    }

    pub fn authorization(&self) -> Option<HeaderValue> {
        self.authorization.lock().clone()
    }

    /// What to say after a denial.
    pub fn advice(&self) -> &str {
        match self.credentials.get() {
            Some(Ok(Some(_))) => "the credentials are wrong, or give no access to this repository",
            Some(Err(cause)) => cause,
            _ => "the repository does not exist, or needs credentials in `auth` or registry_auth_file",
        }
    }

    /// `text` without the secrets that a registry may have echoed.
    pub fn redact(&self, text: &str) -> String {
        let credentials = self.credentials.get().and_then(|found| found.as_ref().ok()?.as_ref());
        let headers = [self.authorization(), credentials.and_then(basic)];
        let encoded =
            headers.iter().flatten().filter_map(|header| Some(header.to_str().ok()?.split_once(' ')?.1));
        let secrets = encoded.chain(credentials.map(Credentials::secret)).filter(|secret| !secret.is_empty());
        secrets.fold(text.into(), |text: String, secret| text.replace(secret, "<hidden>"))
    }
}

fn header(scheme: &str, secret: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn basic(credentials: &Credentials) -> Option<HeaderValue> {
    let Credentials::Password { username, password } = credentials else { return None };
    header("Basic", &STANDARD.encode(format!("{username}:{password}")))
}

/// A token is preferred, since it works with no credentials too.
fn challenge(headers: &HeaderMap) -> Option<Challenge> {
    let values = headers.get_all(WWW_AUTHENTICATE).into_iter().filter_map(|value| value.to_str().ok());
    let offered: Vec<_> =
        values.flat_map(|value| http_auth::ChallengeParser::new(value).map_while(|one| one.ok())).collect();
    let find = |scheme: &str| offered.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
    let Some(bearer) = find("Bearer") else { return find("Basic").map(|_| Challenge::Basic) };
    let parameter = |name: &str| {
        bearer
            .params
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.to_unescaped())
    };
    Some(Challenge::Bearer { realm: parameter("realm")?, service: parameter("service") })
}

impl Repository<'_> {
    /// Replaces the authorization that was `refused`. Returns false if another request has done so meanwhile.
    pub async fn log_in(&self, headers: &HeaderMap, refused: Option<HeaderValue>) -> Result<bool> {
        let _turn = self.login.turn.lock().await;
        if self.login.authorization() != refused {
            return Ok(false);
        }
        // Without the daemon's credentials, a public image can still be had.
        let credentials = self.login.credentials.get_or_init(|| self.own_credentials()).await;
        let credentials = credentials.as_ref().ok().and_then(Option::as_ref);
        let authorization = match challenge(headers) {
            Some(Challenge::Bearer { realm, service }) => {
                Some(self.token(&realm, service, credentials).await?)
            }
            Some(Challenge::Basic) => credentials.and_then(basic),
            None => None,
        };
        *self.login.authorization.lock() = authorization;
        Ok(true)
    }

    async fn own_credentials(&self) -> std::result::Result<Option<Credentials>, String> {
        let file = self.settings.registry_auth_file.clone();
        let registry = self.registry.clone();
        let search = spawn_blocking(move || look_up(file.as_deref(), &registry));
        let found = match timeout(self.settings.stall_timeout.0, search).await {
            Ok(Ok(found)) => found,
            _ => Err("the credential helper did not answer within stall_timeout".into()),
        };
        found.inspect_err(|cause| {
            tracing::warn!(registry = self.registry, cause, "going on without credentials")
        })
    }

    async fn token(
        &self,
        realm: &str,
        service: Option<String>,
        credentials: Option<&Credentials>,
    ) -> Result<HeaderValue> {
        let mut url = Url::parse(realm).map_err(|error| {
            let message = format!("{} names a token service that is not a URL: {error}", self.registry);
            RegistryError::new(ErrorKind::Registry, message)
        })?;
        check_target(&self.base, &url, &self.settings)?;
        let host = authority(&url);
        let response = if let Some(Credentials::IdentityToken(token)) = credentials {
            self.redeem(url, service, token).await?
        } else {
            url.query_pairs_mut()
                .extend_pairs(service.map(|service| ("service", service)))
                .extend_pairs(self.login.scopes.iter().map(|scope| ("scope", scope)));
            let request = Request::new(Method::GET, url);
            self.follow(&request, &request.url, credentials.and_then(basic).as_ref()).await?
        };
        if !response.status().is_success() {
            return Err(self.refusal(response).await.context("no token was given"));
        }
        let reply = self.read(response, MAX_TOKEN_REPLY_BYTES, "the token").await?;
        let reply: serde_json::Value = serde_json::from_slice(&reply.bytes).unwrap_or_default();
        let mut tokens = ["token", "access_token"].into_iter().filter_map(|key| reply[key].as_str());
        tokens.find(|token| !token.is_empty()).and_then(|token| header("Bearer", token)).ok_or_else(|| {
            RegistryError::new(ErrorKind::Registry, format!("the reply from {host} holds no token"))
        })
    }

    /// Exchanges an identity token. It goes in the body, so no redirect is followed.
    async fn redeem(&self, url: Url, service: Option<String>, identity_token: &str) -> Result<Response> {
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([
                ("grant_type", "refresh_token"),
                ("client_id", "execd"),
                ("refresh_token", identity_token),
            ])
            .extend_pairs(service.map(|service| ("service", service)))
            .append_pair("scope", &self.login.scopes.join(" "))
            .finish();
        let body = || Ok(Body::from(form.clone()));
        let request = Request { body: Some(&body), ..Request::new(Method::POST, url) }
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")?;
        self.send_once(&request, &request.url, None).await
    }
}
