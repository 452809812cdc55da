//! Accepts a session's connections, judges each, and joins it to one that the daemon makes.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use execd_api::network::DenialReason;
use execd_sys::process::{Executor, HostExecutor};
use parking_lot::Mutex;
use rustix::net::sockopt::{ip_original_dst, ipv6_original_dst, set_socket_linger};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::addresses::is_remote;
use crate::dns::{self, DNS_PORT};
use crate::inspect::{Finding, Host, Inspector};
use crate::name::HostName;
use crate::network::State;
use crate::policy::Policy;
use crate::pump::{Broken, Check, pump};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an address gets while the name has another to try.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_OTHER_ADDRESSES: usize = 3;
/// No event says when the daemon has a descriptor again.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Listener {
    /// Its clients meant some address outside.
    Redirected,
    /// Its clients mean this port of the host's loopback.
    HostPort(u16),
}

/// Never returns. `gone` ends the connections.
pub async fn accept(listener: TcpListener, kind: Listener, state: Arc<State>, gone: CancellationToken) {
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let client = Peer::new(socket);
        let destination = match kind {
            Listener::HostPort(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
            Listener::Redirected if peer.ip().to_canonical().is_ipv4() => {
                ip_original_dst(&client.socket).map(SocketAddr::from)
            }
            Listener::Redirected => ipv6_original_dst(&client.socket).map(SocketAddr::from),
        };
        let Ok(destination) = destination else { continue };
        let Some(slot) = state.take_slot() else {
            state.deny(None, Some(destination), DenialReason::Limit);
            continue;
        };
        let state = state.clone();
        tokio::spawn(gone.clone().run_until_cancelled_owned(async move {
            let _slot = slot;
            if matches!(kind, Listener::Redirected) && destination.port() == DNS_PORT {
                dns::serve_tcp(client.into_orderly(), &state).await;
            } else {
                let _ = serve(client, kind, destination, &state).await;
            }
        }));
    }
}

/// One end of a relayed connection. Dropping it resets the connection, so that neither a refusal nor a
/// transfer that was cut looks like a complete reply.
struct Peer {
    socket: TcpStream,
}

impl Peer {
    fn new(socket: TcpStream) -> Self {
        let _ = set_socket_linger(&socket, Some(Duration::ZERO));
        Self { socket }
    }

    /// The socket, which now closes in the ordinary way.
    fn into_orderly(self) -> TcpStream {
        let _ = set_socket_linger(&self.socket, None);
        self.socket
    }
}

async fn serve(client: Peer, kind: Listener, destination: SocketAddr, state: &State) -> Result<(), Broken> {
    // Before the policy is read, so that no later change is missed.
    let mut reviews = state.reviews.subscribe();
    let connection = Connection {
        state,
        kind,
        names: state.resolved.lock().names_of(destination.ip()),
        grant: Mutex::new(Grant { policy: state.policy(), destination, host: None }),
    };
    connection.review()?;
    let review = async {
        while reviews.changed().await.is_ok() && connection.review().is_ok() {}
        Broken
    };
    let relay = async {
        let server = Peer::new(connection.connect().await?);
        let mut checker = HostChecker { connection: &connection, inspector: Inspector::default() };
        let check: Option<&mut dyn Check> = matches!(kind, Listener::Redirected).then_some(&mut checker);
        join(&client.socket, &server.socket, check).await.map(|()| server)
    };
    let server = tokio::select! {
        // No byte passes once the change that cuts the connection has been answered.
        biased;
        cut = review => Err(cut),
        relayed = relay => relayed,
    }?;
    drop([client, server].map(Peer::into_orderly));
    Ok(())
}

/// Passes bytes both ways, until each side has ended its own.
async fn join(client: &TcpStream, server: &TcpStream, check: Option<&mut dyn Check>) -> Result<(), Broken> {
    let mut upload = pin!(pump(client, server, check));
    let mut download = pin!(pump(server, client, None));
    tokio::select! {
        downloaded = &mut download => {
            downloaded?;
            upload.await
        }
        uploaded = &mut upload => {
            uploaded?;
            tokio::select! {
                biased;
                downloaded = download => downloaded,
                // A silent server must not hold the slot of a client that has gone.
                _ = client.ready(Interest::ERROR) => Err(Broken),
            }
        }
    }
}

struct Connection<'a> {
    state: &'a State,
    kind: Listener,
    /// What the session had resolved to the address when it connected. Newest first.
    names: Vec<HostName>,
    grant: Mutex<Grant>,
}

/// What a connection has been allowed, and by which policy.
struct Grant {
    policy: Arc<Policy>,
    destination: SocketAddr,
    /// The last host that the client named.
    host: Option<Host>,
}

