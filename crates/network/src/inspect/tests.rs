use super::*;

/// The hosts in `stream`, with `?` where it is unreadable. However it is cut up, they must be the same.
fn findings(stream: &[u8]) -> Vec<String> {
    let in_chunks = |size: &mut dyn FnMut() -> usize| {
        let mut inspector = Inspector::default();
        let mut found = Vec::new();
        let mut rest = stream;
        while !rest.is_empty() {
            let mut chunk;
            (chunk, rest) = rest.split_at(size().min(rest.len()));
            while let Some(finding) = inspector.next_finding(&mut chunk) {
                found.push(if let Finding::Host(host) = finding { host.to_string() } else { "?".into() });
            }
        }
        found
    };
    let whole = in_chunks(&mut || usize::MAX);
    let mut random = fastrand::Rng::with_seed(1);
    for largest in [1, 3, 50] {
        assert_eq!(in_chunks(&mut || random.usize(1..=largest)), whole, "in chunks of up to {largest}");
    }
    whole
}

/// The smallest ClientHello, with a server name and one signature algorithm.
fn hello(name: &str) -> Vec<u8> {
    let sized = |bytes: &[u8]| [&u16::try_from(bytes.len()).unwrap().to_be_bytes()[..], bytes].concat();
    let names = sized(&[vec![0], sized(name.as_bytes())].concat());
    let extensions = [vec![0, 0], sized(&names), vec![0, 13, 0, 4, 0, 2, 4, 3]].concat();
    let body = [vec![3, 3], vec![7; 32], vec![0, 0, 2, 0x13, 1, 1, 0], sized(&extensions)].concat();
    [vec![0x16, 3, 1], sized(&[vec![1, 0], sized(&body)].concat())].concat()
}

#[test]
fn the_server_name_is_found_also_inside_a_tunnel() {
    assert_eq!(findings(&hello("A.test")), ["a.test"]);
    assert_eq!(findings(&hello("192.0.2.1")), [""; 0]);
    let tunnelled = [&b"CONNECT a.test:443 HTTP/1.1\r\n\r\n"[..], &hello("b.test")].concat();
    assert_eq!(findings(&tunnelled), ["a.test", "b.test"]);
    assert_eq!(findings(b"\x16\x03\x01\x00\x05\x01\x00\x00\x01x"), ["?"]);
}

#[test]
fn every_request_is_read_and_no_body_is() {
    let body = "GET / HTTP/1.1\r\nHost: body.test\r\n\r\n";
    let stream = format!(
        "POST /?to=http://query.test HTTP/1.1\r\nhOsT:  A.test:80 \r\nContent-Length: {0}\r\n\r\n{body}\r\n\
         PUT / HTTP/1.1\r\nHost: [2001:db8::1]\r\nTransfer-Encoding: chunked\r\n\r\n{0:x};x\r\n{body}\r\n0\r\nA: b\r\n\r\n\
         PROPFIND  http://user@c.test/a  http/1.0\nHost: 192.0.2.1:8\n\n",
        body.len()
    );
    assert_eq!(findings(stream.as_bytes()), ["a.test", "2001:db8::1", "c.test", "192.0.2.1"]);
}

#[test]
fn an_odd_method_or_version_hides_no_host() {
    let long_method = format!("{} / HTTP/1.1", "X".repeat(40));
    for line in ["GET / HTTP/01.1", "GET / HTTP/0.9", "GET / HTTP/2.0", &long_method] {
        let stream = format!("{line}\r\nHost: a.test\r\n\r\nGET / HTTP/1.1\r\nHost: b.test\r\n\r\n");
        assert_eq!(findings(stream.as_bytes()), ["a.test", "b.test"], "{line}");
    }
}

#[test]
fn an_ambiguous_request_is_unreadable() {
    let long = format!("Cookie: {}", "x".repeat(70_000));
    for headers in [
        "Host : a.test",
        "Host:\r\n a.test",
        "A: b\rHost: a.test",
        "Host: a.test b.test",
        "Content-Length: 1\r\nContent-Length: 2",
        "Content-Length: 1\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: gzip",
        "Transfer-Encoding: chunked\r\n\r\nffffffffffffffff",
        &long,
    ] {
        assert_eq!(
            findings(format!("GET / HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()),
            ["?"],
            "{headers:.40}"
        );
    }
}

#[test]
fn other_protocols_are_left_alone() {
    let streams: [&[u8]; 5] =
        [b"SSH-2.0-OpenSSH_9.2\r\n", b"GET key\r\n", b"PRI * HTTP/2.0\r\n", b"\0\0\0\x08", &[b'{'; 40]];
    for mut stream in streams {
        let mut inspector = Inspector::default();
        assert_eq!(inspector.next_finding(&mut stream), None);
        assert!(inspector.is_done());
    }
}
