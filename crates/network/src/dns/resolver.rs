//! Asks the host's resolver.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use hickory_proto::op::{Edns, Message, Query, ResponseCode};
use hickory_proto::rr::Record;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::DNS_PORT;
use crate::addresses::is_remote;
use crate::name::HostName;

/// For all sessions together. Each lookup takes a thread.
static TURNS: Semaphore = Semaphore::const_new(256);

const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
/// The C library uses no more.
const MAX_SERVERS: usize = 3;
const MAX_REPLY_BYTES: u16 = 4096;

async fn on_thread<T: Send + 'static>(
    look_up: impl FnOnce() -> Result<T, ResponseCode> + Send + 'static,
) -> Result<T, ResponseCode> {
    let turn = TURNS.acquire().await;
    let outcome = spawn_blocking(move || {
        let _turn = turn;
        look_up()
    });
    outcome.await.unwrap_or(Err(ResponseCode::ServFail))
}

/// What a program on the host would get for `name`, from `/etc/hosts` too.
pub async fn addresses(name: HostName) -> Result<Vec<IpAddr>, ResponseCode> {
    on_thread(move || {
        let found = (name.as_str(), 0).to_socket_addrs().map_err(|error| response_code(&error))?;
        let mut seen = HashSet::new();
        // In a session every address seems reachable, so a client could not tell that the host lacks IPv6.
        let is_usable = |address: &IpAddr| address.is_ipv4() || is_remote(*address).is_ok();
        let addresses = found.map(|found| found.ip().to_canonical());
        Ok(addresses.filter(|address| seen.insert(*address) && is_usable(address)).collect())
    })
    .await
}

/// The standard library keeps only the text of `getaddrinfo`'s error. These are glibc's and musl's for
/// `EAI_AGAIN`.
fn response_code(error: &io::Error) -> ResponseCode {
    let text = error.to_string();
    let is_temporary = text.contains("Temporary failure") || text.contains("Try again");
    if is_temporary || error.raw_os_error().is_some() {
        ResponseCode::ServFail
    } else {
        ResponseCode::NXDomain
    }
}

/// Records other than addresses, which only the host's name servers can give.
pub async fn records(query: Query) -> Result<Vec<Record>, ResponseCode> {
    // A new message, so that nothing of the session's passes but the question.
    let mut request = Message::query();
    request.metadata.recursion_desired = true;
    let mut edns = Edns::new();
    edns.set_max_payload(MAX_REPLY_BYTES);
    request.add_query(query).set_edns(edns);
    on_thread(move || {
        let reply = name_servers().into_iter().find_map(|server| ask(server, &request));
        let reply = reply.filter(|reply| !reply.metadata.truncation).ok_or(ResponseCode::ServFail)?;
        match reply.metadata.response_code {
            ResponseCode::NoError => Ok(reply.answers),
            code => Err(code),
        }
    })
    .await
}

fn name_servers() -> Vec<IpAddr> {
    let text = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let servers: Vec<_> = text.lines().filter_map(server).take(MAX_SERVERS).collect();
    // As resolv.conf(5) says.
    if servers.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { servers }
}

fn ask(server: IpAddr, request: &Message) -> Option<Message> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.set_read_timeout(Some(SERVER_TIMEOUT)).ok()?;
    socket.connect((server, DNS_PORT)).ok()?;
    socket.send(&request.to_vec().ok()?).ok()?;
    let mut buffer = vec![0; MAX_REPLY_BYTES.into()];
    let length = socket.recv(&mut buffer).ok()?;
    let reply = Message::from_vec(&buffer[..length]).ok()?;
    (reply.metadata.id == request.metadata.id && reply.queries == request.queries).then_some(reply)
}
