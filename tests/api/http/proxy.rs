//! `/proxy`, in front of servers that each test opens on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with};
use serde_json::json;
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};
use tokio_tungstenite::tungstenite::{self, Message};

use crate::support::{Daemon, TIMEOUT};

/// One end of a connection on which the test speaks HTTP itself.
struct Wire(BufReader<TcpStream>);

impl Wire {
    fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    fn to(daemon: &Daemon) -> Self {
        Self::new(TcpStream::connect(&daemon.address).unwrap())
    }

    fn accept(server: &TcpListener) -> Self {
        Self::new(server.accept().unwrap().0)
    }

    fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.replace('\n', "\r\n").as_bytes()).unwrap();
    }

    #[track_caller]
    fn until(&mut self, end: &str) -> String {
        let mut text = String::new();
        while !text.ends_with(end) {
            let mut byte = [0];
            self.0.read_exact(&mut byte).unwrap_or_else(|error| panic!("{error} after {text:?}"));
            text.extend(Some(char::from(byte[0])).filter(|character| *character != '\r'));
        }
        text
    }

    /// The first line, and the headers in order of name.
    #[track_caller]
    fn head(&mut self) -> (String, Vec<String>) {
        let head = self.until("\n\n");
        let mut lines = head.trim_end().lines().map(String::from);
        let (first, mut headers) =
            (lines.next().unwrap(), lines.filter(|line| !line.starts_with("date")).collect::<Vec<_>>());
        headers.sort();
        (first, headers)
    }
}

fn listen() -> (TcpListener, u16) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    rustix::net::sockopt::set_socket_timeout(&server, rustix::net::sockopt::Timeout::Recv, Some(TIMEOUT))
        .unwrap();
    let port = server.local_addr().unwrap().port();
    (server, port)
}

fn prefix_of_itself(daemon: &Daemon) -> String {
    format!("/proxy/{}", daemon.address.rsplit_once(':').unwrap().1)
}

#[test]
fn a_request_arrives_as_it_was_sent_less_the_token() {
    let daemon = Daemon::builder().env("EXECD_ACCESS_TOKEN", "sesame").start();
    let (server, port) = listen();
    let mut client = Wire::to(&daemon);
    client.send(&format!("GET /proxy/{port}/ HTTP/1.1\nHost: localhost\n\n"));
    assert_eq!(client.head().0, "HTTP/1.1 401 Unauthorized");
    client.until("}");

    client.send(&format!(
        "PATCH /proxy/{port}/a%2Fb/../c%20d?x=%26&x=2 HTTP/1.1\nHost: app.example\nX-EXECD-ACCESS-TOKEN: sesame\n\
         OPEN-SANDBOX-API-KEY: sesame\nAuthorization: Basic eA==\nConnection: X-Hop\nX-Hop: 1\nX-Forwarded-Host: x\n\
         X-Forwarded-For: 192.0.2.1\nX-Forwarded-Proto: https\nContent-Length: 4\n\nbody"
    ));
    let mut upstream = Wire::accept(&server);
    let (line, headers) = upstream.head();
    assert_eq!(line, "PATCH /a%2Fb/../c%20d?x=%26&x=2 HTTP/1.1");
    let expected = [
        "authorization: Basic eA==",
        "content-length: 4",
        "host: app.example",
        "via: 1.1 execd",
        "x-forwarded-for: 192.0.2.1, 127.0.0.1",
        "x-forwarded-proto: http",
    ];
    assert_eq!((headers, upstream.until("body")), (expected.map(String::from).into(), "body".into()));
    upstream.send("HTTP/1.1 302 Found\nLocation: /x\nSet-Cookie: a=1\nSet-Cookie: b=2\nKeep-Alive: timeout=5\nContent-Length: 2\n\nok");
    let (line, headers) = client.head();
    assert_eq!((&*line, &*client.until("ok")), ("HTTP/1.1 302 Found", "ok"));
    assert_eq!(headers, ["content-length: 2", "location: /x", "set-cookie: a=1", "set-cookie: b=2"]);
}

