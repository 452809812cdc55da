//! Answers a session's DNS queries, for the names that its policy allows.

mod resolver;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use execd_api::network::DenialReason;
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::name::HostName;
use crate::network::State;

pub const DNS_PORT: u16 = 53;

const MAX_QUERY_BYTES: usize = 1024;
/// Of one family. That many fit in a datagram of 512 bytes, and some resolvers cannot ask again over TCP.
const MAX_ADDRESSES: usize = 12;
/// The host's resolver does not tell the real one.
const TIME_TO_LIVE_SECONDS: u32 = 30;
const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many of one session's queries are looked up at a time.
pub const MAX_LOOKUPS: usize = 16;

/// Never returns. `gone` ends the queries in progress.
pub async fn serve_udp(socket: UdpSocket, state: Arc<State>, gone: CancellationToken) {
    let socket = Arc::new(socket);
    let turns = Arc::new(Semaphore::new(MAX_LOOKUPS));
    // Further queries wait in the socket, and the kernel drops those that do not fit.
    while let Ok(turn) = turns.clone().acquire_owned().await {
        let mut query = Vec::with_capacity(MAX_QUERY_BYTES);
        let Ok((_, client)) = socket.recv_buf_from(&mut query).await else { continue };
        let socket = socket.clone();
        let state = state.clone();
        tokio::spawn(gone.clone().run_until_cancelled_owned(async move {
            let _turn = turn;
            let request = Message::from_vec(&query).ok()?;
            let response = respond(&request, &state).await?;
            let mut bytes = response.to_vec().ok()?;
            if bytes.len() > usize::from(request.max_payload()) {
                bytes = response.truncate().to_vec().ok()?;
            }
            socket.send_to(&bytes, client).await.ok()
        }));
    }
}

pub async fn serve_tcp(mut client: TcpStream, state: &State) {
    while let Ok(Some(())) = timeout(TCP_IDLE_TIMEOUT, answer_one(&mut client, state)).await {}
}

/// Over TCP, each message follows its length.
async fn answer_one(client: &mut TcpStream, state: &State) -> Option<()> {
    let length = client.read_u16().await.ok().map(usize::from).filter(|length| *length <= MAX_QUERY_BYTES)?;
    let mut query = vec![0; length];
    client.read_exact(&mut query).await.ok()?;
    let response = respond(&Message::from_vec(&query).ok()?, state).await?.to_vec().ok()?;
    let length = u16::try_from(response.len()).ok()?;
    client.write_all(&[&length.to_be_bytes()[..], &response].concat()).await.ok()
}

async fn respond(request: &Message, state: &State) -> Option<Message> {
    let header = &request.metadata;
    if header.message_type != MessageType::Query {
        return None;
    }
    let mut response = Message::response(header.id, header.op_code);
    response.metadata.recursion_desired = header.recursion_desired;
    response.metadata.recursion_available = true;
    let records = match &request.queries[..] {
        [query] if header.op_code == OpCode::Query && query.query_class == DNSClass::IN => {
            response.add_query(query.clone());
            look_up(query, state).await
        }
        _ => Err(ResponseCode::NotImp),
    };
    match records {
        Ok(records) => response.answers = records,
        Err(code) => response.metadata.response_code = code,
    }
    Some(response)
}

async fn look_up(query: &Query, state: &State) -> Result<Vec<Record>, ResponseCode> {
    // This form escapes a dot inside a label, and no valid name has a backslash.
    let name = HostName::parse(&query.name.to_ascii()).ok_or(ResponseCode::NXDomain)?;
    if !state.policy().allows_name(&name) {
        state.deny(Some(name.to_string()), None, DenialReason::Policy);
        return Err(ResponseCode::NXDomain);
    }
    let _turn = state.lookups.acquire().await;
    let wants_ipv4 = match query.query_type {
        RecordType::A => true,
        RecordType::AAAA => false,
        // These would carry addresses that are not recorded, or the keys that hide TLS's server name.
        RecordType::HTTPS | RecordType::SVCB | RecordType::ANY => return Ok(Vec::new()),
        _ => return resolver::records(query.clone()).await,
    };
    let mut addresses = resolver::addresses(name.clone()).await?;
    addresses.retain(|address| address.is_ipv4() == wants_ipv4);
    addresses.truncate(MAX_ADDRESSES);
    state.resolved.lock().add(&name, &addresses);
    let record = |address| {
        let data = match address {
            IpAddr::V4(address) => RData::A(address.into()),
            IpAddr::V6(address) => RData::AAAA(address.into()),
        };
        Record::from_rdata(query.name.clone(), TIME_TO_LIVE_SECONDS, data)
    };
    Ok(addresses.into_iter().map(record).collect())
}
