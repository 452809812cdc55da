//! Requests to one repository: their scheme, their credentials, their redirects and their errors.

use std::sync::Arc;

use bytes::Bytes;
use execd_budget::{BODIES, Reservation};
use execd_conf::Settings;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue, LOCATION};
use reqwest::{Body, Method, Response, StatusCode, Url};
use tokio::time::timeout;

use super::endpoint::{Endpoint, authority, check_target};
use super::http::Clients;
use super::login::Login;
use super::retry::{retry_after, retrying};
use super::{Credentials, ErrorKind, Registries, RegistryError, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_BYTES: usize = 64 << 10;
const MAX_QUOTED_CHARACTERS: usize = 300;
/// A document up to this size costs less than its connection does.
const UNCHARGED_BYTES: usize = 64 << 10;

pub struct Request<'a> {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    /// It is called again if the request must be repeated.
    pub body: Option<&'a (dyn Fn() -> Result<Body> + Sync)>,
    /// Whether the caller watches for a stall, as it must where the body takes long to send.
    pub is_upload: bool,
}

impl Request<'_> {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), body: None, is_upload: false }
    }

    pub fn header(mut self, name: HeaderName, value: impl ToString) -> Result<Self> {
        let value = HeaderValue::try_from(value.to_string()).map_err(|_| {
            RegistryError::new(ErrorKind::Invalid, format!("the value for {name} cannot go in a header"))
        })?;
        self.headers.insert(name, value);
        Ok(self)
    }
}

/// A manifest, a config or a token, which counts against `BODIES` while it is held.
pub struct Document {
    pub bytes: Vec<u8>,
    _charge: Reservation,
}

pub struct Repository<'a> {
    clients: &'a Clients,
    pub settings: Arc<Settings>,
    /// The registry's `/v2/`.
    pub base: Url,
    /// As messages and the file of credentials name it.
    pub registry: String,
    pub name: String,
    pub login: Login,
}

impl<'a> Repository<'a> {
    /// `actions` are those to ask a token for, such as `pull,push`.
    pub async fn open(
        registries: &'a Registries,
        endpoint: &Endpoint,
        name: &str,
        actions: &str,
        credentials: Option<&Credentials>,
    ) -> Result<Self> {
        let name = format!("{}{name}", endpoint.prefix);
        // A request's credentials are meant for the registry that it names.
        let credentials = credentials.filter(|_| !endpoint.is_mirror).cloned();
        let mut repository = Self {
            clients: &registries.clients,
            settings: registries.settings.get(),
            base: endpoint.urls[0].clone(),
            registry: endpoint.name.clone(),
            login: Login::new(credentials, format!("repository:{name}:{actions}")),
            name,
        };
        if let [first, second] = &endpoint.urls[..]
            && let Err(first_error) = repository.probe(first).await
        {
            repository.base = second.clone();
            // The error with TLS says more, such as that a certificate is not trusted.
            let with_tls = |second_error| if first.scheme() == "https" { first_error } else { second_error };
            repository.probe(second).await.map_err(with_tls)?;
        }
        Ok(repository)
    }

    /// Whether the registry speaks the scheme of `url`. A server with TLS answers plain HTTP with 400.
    async fn probe(&self, url: &Url) -> Result<()> {
        let response = self.send_once(&Request::new(Method::GET, url.clone()), url, None).await?;
        if response.status() == StatusCode::BAD_REQUEST { Err(self.refusal(response).await) } else { Ok(()) }
    }