#[test]
fn connections_are_pooled_and_replaced_when_the_server_closes_them() {
    let daemon = Daemon::start();
    let (server, port) = listen();
    let mut upstream = None;
    for (method, rest, path) in [("GET", "", "/"), ("HEAD", "?a", "/?a"), ("DELETE", "//b", "//b")] {
        let mut client = Wire::to(&daemon);
        client.send(&format!("{method} /proxy/{port}{rest} HTTP/1.1\nHost: localhost\n\n"));
        let upstream = upstream.get_or_insert_with(|| Wire::accept(&server));
        assert_eq!(upstream.head().0, format!("{method} {path} HTTP/1.1"));
        let length = if method == "HEAD" { 9 } else { 0 };
        upstream.send(&format!("HTTP/1.1 200 OK\nContent-Length: {length}\n\n"));
        assert_eq!(client.head().1, [format!("content-length: {length}")]);
    }
    let mut closing = upstream.unwrap().0;
    closing.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
    assert!(closing.fill_buf().unwrap().is_empty());

    let mut client = Wire::to(&daemon);
    for _ in 0..2 {
        client.send(&format!("GET /proxy/{port}/ HTTP/1.1\nHost: localhost\n\n"));
        let mut old_fashioned = Wire::accept(&server);
        old_fashioned.head();
        old_fashioned.send("HTTP/1.0 200 OK\n\nto the end");
        drop(old_fashioned);
        assert_eq!(client.head().0, "HTTP/1.1 200 OK");
        assert!(client.until("\n0\n\n").contains("to the end"));
    }
}

#[test]
fn both_bodies_stream_and_either_sides_leaving_reaches_the_other() {
    let daemon = Daemon::start();
    let (server, port) = listen();
    for server_leaves in [true, false] {
        let mut client = Wire::to(&daemon);
        client.send(&format!(
            "POST /proxy/{port}/ HTTP/1.1\nHost: localhost\nTransfer-Encoding: chunked\n\n3\none\n"
        ));
        let mut upstream = Wire::accept(&server);
        upstream.until("one\n");
        upstream.send("HTTP/1.1 200 OK\nTransfer-Encoding: chunked\n\n3\ntwo\n");
        client.until("two\n");
        client.send("5\nthree\n0\n\n");
        upstream.until("three\n0\n\n");
        let (leaving, mut left) = if server_leaves { (upstream, client) } else { (client, upstream) };
        drop(leaving);
        // In particular, no last chunk makes a cut reply look whole.
        assert!(left.0.fill_buf().unwrap().is_empty());
    }
}

#[test]
fn a_large_download_takes_little_memory() {
    const BYTES: u64 = 256 << 20;
    let daemon = Daemon::start();
    let (server, port) = listen();
    let before = daemon.memory_kb("VmHWM");
    std::thread::spawn(move || {
        let mut upstream = Wire::accept(&server);
        upstream.head();
        upstream.send(&format!("HTTP/1.1 200 OK\nContent-Length: {BYTES}\n\n"));
        std::io::copy(&mut std::io::repeat(7).take(BYTES), upstream.0.get_mut()).unwrap();
    });
    let mut body = daemon.open("GET", &format!("/proxy/{port}/"), &[], b"").into_body().into_reader();
    assert_eq!(std::io::copy(&mut body, &mut std::io::sink()).unwrap(), BYTES);
    assert!(daemon.memory_kb("VmHWM") < before + 16_000);
}

#[test]
fn a_websocket_is_tunnelled_with_its_subprotocol_and_close_code() {
    let daemon = Daemon::start();
    let (server, port) = listen();
    let echo = std::thread::spawn(move || {
        #[allow(clippy::result_large_err, reason = "the library fixes the callback's type")]
        let choose = |request: &Request, mut response: Response| {
            assert_eq!(request.uri(), "/chat?room=1");
            response.headers_mut().insert("sec-websocket-protocol", "v2".parse().unwrap());
            Ok(response)
        };
        let mut socket = tungstenite::accept_hdr(server.accept().unwrap().0, choose).unwrap();
        socket.send(Message::text("welcome")).unwrap();
        loop {
            match socket.read().unwrap() {
                Message::Close(frame) => return u16::from(frame.unwrap().code),
                message => socket.send(message).unwrap(),
            }
        }
    });
    let (mut socket, reply) = daemon
        .websocket(&format!("/proxy/{port}/chat?room=1"), &[("Sec-WebSocket-Protocol", "v1, v2")])
        .unwrap();
    assert_eq!(reply.headers["sec-websocket-protocol"], "v2");
    assert_eq!(socket.read().unwrap(), Message::text("welcome"));
    for message in [Message::text("hello"), Message::binary(vec![9; 3 << 20])] {
        socket.send(message.clone()).unwrap();
        assert!(socket.read().unwrap() == message);
    }
    socket.close(Some(tungstenite::protocol::CloseFrame { code: 4321.into(), reason: "".into() })).unwrap();
    assert_eq!(echo.join().unwrap(), 4321);
}

