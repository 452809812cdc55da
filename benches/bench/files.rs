//! Moving a large file, and searching many.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::json;

use crate::daemon::{Daemon, memory_kb};
use crate::report::{Samples, header, row};

const FILE_BYTES: u64 = 1 << 30;
const TRANSFER_ROUNDS: usize = 9;
const SEARCH_ROUNDS: usize = 9;

fn cat(from: impl Into<OwnedFd>, to: impl Into<OwnedFd>) -> Child {
    Command::new("cat").stdin(from.into()).stdout(to.into()).spawn().unwrap()
}

fn finish(mut child: Child) {
    assert!(child.wait().unwrap().success());
}

fn loopback() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

/// Reads to the end, and returns how many bytes there were.
fn drain(mut source: impl Read) -> u64 {
    let mut buffer = vec![0; 256 << 10];
    std::iter::repeat_with(|| source.read(&mut buffer).unwrap() as u64).take_while(|read| *read > 0).sum()
}

fn send_head(daemon: &Daemon, request: &str, headers: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&daemon.address).unwrap();
    stream.set_nodelay(true).unwrap();
    let head = format!("{request} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n");
    stream.write_all(head.as_bytes()).unwrap();
    stream
}

/// `cat` sends the content, as it does in the baseline.
fn upload(daemon: &Daemon, prefix: &str, source: &Path, target: &Path) {
    let boundary = "------------------------5c1f0e8a7b2d4963";
    let part = |name| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
    let before = format!("{}{}\r\n{}", part("metadata"), json!({ "path": target }), part("file"));
    let after = format!("\r\n--{boundary}--\r\n");
    let length = FILE_BYTES + (before.len() + after.len()) as u64;
    let headers =
        format!("Content-Type: multipart/form-data; boundary={boundary}\r\nContent-Length: {length}\r\n");
    let mut stream = send_head(daemon, &format!("POST {prefix}/files/upload"), &headers);
    stream.write_all(before.as_bytes()).unwrap();
    finish(cat(File::open(source).unwrap(), stream.try_clone().unwrap()));
    stream.write_all(after.as_bytes()).unwrap();
    let reply = io::read_to_string(stream).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
}

/// The prefixes of the host and of an overlay session on `workspace`.
fn prefixes(daemon: &Daemon, workspace: &Path) -> [String; 2] {
    [String::new(), daemon.client().create(&json!({ "workspace": { "path": workspace } }))]
}

fn rows(work: &str, baseline_name: &str, baseline: &Samples, [host, session]: &[Samples; 2]) {
    row(&format!("{work}: {baseline_name} (baseline)"), baseline, None);
    row(&format!("{work}: host"), host, Some(baseline));
    row(&format!("{work}: overlay session"), session, Some(baseline));
}

pub fn transfer() {
    let daemon = Daemon::start(&[]);
    let workspace = daemon.workspace("w", 0);
    let (source, target) = (workspace.join("source"), workspace.join("target"));
    let (mut block, mut file) = (vec![0; 1 << 20], File::create(&source).unwrap());
    fastrand::Rng::with_seed(1).fill(&mut block);
    (0..FILE_BYTES >> 20).for_each(|_| file.write_all(&block).unwrap());
    file.sync_all().unwrap();
    let prefixes = prefixes(&daemon, &workspace);

    let [mut cat_up, mut cat_down] = <[Samples; 2]>::default();
    let [mut up, mut down] = <[[Samples; 2]; 2]>::default();
    for _ in 0..TRANSFER_ROUNDS {
        cat_up.time(|| {
            let (near, far) = loopback();
            [cat(File::open(&source).unwrap(), near), cat(far, File::create(&target).unwrap())].map(finish)
        });
        fs::remove_file(&target).unwrap();
        cat_down.time(|| {
            let (near, far) = loopback();
            let sender = cat(File::open(&source).unwrap(), far);
            assert_eq!(drain(near), FILE_BYTES);
            finish(sender);
        });
        for (index, prefix) in prefixes.iter().enumerate() {
            up[index].time(|| upload(&daemon, prefix, &source, &target));
            daemon.client().call("DELETE", &format!("{prefix}/files?path={}", target.display()), "");
            let request = format!("GET {prefix}/files/download?path={}", source.display());
            down[index].time(|| assert!(drain(send_head(&daemon, &request, "")) > FILE_BYTES));
        }
    }
    header();
    rows("Upload 1 GiB", "`cat` from a socket to a file", &cat_up, &up);
    rows("Download 1 GiB", "`cat` from a file to a socket", &cat_down, &down);
    println!("\nThe daemon's peak RSS: {} kB", memory_kb(daemon.pid(), "status", "VmHWM:"));
}

pub fn search() {
    let daemon = Daemon::start(&[]);
    let workspace = daemon.workspace("w", 100_000);
    let (prefixes, mut client) = (prefixes(&daemon, &workspace), daemon.client());
    header();
    for (pattern, hits) in [("*77.txt", 1000), ("*.txt", 100_000)] {
        let url = |prefix| format!("{prefix}/files/search?path={}&pattern={pattern}", workspace.display());
        for prefix in &prefixes {
            assert_eq!(client.call("GET", &url(prefix), "").matches("\"path\"").count(), hits);
        }
        let find = |owners: &str| {
            let mut find = Command::new("find");
            find.arg(&workspace).args([
                "-name",
                pattern,
                "-printf",
                &format!("%p %y %s %T+ %C+ {owners} %m\n"),
            ]);
            let mut find = find.stdout(Stdio::piped()).spawn().unwrap();
            drain(find.stdout.take().unwrap());
            finish(find);
        };
        let ([mut by_name, mut by_number], mut ours) = <([Samples; 2], [Samples; 2])>::default();
        for _ in 0..SEARCH_ROUNDS {
            by_name.time(|| find("%u %g"));
            by_number.time(|| find("%U %G"));
            for (samples, prefix) in ours.iter_mut().zip(&prefixes) {
                samples.time(|| client.copy("GET", &url(prefix), "", &mut io::sink()));
            }
        }
        let work = format!("Search 100,000 files, {hits} hits");
        rows(&work, "`find`", &by_name, &ours);
        row(&format!("{work}: `find` with numeric owners"), &by_number, Some(&by_name));
    }
}
