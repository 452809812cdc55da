//! A registry whose every reply a test can change, and small images for it to serve.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use execd_images::Digest;
use execd_images::oci::{OCI_CONFIG, OCI_INDEX, OCI_MANIFEST, architecture};
use flate2::write::GzEncoder;
use serde_json::{Value, json};

pub fn digest(bytes: &[u8]) -> String {
    Digest::of(bytes).to_string()
}

fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({ "mediaType": media_type, "digest": digest(bytes), "size": bytes.len() })
}

#[derive(Clone)]
pub struct Image {
    pub manifest: Vec<u8>,
    pub config: Vec<u8>,
    pub layers: Vec<Vec<u8>>,
}

impl Image {
    pub const LAYER_BYTES: usize = 200 << 10;

    /// A layer for each seed. It holds a file of that name, which does not compress.
    pub fn of(seeds: &[u64]) -> Self {
        Self::build(seeds, Self::LAYER_BYTES, architecture())
    }

    pub fn content(seed: u64, bytes: usize) -> Vec<u8> {
        let mut content = vec![0; bytes];
        fastrand::Rng::with_seed(seed).fill(&mut content);
        content
    }

    pub fn build(seeds: &[u64], layer_bytes: usize, architecture: &str) -> Self {
        let (mut layers, mut diff_ids) = (Vec::new(), Vec::new());
        for seed in seeds {
            let content = Self::content(*seed, layer_bytes);
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            let mut tar = tar::Builder::new(Vec::new());
            tar.append_data(&mut header, seed.to_string(), &content[..]).unwrap();
            let tar = tar.into_inner().unwrap();
            let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::none());
            gzip.write_all(&tar).unwrap();
            diff_ids.push(digest(&tar));
            layers.push(gzip.finish().unwrap());
        }
        let rootfs = json!({ "type": "layers", "diff_ids": diff_ids });
        let config =
            json!({ "os": "linux", "architecture": architecture, "rootfs": rootfs }).to_string().into_bytes();
        let layer = |blob: &Vec<u8>| descriptor("application/vnd.oci.image.layer.v1.tar+gzip", blob);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": descriptor(OCI_CONFIG, &config),
            "layers": layers.iter().map(layer).collect::<Vec<_>>(),
        });
        Self { manifest: manifest.to_string().into_bytes(), config, layers }
    }

    pub fn digest(&self) -> String {
        digest(&self.manifest)
    }

    pub fn layer_digest(&self, index: usize) -> String {
        digest(&self.layers[index])
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With the query, and not decoded.
    pub target: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn query(&self, name: &str) -> Option<String> {
        let query = self.target.split_once('?')?.1;
        form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into())
    }

    fn read(stream: &mut impl BufRead) -> Option<Self> {
        // A TLS handshake has no line to wait for.
        stream.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
        let mut lines = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let mut words = first.split(' ').map(String::from);
        let header =
            |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
        let headers: HashMap<String, String> = lines.filter_map(header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body).ok()?;
        Some(Self { method: words.next()?, target: words.next()?, headers, body })
    }
}

pub struct Reply {
    pub status: u16,
    headers: String,
    pub body: Vec<u8>,
    /// The connection is closed after this much of the body.
    pub cut_after: Option<usize>,
    /// Whether it then stays open and silent instead.
    pub stalls: bool,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into(), cut_after: None, stalls: false }
    }

    pub fn header(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub fn cut_after(self, bytes: usize) -> Self {
        Self { cut_after: Some(bytes), ..self }
    }

    pub fn stall_after(self, bytes: usize) -> Self {
        Self { stalls: true, ..self.cut_after(bytes) }
    }

    fn write(&self, mut stream: &TcpStream, has_body: bool) -> io::Result<()> {
        let Self { status, headers, body, .. } = self;
        let length = body.len();
        let head =
            format!("HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n");
        let sent = if has_body { self.cut_after.unwrap_or(length).min(length) } else { 0 };
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat())?;
        if self.stalls {
            io::copy(&mut stream, &mut io::sink())?;
        }
        Ok(())
    }
}

/// It gets a request and a well-behaved registry's reply, and gives the reply to send.
type Rule = Arc<dyn Fn(&Request, Reply) -> Reply + Send + Sync>;

#[derive(Default)]
struct State {
    /// By tag or digest. All repositories share them.
    content: HashMap<String, Vec<u8>>,
    requests: Vec<Request>,
    rule: Option<Rule>,
}