#[test]
fn bad_and_unreachable_ports_are_answered_in_plain_text() {
    let daemon = Daemon::start();
    for path in ["", "/", "?x", "/0/", "/65536/", "/-1", "/http/", "/1x/", "//x"] {
        let reply = daemon.get(&format!("/proxy{path}"));
        assert_eq!(
            (reply.status, &reply.headers["content-type"]),
            (400, &"text/plain; charset=utf-8".parse().unwrap()),
            "{path}"
        );
        assert!(reply.text().contains("1 to 65535"));
    }
    assert_eq!(daemon.get("/proxyish").status, 404);

    let deaf = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    bind(&deaf, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = SocketAddrV4::try_from(getsockname(&deaf).unwrap()).unwrap().port();
    let reply = daemon.get(&format!("/proxy/{port}/"));
    assert_eq!(reply.status, 502);
    assert!(reply.text().contains(&format!("{port}: Connection refused")), "{}", reply.text());
}

#[test]
fn a_server_is_reached_at_any_loopback_address() {
    let daemon = Daemon::start();
    // The port is held on 127.0.0.1 too, so that no other test's server answers there.
    let hold_port = |address: &str| {
        let deaf = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        bind(&deaf, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = SocketAddrV4::try_from(getsockname(&deaf).unwrap()).unwrap().port();
        (deaf, TcpListener::bind(format!("{address}:{port}")).expect("THIS TEST NEEDS IPv6"), port)
    };
    for address in ["[::1]", "127.0.1.1"] {
        let (_deaf, server, port) = hold_port(address);
        rustix::net::sockopt::set_socket_timeout(&server, rustix::net::sockopt::Timeout::Recv, Some(TIMEOUT))
            .unwrap();
        let mut client = Wire::to(&daemon);
        client.send(&format!("GET /proxy/{port}/page HTTP/1.1\nHost: localhost\n\n"));
        let mut upstream = Wire::accept(&server);
        assert_eq!(upstream.head().0, "GET /page HTTP/1.1");
        upstream.send("HTTP/1.1 204 No Content\n\n");
        assert_eq!(client.head().0, "HTTP/1.1 204 No Content");
    }
}

#[test]
fn the_daemon_proxies_to_itself_with_streams_and_terminals() {
    let daemon = Daemon::builder().env("EXECD_ACCESS_TOKEN", "sesame").start();
    let prefix = prefix_of_itself(&daemon);
    let (mut session, _) = daemon.session("");
    session.url.insert_str(0, &prefix);
    assert_eq!(session.start(json!({ "code": "echo early; sleep 600" })).next_line(), "early\n");
    let mut terminal = daemon.terminal(json!({}));
    terminal.url.insert_str(0, &prefix);
    assert_eq!(terminal.connect("pty=0").ask("$((6 * 7))"), "42");
    assert_eq!(daemon.get(&format!("{}/ping", prefix.repeat(8))).status, 200);
    assert_eq!(daemon.get(&format!("{}/ping", prefix.repeat(9))).status, 508);
}

#[test]
fn a_loop_through_another_daemon_is_cut_off() {
    let one = Daemon::start();
    let other = Daemon::start();
    let there_and_back = prefix_of_itself(&other) + &prefix_of_itself(&one);
    assert_eq!(one.get(&format!("{}/ping", there_and_back.repeat(4))).status, 200);
    let reply = one.get(&format!("{}/ping", there_and_back.repeat(50)));
    assert!(reply.status == 508 && reply.text().contains("loop"), "{reply:?}");
}

#[test]
fn endpoints_point_other_ports_through_the_proxy() {
    let daemon = Daemon::start();
    let endpoint =
        |port| daemon.get(&format!("/v1/sandboxes/local/endpoints/{port}")).json(200)["endpoint"].clone();
    assert_eq!(endpoint(44772), daemon.address);
    assert_eq!(endpoint(8080), format!("{}/proxy/8080", daemon.address));
}
