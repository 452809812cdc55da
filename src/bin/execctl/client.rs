//! Calls to a daemon.
//!
//! This uses ureq and not the daemon's client, which is asynchronous: execctl has no runtime, and
//! streams files and diffs through `Read`.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use execd_api::isolated::{self, CreateRequest, SessionBrief, SessionList};
use execd_api::{ErrorBody, ErrorCode, IGNORED_FIELDS_HEADER, TOKEN_HEADER, paths};
use execd_tls::PemFile;
use rustls::ClientConfig;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use tungstenite::WebSocket;
use tungstenite::client::IntoClientRequest;
use ureq::http::{HeaderValue, Request, Uri, request};
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, AsSendBody};
use uuid::Uuid;

use crate::show;
use crate::stream::Stream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CA_OPTION: &str = "--ca-file";
const MAX_ERROR_BYTES: u64 = 64 << 20;

pub type Response = ureq::http::Response<ureq::Body>;

/// A reply that `--json` prints as the daemon sent it, with any fields that `T` does not know.
pub struct Verbatim<T> {
    pub parsed: T,
    json: Value,
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Verbatim<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        Ok(Self { parsed: T::deserialize(&json).map_err(de::Error::custom)?, json })
    }
}

impl<T> Serialize for Verbatim<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

/// An error reply.
#[derive(Debug)]
pub struct Refusal(pub ErrorBody);

/// The code of `error`, if it is the daemon's error reply.
pub fn error_code(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.0.code)
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl std::error::Error for Refusal {}

/// Nothing listens at this URL.
#[derive(Debug)]
pub struct NoDaemon(String);

impl std::fmt::Display for NoDaemon {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "no daemon listens at {}; start `execd`, or name another with --url", self.0)
    }
}

impl std::error::Error for NoDaemon {}

pub struct Client {
    agent: Agent,
    /// With no trailing slash.
    pub url: String,
    token: Option<HeaderValue>,
    /// For the connections that ureq does not make. `None` for an `http` URL.
    tls: Option<Arc<ClientConfig>>,
}

impl Client {
    pub fn new(url: &str, token: Option<String>, ca_file: Option<&Path>) -> Result<Self> {
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let uri: Uri = url.parse().with_context(|| format!("{url:?} is not a URL"))?;
        let authorities = match uri.scheme_str() {
            Some("http") => None,
            Some("https") => Some(execd_tls::authorities(PemFile::given(CA_OPTION, ca_file))?),
            _ => bail!("{url} is not an http:// or https:// URL"),
        };
        let roots = authorities.iter().flatten().map(|authority| Certificate::from_der(authority).to_owned());
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(execd_tls::provider())
            .root_certs(roots.into());
        let token = token.filter(|token| !token.is_empty()).map(HeaderValue::try_from).transpose();
        // A proxy from the environment, or the target of a redirect, would learn the token.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT));
        Ok(Self {
            agent: config.build().new_agent(),
            url: url.trim_end_matches('/').into(),
            token: token.context("the token cannot go in a header")?,
            tls: authorities.map(|authorities| Arc::new(execd_tls::client_config(authorities))),
        })
    }

    pub fn request(&self, method: &str, path: &str) -> request::Builder {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        self.token.iter().fold(request, |request, token| request.header(TOKEN_HEADER, token))
    }

