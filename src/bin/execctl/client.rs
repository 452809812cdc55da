//! Calls to a daemon.

use std::io::{BufReader, Read};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tungstenite::WebSocket;
use tungstenite::client::IntoClientRequest;
use ureq::http::{HeaderValue, Request, Uri, request};
use ureq::{Agent, AsSendBody};
use uuid::Uuid;

const TOKEN_HEADER: &str = "X-EXECD-ACCESS-TOKEN";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ERROR_BYTES: u64 = 64 << 20;

pub type Response = ureq::http::Response<ureq::Body>;

/// An error reply.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Refusal {
    pub code: String,
    pub message: String,
    pub conflicts: Vec<String>,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.message)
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
}

impl Client {
    pub fn new(url: &str, token: Option<String>) -> Result<Self> {
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let uri: Uri = url.parse().with_context(|| format!("{url:?} is not a URL"))?;
        ensure!(uri.scheme_str() == Some("http"), "{url} is not an http:// URL; reach it through a tunnel");
        let token = token.filter(|token| !token.is_empty()).map(HeaderValue::try_from).transpose();
        // A proxy from the environment, or the target of a redirect, would learn the token.
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT));
        Ok(Self {
            agent: config.build().new_agent(),
            url: url.trim_end_matches('/').into(),
            token: token.context("the token cannot go in a header")?,
        })
    }

    pub fn request(&self, method: &str, path: &str) -> request::Builder {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        self.token.iter().fold(request, |request, token| request.header(TOKEN_HEADER, token))
    }

    /// Returns a successful reply, with its body unread.
    pub fn send(&self, request: request::Builder, body: impl AsSendBody) -> Result<Response> {
        let response = self.agent.run(request.body(body)?).map_err(|error| match error {
            ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                NoDaemon(self.url.clone()).into()
            }
            error => anyhow!("the request to {} failed: {error}", self.url),
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        if status == 401 {
            let fault = if self.token.is_some() { "refuses this token" } else { "needs a token" };
            bail!("the daemon at {} {fault}; set EXECD_ACCESS_TOKEN or --token", self.url);
        }
        let body = BufReader::new(response.into_body().into_reader().take(MAX_ERROR_BYTES));
        match serde_json::from_reader::<_, Refusal>(body) {
            Ok(refusal) if !refusal.message.is_empty() => Err(refusal.into()),
            _ => bail!("{} answered {status}, and not as execd does", self.url),
        }
    }

    pub fn open(&self, path: &str) -> Result<Response> {
        self.send(self.request("GET", path), ())
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.parse(self.open(path)?)
    }

    pub fn submit(&self, path: &str, body: &Value) -> Result<Response> {
        self.send(self.request("POST", path).header("Content-Type", "application/json"), body.to_string())
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        self.parse(self.submit(path, body)?)
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        self.send(self.request("DELETE", path), ()).map(drop)
    }

    fn parse<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        serde_json::from_reader(BufReader::new(response.into_body().into_reader()))
            .with_context(|| format!("cannot read the reply from {}", self.url))
    }

    pub fn websocket(&self, path: &str) -> Result<WebSocket<TcpStream>> {
        let mut request = format!("{}{path}", self.url.replacen("http", "ws", 1)).into_client_request()?;
        if let Some(token) = &self.token {
            request.headers_mut().insert(TOKEN_HEADER, token.clone());
        }
        let host = request.uri().host().unwrap_or_default().trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, request.uri().port_u16().unwrap_or(80)))?;
        stream.set_nodelay(true)?;
        let connected = tungstenite::client(request, stream);
        Ok(connected.map_err(|error| anyhow!("cannot connect to the terminal: {error}"))?.0)
    }

    /// The sessions in brief, oldest first.
    pub fn sessions(&self, with_retained: bool) -> Result<Vec<Value>> {
        let mut sessions =
            items(self.get(&format!("/v1/isolated/sessions?all={with_retained}"))?, "sessions");
        sessions.sort_by(|one, other| text(one, "created_at").cmp(text(other, "created_at")));
        Ok(sessions)
    }

    /// The session whose id is, or starts with, `name`.
    pub fn session(&self, name: &str) -> Result<Session<'_>> {
        let id = match Uuid::try_parse(name) {
            Ok(id) => id.to_string(),
            Err(_) => complete("session", name, &self.sessions(true)?)?,
        };
        Ok(Session { client: self, id })
    }

    /// Also returns the reply.
    pub fn create(&self, body: &Value) -> Result<(Session<'_>, Value)> {
        let reply = self.post("/v1/isolated/session", body)?;
        Ok((Session { client: self, id: text(&reply, "session_id").into() }, reply))
    }
}

pub struct Session<'a> {
    pub client: &'a Client,
    pub id: String,
}

impl Session<'_> {
    pub fn url(&self, suffix: &str) -> String {
        format!("/v1/isolated/session/{}{suffix}", self.id)
    }

    pub fn get<T: DeserializeOwned>(&self, suffix: &str) -> Result<T> {
        self.client.get(&self.url(suffix))
    }

    pub fn post<T: DeserializeOwned>(&self, suffix: &str, body: &Value) -> Result<T> {
        self.client.post(&self.url(suffix), body)
    }
}

/// The one `<kind>_id` among `candidates` that starts with `start`.
pub fn complete(kind: &str, start: &str, candidates: &[Value]) -> Result<String> {
    ensure!(!start.is_empty(), "the {kind}'s id is empty");
    let ids = candidates.iter().map(|candidate| text(candidate, &format!("{kind}_id")));
    match ids.filter(|id| id.starts_with(start)).collect::<Vec<_>>()[..] {
        [] => bail!("there is no {kind} {start}"),
        [id] => Ok(id.into()),
        ref ids => bail!("{} {kind}s start with {start}; give more of the id", ids.len()),
    }
}

pub fn text<'a>(object: &'a Value, field: &str) -> &'a str {
    object[field].as_str().unwrap_or_default()
}

pub fn items(mut object: Value, field: &str) -> Vec<Value> {
    object.get_mut(field).and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default()
}

/// `text` as a value in a query.
pub fn encoded(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
