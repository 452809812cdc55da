//! The total on kept output.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Daemon, HostDaemon, Session, Shell, eventually, host, seeds};

const MIB: u64 = 1 << 20;

/// A background run or command.
struct Job<'a> {
    daemon: &'a Daemon,
    status_url: String,
    logs_url: String,
    cursor_header: &'static str,
}

impl<'a> Job<'a> {
    fn in_session(session: &Session<'a>, code: &str) -> Self {
        let status_url = format!("{}{}", session.url, session.background(code));
        let logs_url = format!("{status_url}/logs");
        Self { daemon: session.daemon, status_url, logs_url, cursor_header: "EXECD-ISOLATED-TAIL-CURSOR" }
    }

    fn on_host(daemon: &'a Daemon, code: &str) -> Self {
        let id = daemon.stream("/command", json!({ "command": code, "background": true })).id();
        let status_url = format!("/command/status/{id}");
        let logs_url = format!("/command/{id}/logs");
        Self { daemon, status_url, logs_url, cursor_header: "EXECD-COMMANDS-TAIL-CURSOR" }
    }

    fn status(&self) -> Value {
        self.daemon.get(&self.status_url).json(200)
    }

    fn finished(self) -> Self {
        eventually("it finishes", || self.status()["running"] == false);
        self
    }

    /// The text from `cursor` on, and the next cursor.
    fn log(&self, cursor: u64) -> (String, u64) {
        let reply = self.daemon.get(&format!("{}?cursor={cursor}", self.logs_url));
        assert_eq!(reply.status, 200, "{}", reply.text());
        assert_eq!(reply.headers["content-type"], "text/plain; charset=utf-8");
        assert_eq!(reply.headers["content-length"], reply.body.len().to_string());
        (reply.text(), reply.headers[self.cursor_header].to_str().unwrap().parse().unwrap())
    }

    fn kept_bytes(&self) -> u64 {
        self.log(0).0.len() as u64
    }

    fn has_written(&self, bytes: u64) -> bool {
        !self.log(bytes - 1).0.is_empty()
    }
}

fn print(bytes: u64) -> String {
    format!("seq 99999999 | head -c {bytes}")
}

fn printed(bytes: u64) -> String {
    host("/".as_ref(), &print(bytes))
}

fn used(daemon: &Daemon, setting: &str) -> u64 {
    let metrics = daemon.get("/metrics/prometheus").text();
    let name = format!("execd_budget_used{{setting=\"{setting}\"}} ");
    metrics.lines().find_map(|line| line.strip_prefix(&name)).expect(setting).parse().unwrap()
}

fn log_bytes(daemon: &Daemon) -> u64 {
    used(daemon, "logs_total_max_bytes")
}

/// The size on disk of each nameless file that the daemon has open in its state directory.
fn log_files(daemon: &Daemon) -> Vec<u64> {
    let fds = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().flatten().map(|fd| fd.path());
    fds.filter(|fd| fs::read_link(fd).is_ok_and(|target| target.starts_with(daemon.path("state"))))
        .flat_map(fs::metadata)
        .filter(|file| file.is_file() && file.nlink() == 0)
        .map(|file| file.blocks() * 512)
        .collect()
}

fn with_total(total: &str) -> HostDaemon {
    Daemon::builder().args(["--logs-total-max-bytes", total]).start_with(Shell::Bash)
}