impl Connection<'_> {
    /// Judges the connection by the present policy.
    fn review(&self) -> Result<(), Broken> {
        let policy = self.state.policy();
        let mut grant = self.grant.lock();
        let verdict = match self.kind {
            Listener::HostPort(port) if policy.host_ports().contains(&port) => Ok(()),
            Listener::HostPort(_) => Err(DenialReason::Policy),
            Listener::Redirected => policy.judge(grant.destination, &self.names).and_then(|()| {
                let is_allowed = grant.host.as_ref().is_none_or(|host| self.allows(&policy, &grant, host));
                if is_allowed { Ok(()) } else { Err(DenialReason::Policy) }
            }),
        };
        grant.policy = policy;
        verdict.map_err(|reason| self.refuse(&grant, reason))
    }

    fn allows(&self, policy: &Policy, grant: &Grant, host: &Host) -> bool {
        match host {
            Host::Name(name) => policy.allows_name(name),
            Host::Address(address) if *address == grant.destination.ip() => true,
            Host::Address(address) => {
                let names = self.state.resolved.lock().names_of(*address);
                policy.judge(SocketAddr::new(*address, grant.destination.port()), &names).is_ok()
            }
        }
    }

    fn refuse(&self, grant: &Grant, reason: DenialReason) -> Broken {
        let name = grant.host.as_ref().map(Host::to_string).or_else(|| Some(self.names.first()?.to_string()));
        self.state.deny(name, Some(grant.destination), reason);
        Broken
    }

    async fn connect(&self) -> Result<TcpStream, Broken> {
        if let Listener::HostPort(port) = self.kind {
            return Ok(timeout(CONNECT_TIMEOUT, HostExecutor.connect(port))
                .await
                .map_err(io::Error::from)??);
        }
        let meant = self.grant.lock().destination;
        let mut candidates = self.other_destinations(meant);
        candidates.insert(0, meant);
        for (index, &destination) in candidates.iter().enumerate() {
            // The very address that is judged here is the one connected to, whatever its name says by now.
            match is_remote(destination.ip()) {
                Ok(true) => {}
                Ok(false) if index == 0 => {
                    return Err(self.refuse(&self.grant.lock(), DenialReason::Protected));
                }
                Ok(false) | Err(_) => continue,
            }
            let limit = if index + 1 == candidates.len() { CONNECT_TIMEOUT } else { ATTEMPT_TIMEOUT };
            if let Ok(Ok(server)) = timeout(limit, TcpStream::connect(destination)).await {
                server.set_nodelay(true)?;
                self.grant.lock().destination = destination;
                // The policy may have changed meanwhile, with a review of the address that was meant.
                if index > 0 {
                    self.review()?;
                }
                return Ok(server);
            }
        }
        Err(Broken)
    }

    /// The client's own `connect` has succeeded, so it will not try its name's other addresses. The relay
    /// does that for it, if it is clear which name the client meant.
    fn other_destinations(&self, meant: SocketAddr) -> Vec<SocketAddr> {
        let [name] = &self.names[..] else { return Vec::new() };
        let mut addresses = self.state.resolved.lock().addresses_of(name);
        // A whole family is the likeliest thing to be broken.
        addresses.sort_by_key(|address| address.is_ipv4() == meant.is_ipv4());
        let policy = self.state.policy();
        let destinations = addresses.into_iter().map(|address| SocketAddr::new(address, meant.port()));
        destinations
            .filter(|other| *other != meant && policy.judge(*other, &self.names).is_ok())
            .take(MAX_OTHER_ADDRESSES)
            .collect()
    }
}

/// Judges each host that the client names.
struct HostChecker<'a> {
    connection: &'a Connection<'a>,
    inspector: Inspector,
}

impl Check for HostChecker<'_> {
    fn check(&mut self, mut bytes: &[u8]) -> Result<(), Broken> {
        let connection = self.connection;
        while let Some(finding) = self.inspector.next_finding(&mut bytes) {
            let present = connection.state.policy();
            let mut grant = connection.grant.lock();
            // An established connection keeps what its own policy allowed, and gains what a later one does.
            let policies = [&*grant.policy, &*present];
            let reason = match finding {
                Finding::Host(host) => {
                    let is_allowed = policies.iter().any(|policy| connection.allows(policy, &grant, &host));
                    grant.host = Some(host);
                    (!is_allowed).then_some(DenialReason::Policy)
                }
                Finding::Unreadable => {
                    policies.iter().all(|policy| policy.restricts_names()).then_some(DenialReason::Unreadable)
                }
            };
            if let Some(reason) = reason {
                return Err(connection.refuse(&grant, reason));
            }
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.inspector.is_done()
    }
}