/// It is also an HTTP proxy that answers plain requests itself, and leads every tunnel to that port on loopback.
#[derive(Clone)]
pub struct Mock {
    /// Host and port.
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let server = mock.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let server = server.clone();
                thread::spawn(move || server.serve(&stream));
            }
        });
        mock
    }

    /// One that has `image` under the tag `1`.
    pub fn with(image: &Image) -> Self {
        let mock = Self::start();
        mock.add("1", image);
        mock
    }

    pub fn uri(&self, name: &str) -> String {
        format!("{}/{name}", self.address)
    }

    pub fn put(&self, name: &str, bytes: &[u8]) {
        self.state.lock().unwrap().content.insert(name.into(), bytes.into());
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        self.state.lock().unwrap().content.get(name).cloned()
    }

    pub fn add(&self, tag: &str, image: &Image) {
        self.put(tag, &image.manifest);
        for part in image.layers.iter().chain([&image.manifest, &image.config]) {
            self.put(&digest(part), part);
        }
    }

    /// Adds an index of images with their architectures, and returns its digest.
    pub fn add_index(&self, tag: &str, images: &[(&str, &Image)]) -> String {
        let entry = |(architecture, image): &(&str, &Image)| {
            self.add(tag, image);
            let mut entry = descriptor(OCI_MANIFEST, &image.manifest);
            entry["platform"] = json!({ "os": "linux", "architecture": architecture });
            entry
        };
        let manifests: Vec<_> = images.iter().map(entry).collect();
        let index = json!({ "schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": manifests }).to_string();
        self.put(tag, index.as_bytes());
        self.put(&digest(index.as_bytes()), index.as_bytes());
        digest(index.as_bytes())
    }

    /// Replaces the rule, and forgets the requests so far.
    pub fn set_rule(&self, rule: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) {
        let mut state = self.state.lock().unwrap();
        state.rule = Some(Arc::new(rule));
        state.requests.clear();
    }

    /// A rule for the requests whose target holds `part`. It is also told how many of them came before.
    pub fn set_rule_for(&self, part: &str, rule: impl Fn(usize, Reply) -> Reply + Send + Sync + 'static) {
        let (mock, part) = (self.clone(), part.to_owned());
        self.set_rule(move |request, reply| {
            if request.target.contains(&part) { rule(mock.requests(&part).len() - 1, reply) } else { reply }
        });
    }

    pub fn behave(&self) {
        self.set_rule(|_, reply| reply);
    }

    /// Those whose target holds `part`.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        let state = self.state.lock().unwrap();
        state.requests.iter().filter(|request| request.target.contains(part)).cloned().collect()
    }

    fn serve(&self, stream: &TcpStream) -> io::Result<()> {
        let Some(request) = Request::read(&mut BufReader::new(stream)) else { return Ok(()) };
        let rule = {
            let mut state = self.state.lock().unwrap();
            state.requests.push(request.clone());
            state.rule.clone()
        };
        if request.method == "CONNECT" {
            return tunnel(stream, request.target.rsplit(':').next().unwrap());
        }
        let mut reply = self.usual_reply(&request);
        if let Some(rule) = rule {
            reply = rule(&request, reply);
        }
        if request.method == "PUT" && reply.status == 201 {
            let name =
                request.query("digest").unwrap_or_else(|| request.target.rsplit('/').next().unwrap().into());
            self.put(&name, &request.body);
        }
        reply.write(stream, request.method != "HEAD")
    }

    fn usual_reply(&self, request: &Request) -> Reply {
        let name = request.target.split('?').next().unwrap().rsplit('/').next().unwrap();
        let range = request.header("range").map(|range| range.trim_matches(|c: char| !c.is_ascii_digit()));
        match (request.method.as_str(), self.get(name), range) {
            ("POST", ..) => Reply::new(202, "").header("Location", "/v2/upload?state=7"),
            ("PUT", ..) => Reply::new(201, ""),
            _ if request.target.ends_with("/v2/") => Reply::new(200, "{}"),
            (_, None, _) => Reply::new(404, r#"{"errors": [{"message": "it is unknown here"}]}"#),
            (_, Some(bytes), None) => Reply::new(200, bytes),
            (_, Some(bytes), Some(first)) => Reply::new(206, &bytes[first.parse::<usize>().unwrap()..])
                .header("Content-Range", format!("bytes {first}-{}/{}", bytes.len() - 1, bytes.len())),
        }
    }
}

fn tunnel(mut client: &TcpStream, port: &str) -> io::Result<()> {
    let server = &TcpStream::connect(format!("127.0.0.1:{port}"))?;
    client.write_all(b"HTTP/1.1 200 \r\n\r\n")?;
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        let mut chunk = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut chunk)
            && to.write_all(&chunk[..length]).is_ok()
        {}
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::scope(|scope| {
        scope.spawn(|| pass(client, server));
        pass(server, client);
    });
    Ok(())
}