    fn exchange(&self, request: request::Builder, body: impl AsSendBody) -> Result<Response> {
        self.agent.run(request.body(body)?).map_err(|error| match error {
            ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                NoDaemon(self.url.clone()).into()
            }
            ureq::Error::Io(error) => {
                anyhow!("the request to {} failed: {}", self.url, execd_tls::explain(error, CA_OPTION))
            }
            error => anyhow!("the request to {} failed: {error}", self.url),
        })
    }

    /// Whether the daemon says so when it ignores a field, as it does from version 0.2 on.
    pub fn names_ignored_fields(&self) -> Result<bool> {
        let response = self.exchange(self.request("GET", &format!("{}?probe", paths::PING)), ())?;
        Ok(self.check(response)?.headers().contains_key(IGNORED_FIELDS_HEADER))
    }

    /// Returns a successful reply, with its body unread.
    pub fn send(&self, request: request::Builder, body: impl AsSendBody) -> Result<Response> {
        let response = self.exchange(request, body)?;
        if let Some(names) = response.headers().get(IGNORED_FIELDS_HEADER) {
            show::warn(&format!("the daemon ignored {}", String::from_utf8_lossy(names.as_bytes())));
        }
        self.check(response)
    }

    /// Turns an error reply into an error.
    fn check(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        if status == 401 {
            let fault = if self.token.is_some() { "refuses this token" } else { "needs a token" };
            bail!("the daemon at {} {fault}; set EXECD_ACCESS_TOKEN or --token", self.url);
        }
        let body = BufReader::new(response.into_body().into_reader().take(MAX_ERROR_BYTES));
        match serde_json::from_reader::<_, ErrorBody>(body) {
            Ok(reply) if !reply.message.is_empty() => Err(Refusal(reply).into()),
            _ => bail!("{} answered {status}, and not as execd does", self.url),
        }
    }

    pub fn open(&self, path: &str) -> Result<Response> {
        self.send(self.request("GET", path), ())
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.parse(self.open(path)?)
    }

    pub fn submit(&self, path: &str, body: &impl Serialize) -> Result<Response> {
        let request = self.request("POST", path).header("Content-Type", "application/json");
        self.send(request, serde_json::to_string(body)?)
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.parse(self.submit(path, body)?)
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        self.send(self.request("DELETE", path), ()).map(drop)
    }

    pub fn parse<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        serde_json::from_reader(BufReader::new(response.into_body().into_reader()))
            .with_context(|| format!("cannot read the reply from {}", self.url))
    }

    /// Opens a connection for a request that will switch protocols.
    pub fn connect(&self) -> Result<Stream> {
        let uri: Uri = self.url.parse()?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let usual_port = if self.tls.is_some() { 443 } else { 80 };
        let socket = TcpStream::connect((host, uri.port_u16().unwrap_or(usual_port)))?;
        socket.set_nodelay(true)?;
        let Some(config) = self.tls.clone() else { return Ok(Stream::plain(socket)) };
        Ok(Stream::secure(socket, host, config).map_err(|error| execd_tls::explain(error, CA_OPTION))?)
    }

    pub fn websocket(&self, path: &str) -> Result<WebSocket<Stream>> {
        let mut request = format!("{}{path}", self.url.replacen("http", "ws", 1)).into_client_request()?;
        if let Some(token) = &self.token {
            request.headers_mut().insert(TOKEN_HEADER, token.clone());
        }
        let connected = tungstenite::client(request, self.connect()?);
        Ok(connected.map_err(|error| anyhow!("cannot connect to the terminal: {error}"))?.0)
    }

    /// The sessions in brief, oldest first.
    pub fn sessions(&self, with_retained: bool) -> Result<Vec<SessionBrief>> {
        let SessionList { mut sessions } = self.get(&format!("{}?all={with_retained}", paths::SESSIONS))?;
        sessions.sort_by_key(|brief| brief.created_at);
        Ok(sessions)
    }

    /// The session whose id is, or starts with, `name`.
    pub fn session(&self, name: &str) -> Result<Session<'_>> {
        let id = match Uuid::try_parse(name) {
            Ok(id) => id.to_string(),
            Err(_) => complete("session", name, self.sessions(true)?.iter().map(|brief| brief.session_id))?,
        };
        Ok(Session { client: self, id })
    }

    /// Returns the new session, and the daemon's description of it.
    pub fn create(&self, request: &CreateRequest) -> Result<(Session<'_>, Verbatim<isolated::Session>)> {
        let reply: Verbatim<isolated::Session> = self.post(paths::CREATE_SESSION, request)?;
        Ok((Session { client: self, id: reply.parsed.brief.session_id.to_string() }, reply))
    }
}

pub struct Session<'a> {
    pub client: &'a Client,
    pub id: String,
}

impl Session<'_> {
    /// `route` is one of `paths`, with the session's id as its only parameter.
    pub fn url(&self, route: &str) -> String {
        paths::fill(route, &[&self.id])
    }

    /// `route` is one of the file routes in `paths`.
    pub fn file_url(&self, route: &str) -> String {
        self.url(paths::SESSION) + route
    }

    pub fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.client.get(&self.url(route))
    }

    pub fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.client.post(&self.url(route), body)
    }
}

/// The one id among `candidates` that starts with `start`. `kind` names what they identify.
pub fn complete(kind: &str, start: &str, candidates: impl Iterator<Item = Uuid>) -> Result<String> {
    ensure!(!start.is_empty(), "the {kind}'s id is empty");
    let ids: Vec<_> = candidates.map(|id| id.to_string()).filter(|id| id.starts_with(start)).collect();
    match &ids[..] {
        [] => bail!("there is no {kind} {start}"),
        [id] => Ok(id.clone()),
        ids => bail!("{} {kind}s start with {start}; give more of the id", ids.len()),
    }
}

/// Each event of a stream, with its line as the daemon sent it.
pub fn events<T: DeserializeOwned>(response: Response) -> impl Iterator<Item = Result<(T, String)>> {
    let lines = BufReader::new(response.into_body().into_reader()).lines();
    lines.filter(|line| !line.as_ref().is_ok_and(String::is_empty)).map(|line| {
        let line = line.context("the connection to the daemon broke")?;
        Ok((serde_json::from_str(&line).context("cannot read an event")?, line))
    })
}

/// `text` as a value in a query.
pub fn encoded(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
