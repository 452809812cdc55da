//! File requests under any prefix.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Daemon, Reply, Session, TIMEOUT, host};

pub const FORM: (&str, &str) = ("Content-Type", "multipart/form-data; boundary=frontier");
pub const END: &[u8] = b"--frontier--\r\n";
/// A uid and gid with no account.
pub const GUEST: u32 = 4242;

fn part_head(name: &str) -> String {
    format!("--frontier\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n")
}

pub fn part(name: &str, content: impl AsRef<[u8]>) -> Vec<u8> {
    [part_head(name).as_bytes(), content.as_ref(), b"\r\n"].concat()
}

pub struct Files<'a> {
    pub daemon: &'a Daemon,
    pub prefix: String,
    /// Comes before each path.
    pub base: PathBuf,
}

impl<'a> Files<'a> {
    pub fn host(daemon: &'a Daemon, base: &Path) -> Self {
        Self { daemon, prefix: String::new(), base: base.into() }
    }

    pub fn identity(daemon: &'a Daemon, id: u32, base: &Path) -> Self {
        Self { daemon, prefix: format!("/v1/filesystem/{id}/{id}"), base: base.into() }
    }

    /// Paths go as they are given.
    pub fn of(session: &Session<'a>) -> Self {
        Self { daemon: session.daemon, prefix: session.url.clone(), base: PathBuf::new() }
    }

    pub fn path(&self, name: &str) -> String {
        self.base.join(name).to_str().unwrap().into()
    }

    pub fn url(&self, route: &str, name: &str, more: &[(&str, &str)]) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        format!(
            "{}{route}?{}",
            self.prefix,
            query.append_pair("path", &self.path(name)).extend_pairs(more).finish()
        )
    }

    pub fn get(&self, route: &str, name: &str, more: &[(&str, &str)]) -> Reply {
        self.daemon.get(&self.url(route, name, more))
    }

    pub fn delete(&self, route: &str, name: &str) -> Reply {
        self.daemon.delete(&self.url(route, name, &[]))
    }

    /// Posts a map from one path to `value`.
    pub fn post(&self, route: &str, name: &str, value: Value) -> Reply {
        self.daemon.post(&format!("{}{route}", self.prefix), json!({ self.path(name): value }))
    }

    pub fn rename(&self, from: &str, to: &str) -> Reply {
        let moves = json!([{ "src": self.path(from), "dest": self.path(to) }]);
        self.daemon.post(&format!("{}/files/mv", self.prefix), moves)
    }

    pub fn download(&self, name: &str) -> Reply {
        self.get("/files/download", name, &[])
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        let reply = self.download(name);
        assert_eq!(reply.status, 200, "{}", reply.text());
        reply.text()
    }

    #[track_caller]
    pub fn info(&self, name: &str) -> Value {
        self.get("/files/info", name, &[]).json(200)[self.path(name)].take()
    }

    /// The paths in a listing or a search of the base, without the base.
    #[track_caller]
    pub fn names(&self, route: &str, more: &[(&str, &str)]) -> Vec<String> {
        let entries = self.get(route, ".", more).json(200);
        let root = format!("{}/", self.info(".")["path"].as_str().unwrap());
        let name = |entry: &Value| entry["path"].as_str().unwrap().strip_prefix(&root).unwrap().into();
        entries.as_array().unwrap().iter().map(name).collect()
    }

    pub fn metadata(&self, name: &str, mut fields: Value) -> Vec<u8> {
        fields["path"] = self.path(name).into();
        part("metadata", fields.to_string())
    }

    pub fn send_form(&self, parts: &[Vec<u8>]) -> Reply {
        let body = [&parts.concat(), END].concat();
        self.daemon.request("POST", &format!("{}/files/upload", self.prefix), &[FORM], &body)
    }

    pub fn upload_with(&self, name: &str, fields: Value, content: impl AsRef<[u8]>) -> Reply {
        self.send_form(&[self.metadata(name, fields), part("file", content)])
    }

    pub fn upload(&self, name: &str, content: impl AsRef<[u8]>) -> Reply {
        self.upload_with(name, json!({}), content)
    }

    #[track_caller]
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        succeeds(self.upload(name, content));
    }

    /// Sends the head of a request.
    pub fn connect(&self, request: &str, headers: &str) -> Transfer {
        let mut stream = TcpStream::connect(&self.daemon.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        write!(stream, "{request} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n")
            .unwrap();
        Transfer(stream)
    }

    /// Begins a chunked upload, and leaves it open in the middle of the file.
    pub fn begin_upload(&self, name: &str, content: &[u8]) -> Transfer {
        let headers = format!("Transfer-Encoding: chunked\r\n{}: {}\r\n", FORM.0, FORM.1);
        let mut upload = self.connect(&format!("POST {}/files/upload", self.prefix), &headers);
        upload.send(&[&self.metadata(name, json!({})), part_head("file").as_bytes(), content].concat());
        upload
    }
}

/// A request in progress. Dropping it cuts it off.
pub struct Transfer(pub TcpStream);

impl Transfer {
    fn send(&mut self, chunk: &[u8]) {
        self.0.write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat()).unwrap();
    }

    pub fn finish_upload(mut self) -> String {
        self.send(&[b"\r\n", END].concat());
        // The reply may have come, and the connection closed, by now.
        drop(self.0.write_all(b"0\r\n\r\n"));
        self.status()
    }

    pub fn status(&mut self) -> String {
        let mut start = [0; 12];
        self.0.read_exact(&mut start).unwrap();
        String::from_utf8_lossy(&start[9..]).into()
    }
}

/// Success without data, in the one form that every SDK accepts.
#[track_caller]
pub fn succeeds(reply: Reply) {
    assert_eq!((reply.status, reply.text()), (200, String::new()));
    assert_eq!(reply.headers["content-length"], "0");
}

/// How many file requests the daemon is working on.
pub fn requests_in_progress(daemon: &Daemon) -> usize {
    let threads = std::fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
    threads
        .flat_map(|thread| std::fs::read(thread.path().join("comm")))
        .filter(|name| name == b"files\n")
        .count()
}

/// Runs `check` under each prefix, on a directory that `code` fills. It also gets a shell there.
pub fn under_each_prefix(code: &str, check: impl Fn(&Files, &dyn Fn(&str) -> String)) {
    let daemon = Daemon::start();
    let plain = daemon.workspace(code);
    check(&Files::host(&daemon, &plain), &|code| host(&plain, code));
    let owned = daemon.workspace(&format!("{code}\nchown -hR {GUEST}:{GUEST} ."));
    check(&Files::identity(&daemon, GUEST, &owned), &|code| host(&owned, code));
    let (session, workspace) = daemon.session(code);
    check(&Files { base: workspace, ..Files::of(&session) }, &|code| session.ok(code));
}
