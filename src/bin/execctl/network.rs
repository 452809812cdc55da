//! The options that choose a session's network, and `forward`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use execd_api::isolated::{self, SessionStatus};
use execd_api::network::{Action, DenialList, NetworkPolicy, NetworkRule, TCP_UPGRADE};
use execd_api::{ErrorBody, paths};
use serde_json::json;

use crate::client::{Client, Session};
use crate::show::{self, note, plain};
use crate::stream::Stream;

const MAX_REFUSAL_BYTES: u64 = 64 << 10;
const MAX_NOTED_DENIALS: usize = 10;

#[derive(Args)]
pub struct NetworkOptions {
    /// Leave it only a private loopback
    #[arg(long, conflicts_with_all = ["allow", "host_port"])]
    no_net: bool,
    /// Give it a private network that reaches only this name, *.name, address or CIDR range
    #[arg(long, value_name = "TARGET", value_delimiter = ',')]
    allow: Vec<String>,
    /// Give it a private network, with this port of the host on its loopback
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    host_port: Vec<u16>,
}

impl NetworkOptions {
    /// `None` leaves the choice to the daemon.
    pub fn share_net(&self) -> Option<bool> {
        self.no_net.then_some(false)
    }

    pub fn policy(&self, client: &Client) -> Result<Option<NetworkPolicy>> {
        if self.allow.is_empty() && self.host_port.is_empty() {
            return Ok(None);
        }
        // An older daemon would ignore the policy without a word, and give the host's network.
        ensure!(
            client.names_ignored_fields()?,
            "the daemon at {} is too old for --allow and --host-port",
            client.url
        );
        let allow = |target: &String| NetworkRule {
            action: Action::Allow,
            target: Some(target.clone()),
            ports: None,
        };
        Ok(Some(NetworkPolicy {
            default_action: Some(Action::Deny),
            egress: Some(self.allow.iter().map(allow).collect()),
            host_ports: Some(self.host_port.clone()),
        }))
    }
}

/// Says what the session's policy has refused, since the program's own error seldom does.
pub fn note_denials(session: &Session) {
    let Ok(DenialList { denied }) = session.get(paths::NETWORK_DENIED) else { return };
    let mut targets: Vec<_> = denied
        .into_iter()
        .filter_map(|denial| denial.name.or_else(|| Some(denial.address?.to_string())))
        .collect();
    targets.sort();
    targets.dedup();
    if !targets.is_empty() {
        let more = if targets.len() > MAX_NOTED_DENIALS { ", and more" } else { "" };
        targets.truncate(MAX_NOTED_DENIALS);
        note(format_args!("The network refused {}{more}.", plain(&targets.join(", "))));
    }
}

#[derive(Args)]
pub struct ForwardOptions {
    session: String,
    /// The port in the session, and the local one if it differs. A local port of 0 picks a free one
    #[arg(value_name = "[LOCAL:]PORT", value_parser = parse_ports)]
    ports: (u16, NonZeroU16),
}

fn parse_ports(text: &str) -> Result<(u16, NonZeroU16), std::num::ParseIntError> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    Ok((local.parse()?, remote.parse()?))
}

/// Runs until it is interrupted.
pub fn forward(client: &Client, options: ForwardOptions, json: bool) -> Result<()> {
    let session = client.session(&options.session)?;
    let described: isolated::Session = session.get(paths::SESSION)?;
    ensure!(described.brief.status == SessionStatus::Active, "the session has ended");
    let (local, remote) = options.ports;
    // Each connection would lead straight back to this listener.
    ensure!(
        !described.share_net || local != remote.get(),
        "the session shares its host's network, where port {remote} is already; choose another local port"
    );
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local))
        .with_context(|| format!("cannot listen on 127.0.0.1:{local}"))?;
    let address = listener.local_addr()?;
    show::outcome(json, &json!({ "address": address }), address)?;
    let path = paths::fill(paths::SESSION_PROXY, &[&session.id, &remote.to_string(), ""]);
    thread::scope(|scope| {
        loop {
            let (local, _) = listener.accept().context("cannot accept a connection")?;
            let path = &path;
            scope.spawn(move || match open_tunnel(client, path) {
                Ok(tunnel) => join(&local, tunnel),
                Err(error) => note(format_args!("A connection failed: {}", show::cause(&error))),
            });
        }
    })
}

/// The reader may hold the server's first bytes already.
fn open_tunnel(client: &Client, path: &str) -> Result<BufReader<Stream>> {
    let request = client.request("GET", path).body(())?;
    let uri = request.uri();
    let authority = uri.authority().context("the daemon's URL has no host")?;
    let mut head = format!(
        "GET {} HTTP/1.1\r\nHost: {authority}\r\nConnection: Upgrade\r\nUpgrade: {TCP_UPGRADE}\r\n",
        uri.path()
    )
    .into_bytes();
    for (name, value) in request.headers() {
        head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    let mut stream = client.connect()?;
    stream.write_all(&head)?;

    let mut reader = BufReader::new(stream);
    let lines = (&mut reader).take(MAX_REFUSAL_BYTES).lines();
    let head: Vec<_> = lines.map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    if head.first().is_some_and(|line| line.split(' ').nth(1) == Some("101")) {
        return Ok(reader);
    }
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let body =
        io::read_to_string(reader.take(MAX_REFUSAL_BYTES.min(length.unwrap_or(0)))).unwrap_or_default();
    ensure!(!body.is_empty(), "the daemon opened no tunnel");
    bail!(serde_json::from_str::<ErrorBody>(&body).map_or_else(|_| body.trim().into(), |error| error.message))
}

fn join(local: &TcpStream, tunnel: BufReader<Stream>) {
    let _ = local.set_nodelay(true);
    let mut remote = tunnel.get_ref();
    // The end of one direction leaves the other open. A failure ends both.
    let end_both = move |_| drop([local, &remote.socket].map(|socket| socket.shutdown(Shutdown::Both)));
    thread::scope(|scope| {
        scope.spawn(move || {
            io::copy(&mut { local }, &mut remote).and_then(|_| remote.end_output()).map_err(end_both)
        });
        let copied = io::copy(&mut tunnel.buffer().chain(remote), &mut { local });
        let _ = copied.and_then(|_| local.shutdown(Shutdown::Write)).map_err(end_both);
    });
}