#[test]
fn a_sessions_logs_are_trimmed_to_what_its_layers_leave_of_its_cap() {
    let daemon = Daemon::builder().args(["--upper-max-bytes", "4MiB"]).start();
    let (session, _) = daemon.session("");
    let jobs: Vec<_> = (0..12).map(|_| Job::in_session(&session, &print(MIB)).finished()).collect();
    assert!((3 * MIB..=4 * MIB).contains(&log_bytes(&daemon)));
    assert_eq!(jobs.iter().map(Job::kept_bytes).sum::<u64>(), log_bytes(&daemon));
    assert_eq!(jobs[0].log(0), (String::new(), MIB));
    assert!(jobs[11].log(0) == (printed(MIB), MIB));
    assert!(jobs.iter().all(|job| job.status().get("error").is_none()));
    eventually(
        "one file holds no more than that",
        || matches!(log_files(&daemon)[..], [bytes] if bytes < 5 * MIB),
    );

    session.ok("head -c 2500K /dev/zero >big");
    eventually("the logs make room", || log_bytes(&daemon) <= 4 * MIB - (2500 << 10));
    assert_eq!(jobs[11].kept_bytes(), MIB);
    assert_eq!(session.get("").json(200)["status"], "active");
}

#[test]
fn finished_logs_go_first_and_then_the_largest_but_small_ones_stay() {
    let daemon = with_total("2MiB");
    let (neighbour, path) = daemon.session("");
    let mut terminal = daemon.terminal(json!({ "command": "echo small; read" })).connect("");
    terminal.expect("small");
    let small = [
        Job::in_session(&neighbour, "echo small").finished(),
        Job::on_host(&daemon, "echo small").finished(),
        Job::in_session(&neighbour, "echo small; sleep 300"),
    ];
    let older = Job::on_host(&daemon, &print(MIB / 2)).finished();
    let newer = Job::in_session(&neighbour, &print(MIB / 2)).finished();

    let flooder = daemon.session_on(&path);
    let modest = Job::in_session(&flooder, &format!("{}; sleep 300", print(MIB * 5 / 4)));
    eventually("it has written all", || modest.has_written(MIB * 5 / 4));
    assert!((1..MIB / 2).contains(&older.kept_bytes()));
    assert_eq!([newer.kept_bytes(), modest.kept_bytes()], [MIB / 2, MIB * 5 / 4]);

    let flood = Job::in_session(&flooder, &print(8 * MIB)).finished();
    assert_eq!([older.kept_bytes(), newer.kept_bytes()], [0, 0]);
    assert!(modest.kept_bytes().abs_diff(flood.kept_bytes()) <= 128 << 10);
    assert!(log_bytes(&daemon) <= 2 * MIB);
    assert!(small.iter().all(|job| job.log(0).0 == "small\n"));
    let url = format!("/pty/{}/ws?mode=viewer", terminal.connected["session_id"].as_str().unwrap());
    assert!(daemon.websocket(&url, &[]).unwrap().0.read().unwrap().into_data().ends_with(b"small\r\n"));
}

#[test]
fn small_logs_leave_half_of_the_total_to_new_output() {
    let daemon = with_total("1MiB");
    let small: Vec<_> = (0..6).map(|_| Job::on_host(&daemon, &print(200_000)).finished()).collect();
    let large = Job::on_host(&daemon, &print(4 * MIB)).finished();
    assert!(large.kept_bytes() >= MIB / 2 - (64 << 10));
    assert_eq!([small[0].kept_bytes(), small[5].kept_bytes()], [0, 200_000]);
}

#[test]
fn a_trimmed_log_gives_the_true_bytes_from_any_cursor() {
    let whole = printed(MIB);
    for seed in seeds(2) {
        let mut random = fastrand::Rng::with_seed(seed);
        let total = random.u64(1..MIB);
        let daemon = with_total(&total.to_string());
        let lengths: Vec<_> = (0..6).map(|_| random.u64(1..MIB) >> random.u8(..6)).collect();
        let jobs: Vec<_> = lengths.iter().map(|length| Job::on_host(&daemon, &print(*length))).collect();
        let jobs: Vec<_> = jobs.into_iter().map(Job::finished).collect();
        let kept: Vec<_> = jobs.iter().map(Job::kept_bytes).collect();
        assert_eq!(kept.iter().sum::<u64>(), log_bytes(&daemon), "seed {seed}");
        // A block is the most that is trimmed beyond need.
        let wanted = total.min(lengths.iter().sum());
        assert!((wanted.saturating_sub(64 << 10)..=wanted).contains(&log_bytes(&daemon)), "seed {seed}");
        for ((job, length), kept) in jobs.iter().zip(lengths).zip(kept) {
            for cursor in [0, random.u64(..=length), length - random.u64(..=kept)] {
                let range =
                    [cursor.max(length - kept), length].map(|offset| usize::try_from(offset).unwrap());
                assert!(job.log(cursor) == (whole[range[0]..range[1]].into(), length), "seed {seed}");
            }
        }
    }
}

