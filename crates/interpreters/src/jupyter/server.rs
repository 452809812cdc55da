//! The Jupyter server's REST API.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use execd_conf::LiveSettings;
use execd_http_client::{Client, Trust, upgraded_socket};
use execd_sys::process::Executor;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{AUTHORIZATION, CONNECTION, HOST, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use hyper::{Method, Request, StatusCode, Uri};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use super::socket::Socket;
use crate::event::Fault;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// How long we listen for a session that Jupyter makes after its caller has given up.
const LATE_SESSION_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REPLY_BYTES: usize = 4 << 20;
/// The polling interval. No event says that a server has begun to listen, or that a kernel is installed.
pub const RETRY: Duration = Duration::from_millis(100);
/// OpenSandbox's image may still be installing the kernels of these when Jupyter first answers.
const EXPECTED_LANGUAGES: [&str; 6] = ["python", "bash", "java", "javascript", "typescript", "go"];

type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// A session of Jupyter's, and its kernel.
#[derive(Clone)]
pub struct Kernel {
    pub session: String,
    id: String,
}

pub struct Jupyter {
    http: Client,
    /// Host and port.
    address: String,
    /// With no trailing slash.
    url: String,
    is_local: bool,
    authorization: String,
    settings: LiveSettings,
    has_answered: AtomicBool,
}

impl Jupyter {
    /// The server that the daemon's settings name.
    pub fn new(live: LiveSettings) -> Result<Self, Fault> {
        let settings = live.get();
        let url = parse_host(settings.jupyter_host.as_deref(), "jupyter_host")?;
        let token = settings.jupyter_token.expose().ok_or_else(|| unset("jupyter_token"))?;
        let trust = Trust::new("jupyter_ca_file", settings.jupyter_ca_file.clone());
        Ok(Self::at(Client::unpooled(trust), &url, token, live))
    }

    /// The server on a sandbox's loopback that its `variable`s name.
    pub fn in_sandbox(
        live: LiveSettings,
        executor: Arc<dyn Executor>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Fault> {
        let url = parse_host(variable("JUPYTER_HOST").as_deref(), "the sandbox's JUPYTER_HOST")?;
        if is_https(&url) {
            return Err(Fault::Jupyter("the sandbox's JUPYTER_HOST must be an http:// URL".into()));
        }
        let host = bare_host(&url);
        if !is_loopback(host) && !host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) {
            return Err(Fault::Jupyter(format!(
                "the sandbox's JUPYTER_HOST names {host:?}, not its own loopback"
            )));
        }
        Ok(Self::at(
            Client::on_loopback(executor),
            &url,
            &variable("JUPYTER_TOKEN").unwrap_or_default(),
            live,
        ))
    }

    fn at(http: Client, url: &Uri, token: &str, settings: LiveSettings) -> Self {
        let (scheme, usual_port) = if is_https(url) { ("https", 443) } else { ("http", 80) };
        let address = format!("{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(usual_port));
        Self {
            http,
            url: format!("{scheme}://{address}{}", url.path().trim_end_matches('/')),
            address,
            is_local: is_loopback(bare_host(url)),
            authorization: format!("Token {}", token.trim()),
            has_answered: AtomicBool::new(false),
            settings,
        }
    }

    fn fault(&self, what: impl std::fmt::Display) -> Fault {
        Fault::Jupyter(format!("Jupyter at {} {what}", self.url))
    }

    fn request(&self, method: Method, path: &str) -> hyper::http::request::Builder {
        Request::builder()
            .method(method)
            .uri(format!("{}/api/{path}", self.url))
            .header(HOST, &self.address)
            .header(AUTHORIZATION, &self.authorization)
    }

    async fn exchange(&self, method: Method, path: &str, body: String) -> Result<(StatusCode, Value), Fault> {
        self.exchange_within(REQUEST_TIMEOUT, method, path, body).await
    }

    async fn exchange_within(
        &self,
        limit: Duration,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<(StatusCode, Value), Fault> {
        let exchange = async {
            let request = self.request(method, path).body(body.into())?;
            let (head, body) = self.http.send(request).await?.into_parts();
            let bytes = Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes();
            Ok::<_, AnyError>((head.status, serde_json::from_slice(&bytes).unwrap_or_default()))
        };
        match timeout(limit, exchange).await {
            Ok(answer) => answer.map_err(|error| self.fault(format_args!("cannot be reached: {error}"))),
            Err(_) => Err(self.no_answer(limit)),
        }
    }

    fn no_answer(&self, limit: Duration) -> Fault {
        self.fault(format_args!("gave no answer in {limit:?}"))
    }

    fn refusal(&self, status: StatusCode, body: &Value) -> Fault {
        let detail = match status {
            // Jupyter's reply is the same for both causes.
            StatusCode::FORBIDDEN if !self.is_local => {
                "check jupyter_token, and that Jupyter takes this host name (ServerApp.allow_remote_access)"
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "check jupyter_token",
            StatusCode::NOT_FOUND => "check the path in jupyter_host",
            _ => body["message"].as_str().unwrap_or("it gave no reason"),
        };
        self.fault(format_args!("answered {status}: {detail}"))
    }

    /// `None` means that there is no such kernel or session.
    async fn call(&self, method: Method, path: &str) -> Result<Option<Value>, Fault> {
        match self.exchange(method, path, String::new()).await? {
            (status, body) if status.is_success() => Ok(Some(body)),
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, body) => Err(self.refusal(status, &body)),
        }
    }

    /// Waits up to `jupyter_wait` for a server that has never answered, or for an expected kernel.
    async fn spec_for(&self, language: &str) -> Result<String, Fault> {
        let deadline = Instant::now() + self.settings.get().jupyter_wait.0;
        loop {
            let (fault, is_transient) = match self.exchange(Method::GET, "kernelspecs", String::new()).await {
                Ok((StatusCode::OK, specs)) => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    match choose_spec(&specs, language) {
                        Ok(name) => return Ok(name),
                        Err(fault) => (fault, EXPECTED_LANGUAGES.contains(&language)),
                    }
                }
                // A proxy answers so for a server that is not up yet.
                Ok((status, body)) => (self.refusal(status, &body), status.is_server_error()),
                Err(fault) => (fault, !self.has_answered.load(Ordering::Relaxed)),
            };
            if !is_transient || Instant::now() >= deadline {
                return Err(fault);
            }
            sleep(RETRY).await;
        }
    }

    pub async fn start_kernel(self: &Arc<Self>, language: &str, cwd: Option<&Path>) -> Result<Kernel, Fault> {
        let spec = self.spec_for(language).await?;
        let name = Uuid::new_v4().simple().to_string();
        // Jupyter starts the kernel in the notebook's directory. The notebook is never written.
        let path = cwd.unwrap_or(Path::new("")).join(format!("{name}.ipynb"));
        let session = json!({
            "name": name, "path": path.to_string_lossy(), "type": "notebook", "kernel": { "name": spec },
        });
        let (reply, replied) = oneshot::channel();
        let jupyter = self.clone();
        // Jupyter makes the session even if we hang up, and only its answer says what to delete.
        tokio::spawn(async move {
            if let Err(Ok(unwanted)) = reply.send(jupyter.create_session(session).await) {
                jupyter.delete(&unwanted).await;
            }
        });
        let answer = timeout(REQUEST_TIMEOUT, replied).await.ok().and_then(Result::ok);
        answer.unwrap_or_else(|| Err(self.no_answer(REQUEST_TIMEOUT)))
    }

    async fn create_session(&self, session: Value) -> Result<Kernel, Fault> {
        let (status, body) =
            self.exchange_within(LATE_SESSION_TIMEOUT, Method::POST, "sessions", session.to_string()).await?;
        match (body["id"].as_str(), body["kernel"]["id"].as_str()) {
            (Some(session), Some(id)) => Ok(Kernel { session: session.into(), id: id.into() }),
            _ => Err(self.refusal(status, &body)),
        }
    }

    /// The execution state, such as `busy`, or `None` for a kernel that is gone for good.
    pub async fn state(&self, kernel: &Kernel) -> Result<Option<String>, Fault> {
        let model = self.call(Method::GET, &format!("kernels/{}", kernel.id)).await?;
        let state = model.map(|model| model["execution_state"].as_str().unwrap_or_default().to_owned());
        Ok(state.filter(|state| state != "dead"))
    }

    pub async fn interrupt(&self, kernel: &Kernel) -> Result<(), Fault> {
        self.call(Method::POST, &format!("kernels/{}/interrupt", kernel.id)).await.map(drop)
    }

    pub async fn delete(&self, kernel: &Kernel) {
        if let Err(fault) = self.call(Method::DELETE, &format!("sessions/{}", kernel.session)).await {
            tracing::warn!(cause = ?fault.to_string(), "a kernel could not be shut down");
        }
    }

    /// Jupyter answers once the kernel has started, so the caller sets the deadline.
    pub async fn connect(&self, kernel: &Kernel, client: &str) -> Result<Socket, Fault> {
        let upgrade = async {
            let request = self
                .request(Method::GET, &format!("kernels/{}/channels?session_id={client}", kernel.id))
                .header(CONNECTION, "Upgrade")
                .header(UPGRADE, "websocket")
                .header(SEC_WEBSOCKET_VERSION, "13")
                .header(SEC_WEBSOCKET_KEY, tungstenite::handshake::client::generate_key());
            let response = self.http.send(request.body(Full::default())?).await?;
            if response.status() != StatusCode::SWITCHING_PROTOCOLS {
                return Err(format!("it answered {}", response.status()).into());
            }
            let (stream, read_ahead) = upgraded_socket(response).await?;
            Ok::<_, AnyError>(Socket::new(stream, &read_ahead))
        };
        upgrade.await.map_err(|error| self.fault(format_args!("gives no connection to the kernel: {error}")))
    }
}

fn unset(name: &str) -> Fault {
    Fault::Jupyter(format!("no Jupyter server is configured: {name} is not set"))
}

fn is_https(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// `name` says where the text comes from.
fn parse_host(text: Option<&str>, name: &str) -> Result<Uri, Fault> {
    let host = text.map(str::trim).filter(|host| !host.is_empty()).ok_or_else(|| unset(name))?;
    let url = if host.contains("://") { host.into() } else { format!("http://{host}") };
    let url = url
        .parse()
        .ok()
        .filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some());
    url.ok_or_else(|| Fault::Jupyter(format!("{name} is not a URL such as http://127.0.0.1:8888")))
}

/// `python3` is the last choice: OpenSandbox's image registers the user's interpreter beside it.
fn choose_spec(specs: &Value, language: &str) -> Result<String, Fault> {
    let languages: BTreeMap<&str, &str> = (specs["kernelspecs"].as_object().into_iter().flatten())
        .filter_map(|(name, entry)| Some((name.as_str(), entry["spec"]["language"].as_str()?)))
        .collect();
    let names =
        languages.iter().filter(|(_, its_language)| **its_language == language).map(|(name, _)| *name);
    names.min_by_key(|name| (*name == "python3", *name != language)).map(Into::into).ok_or_else(|| {
        let known: BTreeSet<_> = languages.values().collect();
        Fault::Jupyter(format!("unsupported language {language:?}: Jupyter has kernels for {known:?}"))
    })
}
