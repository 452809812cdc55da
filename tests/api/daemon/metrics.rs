//! `/metrics` and `/metrics/watch`, checked against files that the test puts in procfs's place.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::Value;

use crate::support::{Daemon, eventually, host};

/// `/proc/stat` of a host with three CPUs. Its length never changes.
fn stat(user: u64, idle: u64, iowait: u64) -> String {
    let cpus = ["cpu", "cpu0", "cpu1", "cpu2"]
        .map(|name| format!("{name} {user:04} 0 0 {idle:04} {iowait:04} 0 0 0 0 0\n"));
    cpus.concat() + "ctxt 1\nbtime 1\nprocesses 1\n"
}

#[test]
fn figures_follow_the_kernels_counters() {
    let builder = Daemon::builder().prelude(
        "sed -E 's/^(MemTotal:).*/\\1 4194304 kB/; s/^(MemAvailable:).*/\\1 3145216 kB/' /proc/meminfo >meminfo
         mount --bind meminfo /proc/meminfo; mount --bind stat /proc/stat",
    );
    std::fs::write(builder.path("stat"), stat(100, 900, 0)).unwrap();
    let daemon = builder.start();
    let metrics = daemon.get("/metrics").json(200);
    let figures = ["cpu_count", "mem_total_mib", "mem_used_mib"].map(|name| metrics[name].as_f64().unwrap());
    assert_eq!(figures, [3.0, 4096.0, 1024.5]);

    let file = std::fs::File::options().write(true).open(daemon.path("stat")).unwrap();
    file.write_all_at(stat(250, 940, 10).as_bytes(), 0).unwrap();
    eventually("CPU use is that of the last second", || {
        daemon.get("/metrics").json(200)["cpu_used_pct"] == 75.0
    });

    // As under a kernel that gives only some of the lines.
    std::fs::write(daemon.path("meminfo"), "MemTotal: 1 kB\n").unwrap();
    let real_kb: f64 = host(Path::new("/"), "awk '/^MemTotal/ { printf $2 }' /proc/meminfo").parse().unwrap();
    assert_eq!(daemon.get("/metrics").json(200)["mem_total_mib"], real_kb / 1024.0);
}

#[test]
fn watch_keeps_sending_framed_records() {
    let daemon = Daemon::start();
    let lines = |query: &str, count| {
        let response = daemon.open("GET", &format!("/metrics/watch{query}"), &[], b"");
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        BufReader::new(response.into_body().into_reader())
            .lines()
            .take(count)
            .map(Result::unwrap)
            .collect::<Vec<_>>()
    };
    let bare = lines("", 4);
    assert_eq!([&bare[1], &bare[3]], ["", ""]);
    let [first, second] = [&bare[0], &bare[2]].map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert!(second["timestamp"].as_u64() > first["timestamp"].as_u64());
    assert!((0.0..=100.0).contains(&second["cpu_used_pct"].as_f64().unwrap()), "{second}");
    assert!(second["mem_used_mib"].as_f64() < second["mem_total_mib"].as_f64());
    assert!(lines("?sse=standard", 2).join("\n").starts_with("id: 0\ndata: {\"cpu_count\":"));
}