#[test]
fn terminals_and_foreground_commands_count_and_a_connected_client_misses_nothing() {
    let daemon = with_total("300KiB");
    let run =
        daemon.stream("/command", json!({ "command": "head -c 1000000 /dev/zero | tr '\\0' x" })).finish();
    assert_eq!(run.stdout().len(), 1_000_000);
    daemon.get(&format!("/command/{}/events", run.texts("init")[0])).assert_error(
        410,
        "OUTPUT_EXPIRED",
        "kept",
    );

    let terminal = daemon.terminal(json!({ "command": format!("read; {}; read", print(MIB)) }));
    let mut holder = terminal.connect("pty=0");
    holder.type_in("\n");
    while (holder.stdout.len() as u64) < MIB {
        assert_eq!(holder.step(), None);
    }
    assert!(holder.text() == printed(MIB));
    let viewer = terminal.connect("mode=viewer");
    let [(offset, length)] = viewer.offsets[..] else { panic!("{:?}", viewer.offsets) };
    assert!((200 << 10..=300 << 10).contains(&length) && viewer.stdout == holder.stdout[offset..]);
    assert_eq!(log_bytes(&daemon), length as u64);
    terminal.delete();
    drop((holder, viewer));
    eventually("its output is freed", || log_bytes(&daemon) == 0);
}

#[test]
fn nothing_stays_after_a_delete_the_end_of_retention_or_a_crash() {
    let mut daemon = Daemon::builder().args(["--command-retention", "1s"]).start();
    let is_empty = |daemon: &Daemon| log_bytes(daemon) == 0 && log_files(daemon).is_empty();
    let path = daemon.workspace("");
    let retained_for = |seconds: u64| {
        daemon.create(json!({ "workspace": { "path": path, "persist": { "retain_seconds": seconds } } }))
    };
    for session in [daemon.session_on(&path), retained_for(1)] {
        Job::in_session(&session, &print(MIB)).finished();
        assert_eq!(log_files(&daemon).len(), 1);
        session.delete("").json(200);
        eventually("the session's log is gone", || is_empty(&daemon));
    }
    Job::on_host(&daemon, &print(MIB));
    eventually("the command's log is there", || !is_empty(&daemon));
    eventually("the command's log is gone", || is_empty(&daemon));

    let session = retained_for(300);
    let job = Job::in_session(&session, &print(4 * MIB)).finished();
    session.delete("").json(200);
    assert_eq!([job.kept_bytes(), log_bytes(&daemon)], [4 * MIB; 2]);
    daemon.signal(Signal::KILL);
    // Status 1 says that no file has this line of the log.
    assert_eq!(host(&daemon.path("state"), "grep -rlax 500000 . || echo $?"), "1\n");
    assert!(is_empty(&daemon.builder.clone().start()));
}

#[test]
fn stalled_readers_hold_little_memory_and_get_the_log_as_it_was() {
    let daemon = HostDaemon::start();
    let go = daemon.workspace("mkfifo go").join("go");
    let job = Job::on_host(&daemon, &format!("{}; read <{go:?}; head -c 17M /dev/zero", print(16 * MIB)));
    eventually("the log is full", || job.has_written(16 * MIB));
    let before = daemon.memory_kb("VmHWM");
    let mut readers: Vec<_> = (0..20).map(|_| daemon.open("GET", &job.logs_url, &[], b"")).collect();
    fs::write(go, "\n").unwrap();
    let job = job.finished();
    assert!(daemon.memory_kb("VmHWM") < before + 40_000);

    let mut text = String::new();
    readers.pop().unwrap().into_body().into_reader().read_to_string(&mut text).unwrap();
    assert!(text == printed(16 * MIB));
    assert_eq!(job.kept_bytes(), 16 * MIB);
    drop(readers);
    eventually("what they held is freed", || {
        used(&daemon, "streams_total_max_bytes") < MIB && log_files(&daemon).iter().sum::<u64>() < 17 * MIB
    });
}

