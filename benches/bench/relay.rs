//! A private network's relay, against the same client on the daemon's own network.
//!
//! The daemon runs in a new network namespace, which is joined only to a second one with the server.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};

use crate::daemon::{Daemon, memory_kb};
use crate::report::{Samples, header, row};

const SERVER: &str = "203.0.113.10";
const DOWNLOAD_ROUNDS: usize = 9;
const CONNECTION_ROUNDS: usize = 15;
const CONNECTIONS_PER_ROUND: usize = 1000;
const CREATE_ROUNDS: usize = 200;

/// It takes the number of connections and the path, and reads each reply to its end.
const CLIENT: &str = r#"
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static char buffer[256 << 10];
int main(int count, char **words) {
    struct sockaddr_in server = {AF_INET, htons(80), {inet_addr(SERVER)}};
    long expected = words[2][1] == 'l' ? 1L << 30 : 2;
    for (int left = atoi(words[1]); left > 0; left--) {
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(fd, (struct sockaddr *)&server, sizeof server)) return 1;
        if (write(fd, buffer, sprintf(buffer, "GET %s HTTP/1.1\r\nHost: " SERVER "\r\n\r\n", words[2])) < 0) return 1;
        long total = 0, got;
        while ((got = read(fd, buffer, sizeof buffer)) > 0) total += got;
        if (total != expected) return 1;
        close(fd);
    }
}
"#;

/// A process that holds a new network namespace until its input ends.
fn new_namespace() -> Child {
    let mut command = Command::new("unshare");
    command.args(["--net", "sh", "-ec", "ip link set lo up; echo; exec cat"]);
    let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(holder.stdout.take().unwrap()).lines().next().expect("this needs root").unwrap();
    holder
}

/// Moves this thread, and so the threads and processes that it starts.
fn enter(holder: &Child) {
    let namespace = File::open(format!("/proc/{}/ns/net", holder.id())).unwrap();
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

fn shell(code: &str) {
    assert!(Command::new("sh").args(["-ec", code]).status().unwrap().success(), "{code}");
}

fn serve(listener: TcpListener) {
    let block = vec![7; 1 << 20];
    for mut client in listener.incoming().map_while(Result::ok) {
        let mut request = [0; 256];
        let length = client.read(&mut request).unwrap();
        if request[..length].starts_with(b"GET /large") {
            (0..1024).for_each(|_| client.write_all(&block).unwrap());
        } else {
            client.write_all(b"ok").unwrap();
        }
    }
}

pub fn relay() {
    let mut holders = [new_namespace(), new_namespace()];
    let [near, far] = &holders;
    let in_namespaces = || {
        enter(far);
        shell(&format!(
            "ip link add wan type veth peer name wan netns {}; ip address add {SERVER}/24 dev wan; ip link set wan up",
            near.id()
        ));
        let listener = TcpListener::bind((SERVER, 80)).unwrap();
        thread::spawn(|| serve(listener));
        enter(near);
        shell("ip address add 203.0.113.2/24 dev wan; ip link set wan up");
        measure();
    };
    thread::scope(|scope| scope.spawn(in_namespaces).join().unwrap());
    for holder in &mut holders {
        holder.wait().unwrap();
    }
}

fn measure() {
    let daemon = Daemon::start(&[]);
    let workspace = daemon.workspace("w", 0);
    std::fs::write(workspace.join("client.c"), CLIENT).unwrap();
    shell(&format!("cd '{}'; cc -O2 -DSERVER='\"{SERVER}\"' -o client client.c", workspace.display()));
    let with = |key: &str, value: Value| json!({ "workspace": { "path": workspace }, key: value });
    let requests = [
        with("share_net", true.into()),
        with("network", json!({ "egress": [{ "action": "allow", "target": SERVER }] })),
    ];
    let mut client = daemon.client();
    let sessions = requests.each_ref().map(|request| client.create(request));
    let peak_kb = || memory_kb(daemon.pid(), "status", "VmHWM:");
    let peak_before = peak_kb();
    let mut compare = |work: &str, rounds: usize, code: &str| {
        let mut samples = <[Samples; 2]>::default();
        for _ in 0..rounds {
            for (samples, session) in samples.iter_mut().zip(&sessions) {
                samples.time(|| client.run(session, code));
            }
        }
        let [direct, relayed] = &samples;
        row(&format!("{work}: on the host's network (baseline)"), direct, None);
        row(&format!("{work}: through the relay"), relayed, Some(direct));
    };
    header();
    compare("Download 1 GiB", DOWNLOAD_ROUNDS, "./client 1 /large");
    let peak_after = peak_kb();
    let work = format!("{CONNECTIONS_PER_ROUND} new connections, with a request each");
    compare(&work, CONNECTION_ROUNDS, &format!("./client {CONNECTIONS_PER_ROUND} /small"));

    let [bare, relayed] = [with("share_net", false.into()), with("network", json!({}))].map(|request| {
        let mut samples = Samples::default();
        for _ in 0..CREATE_ROUNDS {
            samples.time(|| {
                let session = client.create(&request);
                client.run(&session, "true");
                client.call("DELETE", &session, "");
            });
        }
        samples
    });
    row("Create, run and delete: `share_net: false` (baseline)", &bare, None);
    row("Create, run and delete: with `network`", &relayed, Some(&bare));
    println!(
        "\nThe daemon's peak RSS: {peak_before} kB before the downloads, and {peak_after} kB after them"
    );
}