    /// `path` is such as `manifests/latest`.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("/v2/{}/{path}", self.name));
        url
    }

    /// Sends `request`, and logs in if the registry asks for that. Any status but success is an error.
    pub async fn send(&self, request: &Request<'_>) -> Result<Response> {
        let mut has_logged_in = false;
        loop {
            let authorization = self.login.authorization();
            let response = self.follow(request, &self.base, authorization.as_ref()).await?;
            if response.status().is_success() {
                return Ok(response);
            }
            // Another host's challenge could name any token service, which would then get the password.
            let is_challenge = response.status() == StatusCode::UNAUTHORIZED
                && response.url().origin() == self.base.origin();
            if !is_challenge || has_logged_in {
                return Err(self.refusal(response).await);
            }
            has_logged_in = self.log_in(response.headers(), authorization).await?;
        }
    }

    /// Follows redirects. Only the origin of `trusted` gets `authorization`.
    pub async fn follow(
        &self,
        request: &Request<'_>,
        trusted: &Url,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let authorization = authorization.filter(|_| url.origin() == trusted.origin());
            let response = self.send_once(request, &url, authorization).await?;
            if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
                return Ok(response);
            }
            url = self.location(&response)?;
        }
        let message = format!("{} redirects more than {MAX_REDIRECTS} times", self.registry);
        Err(RegistryError::new(ErrorKind::Registry, message))
    }

    pub async fn send_once(
        &self,
        request: &Request<'_>,
        url: &Url,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response> {
        let mut outgoing = reqwest::Request::new(request.method.clone(), url.clone());
        *outgoing.headers_mut() = request.headers.clone();
        if let Some(authorization) = authorization {
            outgoing.headers_mut().insert(AUTHORIZATION, authorization.clone());
        }
        *outgoing.body_mut() = request.body.map(|make| make()).transpose()?;
        let sending = self.clients.for_url(url).await?.execute(outgoing);
        let sent = if request.is_upload {
            sending.await
        } else {
            let sent = timeout(self.settings.stall_timeout.0, sending).await;
            sent.map_err(|_| RegistryError::stalled(&authority(url)))?
        };
        sent.map_err(|error| RegistryError::connection(&authority(url), error))
    }

    /// Where a reply points, if the daemon may go there.
    pub fn location(&self, response: &Response) -> Result<Url> {
        let text = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
        let url = text.and_then(|text| response.url().join(text).ok()).ok_or_else(|| {
            let message =
                format!("{} answered {} with no location", authority(response.url()), response.status());
            RegistryError::new(ErrorKind::Registry, message)
        })?;
        check_target(&self.base, &url, &self.settings).map(|()| url)
    }

    pub async fn next_chunk(&self, response: &mut Response) -> Result<Option<Bytes>> {
        match timeout(self.settings.stall_timeout.0, response.chunk()).await {
            Ok(chunk) => chunk.map_err(|error| RegistryError::connection(&authority(response.url()), error)),
            Err(_) => Err(RegistryError::stalled(&authority(response.url())).transient(Default::default())),
        }
    }

    /// Reads a whole body. `what` names it in an error.
    pub async fn read(&self, mut response: Response, limit: usize, what: &str) -> Result<Document> {
        let mut bytes = Vec::new();
        let mut charge = BODIES.charge(0);
        while let Some(chunk) = self.next_chunk(&mut response).await? {
            if bytes.len() + chunk.len() > limit {
                return Err(RegistryError::new(
                    ErrorKind::TooLarge,
                    format!("{what} has over {limit} bytes"),
                ));
            }
            bytes.extend_from_slice(&chunk);
            if bytes.len() > UNCHARGED_BYTES {
                let more = BODIES.reserve(chunk.len() as u64).await;
                charge.merge(more.map_err(|error| RegistryError::new(ErrorKind::Busy, error))?);
            }
        }
        Ok(Document { bytes, _charge: charge })
    }

    /// Gets a small document, and tries again after a passing failure.
    pub async fn fetch(&self, request: &Request<'_>, limit: usize, what: &str) -> Result<Document> {
        retrying(|| async { self.read(self.send(request).await?, limit, what).await }).await
    }

    /// The error that a reply stands for, in the registry's own words if it has any.
    pub async fn refusal(&self, response: Response) -> RegistryError {
        let status = response.status();
        let wait = retry_after(response.headers());
        let mut message = format!("{} answered {status}", authority(response.url()));
        let body = self.read(response, MAX_ERROR_BYTES, "the error").await;
        let body = body.ok().and_then(|body| serde_json::from_slice::<serde_json::Value>(&body.bytes).ok());
        if let Some(words) = body.as_ref().and_then(|body| body["errors"][0]["message"].as_str()) {
            let words: String = self.login.redact(words).chars().take(MAX_QUOTED_CHARACTERS).collect();
            message += &format!(" ({})", words.replace(char::is_control, " "));
        }
        match status.as_u16() {
            401 | 403 => RegistryError::new(ErrorKind::Denied, message).note(self.login.advice()),
            404 => RegistryError::new(ErrorKind::NotFound, message),
            429 => RegistryError::new(ErrorKind::Busy, message).transient(wait),
            408 | 500 | 502..=504 => RegistryError::new(ErrorKind::Registry, message).transient(wait),
            _ => RegistryError::new(ErrorKind::Registry, message),
        }
    }
}