#[test]
fn a_reader_whose_output_cannot_be_kept_is_cut_short_of_its_length() {
    let daemon = Daemon::builder().args(["--streams-total-max-bytes", "4MiB"]).start_with(Shell::Bash);
    let go = daemon.workspace("mkfifo go").join("go");
    let job = Job::on_host(&daemon, &format!("{}; read <{go:?}; head -c 17M /dev/zero", print(16 * MIB)));
    eventually("the log is full", || job.has_written(16 * MIB));
    let reader = daemon.open("GET", &job.logs_url, &[], b"");
    fs::write(go, "\n").unwrap();
    job.finished();
    assert!(used(&daemon, "streams_total_max_bytes") <= 4 * MIB);
    let mut bytes = Vec::new();
    reader.into_body().into_reader().read_to_end(&mut bytes).unwrap_err();
    assert!(printed(16 * MIB).as_bytes().starts_with(&bytes));
}

#[test]
fn a_full_disk_is_named_in_the_status_and_the_newest_output_stays() {
    let daemon =
        HostDaemon(Daemon::builder().prelude("mkdir state; mount -t tmpfs -o size=1M full state").start());
    let (session, _) = daemon.session("");
    let whole = printed(3 * MIB);
    let jobs = [
        Job::in_session(&session, &print(3 * MIB)).finished(),
        Job::on_host(&daemon, &print(3 * MIB)).finished(),
    ];
    for job in jobs {
        let status = job.status();
        assert!(
            status["error"].as_str().unwrap().contains("No space left") && status["exit_code"] == 0,
            "{status}"
        );
        let (text, cursor) = job.log(0);
        assert!(cursor == 3 * MIB && !text.is_empty() && whole.ends_with(&text));
    }
    let failed = Job::on_host(&daemon, &format!("{}; exit 3", print(3 * MIB))).finished().status();
    assert!(failed["error"].as_str().unwrap().starts_with("exit status 3; the start of the log"), "{failed}");
    assert!(Job::on_host(&daemon, "echo small").finished().status().get("error").is_none());
}

#[test]
fn many_floods_share_a_few_threads() {
    let daemon = with_total("8MiB");
    let (session, _) = daemon.session("");
    let threads = || fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().count();
    let code = "until [ -e go ]; do sleep .1; done; head -c 4M /dev/zero";
    let floods: Vec<_> = (0..40).map(|_| Job::in_session(&session, code)).collect();
    let before = threads();
    session.ok("touch go");
    for flood in floods {
        assert_eq!(flood.finished().log(0).1, 4 * MIB);
    }
    assert!(threads() <= before + 16, "{} threads, from {before}", threads());
}

#[test]
fn commands_shell_sessions_and_terminals_are_counted_in_the_metrics() {
    let daemon = HostDaemon::start();
    let counts = || ["max_commands", "max_shell_sessions", "max_terminals"].map(|name| used(&daemon, name));
    let command = Job::on_host(&daemon, "sleep 300").status();
    let session = daemon.post("/session", json!({})).json(200);
    let terminal = daemon.terminal(json!({}));
    assert_eq!(counts(), [1; 3]);
    for id in [&command["id"], &session["session_id"]] {
        daemon.delete(&format!("/command?id={}", id.as_str().unwrap())).json(200);
    }
    terminal.delete();
    eventually("all are released", || counts() == [0; 3]);
}
