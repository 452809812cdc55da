//! Many mixed session lifetimes at once. Every answer is checked, and nothing may be left over.
//!
//! `SOAK_LIFETIMES` and `SOAK_SEED` choose the run. A lifetime's steps depend only on the seed and its number.

mod lifetime;

use std::collections::HashSet;
use std::fs;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::json;

use super::open_fds;
use crate::support::{Daemon, TIMEOUT, eventually, test_image};

const CLIENTS: usize = 32;
/// The allocator keeps some freed memory, and how much depends on the busiest moment.
const MEMORY_SLACK_KB: u64 = 16 << 10;

#[derive(Debug, PartialEq)]
struct Inventory {
    sessions: usize,
    descriptors: Vec<String>,
    mounts: usize,
    processes: usize,
    stored_files: Vec<String>,
}

impl Inventory {
    fn take(daemon: &Daemon) -> Self {
        let descriptors = open_fds(daemon);
        let find = format!("find {} /dev/shm -mindepth 1 2>/dev/null | sort", daemon.path("state").display());
        let mut stored_files: Vec<String> = daemon.in_namespace(&find).lines().map(Into::into).collect();
        // The image's layer gets this mark some time after its load.
        let marks: HashSet<_> = stored_files.iter().map(|path| format!("{path}.flushed")).collect();
        stored_files.retain(|path| !marks.contains(path));
        Self {
            descriptors,
            mounts: fs::read_to_string(format!("/proc/{}/mountinfo", daemon.pid())).unwrap().lines().count(),
            processes: daemon.descendants().len(),
            stored_files,
            sessions: daemon.get("/v1/isolated/sessions?all=true").json(200)["sessions"]
                .as_array()
                .unwrap()
                .len(),
        }
    }
}

/// Warm sandboxes come and go, so the pool is on only while the clients work.
fn set_pool_size(daemon: &Daemon, size: usize) {
    let reloads = || daemon.log().matches("settings reloaded").count();
    let before = reloads();
    fs::write(daemon.path("draft"), format!("pool_size: {size}\n")).unwrap();
    fs::rename(daemon.path("draft"), daemon.path("conf/execd.yaml")).unwrap();
    eventually("the settings are reloaded", || reloads() > before);
}

fn serve_clients(daemon: &Daemon, seed: u64, numbers: std::ops::Range<u64>) {
    let next = AtomicU64::new(numbers.start);
    set_pool_size(daemon, 4);
    std::thread::scope(|scope| {
        for client in 0..CLIENTS {
            let (next, end) = (&next, numbers.end);
            scope.spawn(move || {
                let workspace = daemon.path(&format!("client-{client}"));
                while let Some(number) = Some(next.fetch_add(1, Relaxed)).filter(|number| *number < end) {
                    let live = || lifetime::live(daemon, &workspace, seed << 32 | number);
                    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(live)).is_err() {
                        next.store(end, Relaxed);
                        panic!("lifetime {number} of seed {seed} went wrong");
                    }
                }
            });
        }
    });
    set_pool_size(daemon, 0);
}

/// The first inventory that is `settled`, or else the last.
fn inventory_when(daemon: &Daemon, mut settled: impl FnMut(&Inventory) -> bool) -> Inventory {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let inventory = Inventory::take(daemon);
        if settled(&inventory) || Instant::now() > deadline {
            return inventory;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn mixed_lifetimes_give_right_answers_and_leave_nothing() {
    let chosen = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (lifetimes, seed): (u64, u64) = (chosen("SOAK_LIFETIMES", 64), chosen("SOAK_SEED", 1));
    // With more than eight, the load would start further fork servers, which then stay.
    let builder = Daemon::builder().args(["--config={dir}/conf"]).env("TOKIO_WORKER_THREADS", "4");
    fs::create_dir(builder.path("conf")).unwrap();
    fs::write(builder.path("conf/execd.yaml"), "pool_size: 0\n").unwrap();
    // The file must decide the size of the pool.
    let daemon = builder.prelude("mount -t tmpfs shm /dev/shm; unset EXECD_POOL_SIZE").start();
    // The first session makes the daemon open what it then keeps. Its job starts the drain.
    let (first, _) = daemon.session("");
    first.ok("sleep 300 &");
    first.delete("").json(200);
    daemon.load(lifetime::IMAGE, &fs::read(test_image("busybox-docker.tar")).unwrap());
    // This starts the fork server for images, and makes the directories for snapshots.
    let on_image = daemon.create(json!({ "image": lifetime::IMAGE }));
    lifetime::through_snapshot(&on_image, "touch /f");
    on_image.delete("").json(200);
    let mut last = Vec::new();
    let before = inventory_when(&daemon, |_| {
        last.push(Inventory::take(&daemon));
        last.last_chunk().is_some_and(|[a, b, c]| a == b && b == c)
    });

    // Memory is compared with what it is after the first part, once threads and buffers exist.
    let (began, warm_up) = (Instant::now(), (lifetimes / 2).min(5000));
    let [warm_kb, final_kb] = [0..warm_up, warm_up..lifetimes].map(|numbers| {
        serve_clients(&daemon, seed, numbers.clone());
        assert_eq!(inventory_when(&daemon, |inventory| *inventory == before), before);
        let memory_kb = daemon.memory_kb("RssAnon");
        println!(
            "{} lifetimes in {:.0?}: {memory_kb} kB of memory, and all else as at the start",
            numbers.end,
            began.elapsed()
        );
        memory_kb
    });
    assert!(final_kb <= warm_kb + MEMORY_SLACK_KB, "memory grew from {warm_kb} kB to {final_kb} kB");
    assert!(!daemon.log().contains("ERROR"), "the daemon logged an error");
}
