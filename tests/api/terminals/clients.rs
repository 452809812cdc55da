//! Several clients at one terminal: replay, takeover, viewers, and those who fall behind.

use serde_json::json;

use crate::support::{Client, Daemon, Terminal, eventually};

const MIB: usize = 1 << 20;

fn numbers(count: usize, ending: &str) -> Vec<u8> {
    (1..=count).flat_map(|number| format!("{number}{ending}").into_bytes()).collect()
}

fn offset(terminal: &Terminal) -> usize {
    terminal.status()["output_offset"].as_u64().unwrap().try_into().unwrap()
}

/// Waits until the shell has written something and then stands still.
fn wait_for_stall(terminal: &Terminal) {
    let (mut last, mut unchanged) = (0, 0);
    eventually("the shell is held up", || {
        let now = offset(terminal);
        unchanged = if now > 0 && std::mem::replace(&mut last, now) == now { unchanged + 1 } else { 0 };
        unchanged == 20
    });
}

fn read_at_least(client: &mut Client, bytes: usize) {
    while client.stdout.len() < bytes {
        assert_eq!(client.step(), None);
    }
}

#[test]
fn the_last_mebibyte_is_replayed_also_after_a_restart() {
    let daemon = Daemon::start();
    let terminal =
        daemon.terminal(json!({ "command": "until [ -e go ]; do sleep .01; done; rm go; seq 300000; read" }));
    let all = numbers(300_000, "\n");
    terminal.connect("pty=0").leave();
    std::fs::write(daemon.path("go"), "").unwrap();
    eventually("output is recorded with no client", || offset(&terminal) == all.len());

    let oldest = all.len() - MIB;
    for (since, from) in [("", oldest), ("x", oldest), ("5", oldest), ("1900000", 1_900_000)] {
        let mut client = terminal.connect(&format!("since={since}"));
        assert_eq!(
            (&client.offsets, &client.connected["mode"]),
            (&vec![(from, all.len() - from)], &json!("pipe"))
        );
        assert!(client.stdout == all[from..]);
        client.leave();
    }
    let mut client = terminal.connect(&format!("since={}", all.len()));
    client.type_in("\n");
    assert_eq!((client.exit_code(), client.stdout.len()), (0, 0));

    let mut again = terminal.connect(&format!("since={}", all.len() - 7));
    std::fs::write(daemon.path("go"), "").unwrap();
    again.expect("300000\n1\r\n2\r\n");
    assert_eq!(again.offsets, [(all.len() - 7, 7)]);
}

#[test]
fn takeovers_in_mid_stream_lose_and_repeat_nothing() {
    let daemon = Daemon::start();
    let terminal = daemon.terminal(json!({ "command": "for i in $(seq 0 99); do seq $((i * 1000 + 1)) $((i * 1000 + 1000)); done; read" }));
    let (all, mut random) = (numbers(100_000, "\r\n"), fastrand::Rng::with_seed(2));
    let (mut holder, mut received) = (terminal.connect("takeover=1"), Vec::new());
    terminal.refusal("").assert_error(409, "ALREADY_CONNECTED", "holder");
    while received.len() < all.len() {
        let wanted = random.usize(1..20_000).min(all.len() - received.len());
        read_at_least(&mut holder, wanted);
        received.extend_from_slice(&holder.stdout[..wanted]);
        let next = terminal.connect(&format!("takeover=1&since={}", received.len()));
        assert_eq!(holder.notice(), json!({ "close": 4001, "reason": "TAKEN_OVER" }));
        holder = next;
    }
    assert!(received == all);
    // A request that is no handshake evicts no one.
    assert_eq!(daemon.get(&format!("{}/ws?takeover=1", terminal.url)).status, 400);
    holder.type_in("\n");
    assert_eq!(holder.exit_code(), 0);
}

#[test]
fn a_stalled_holder_stops_the_shell_but_no_takeover_or_delete() {
    let daemon = Daemon::start();
    let terminal = daemon.terminal(json!({ "command": "yes" }));
    let memory_before = daemon.memory_kb("VmHWM");
    let _stalled = terminal.connect("pty=0");
    wait_for_stall(&terminal);
    assert!(daemon.memory_kb("VmHWM") < memory_before + 16_000);
    let mut next = terminal.connect("takeover=1");
    read_at_least(&mut next, 8 * MIB);
    wait_for_stall(&terminal);
    terminal.delete();
    assert_eq!(next.exit_code(), -1);
}

#[test]
fn a_viewer_that_never_reads_costs_the_holder_nothing() {
    let daemon = Daemon::start();
    let terminal = daemon.terminal(json!({ "command": "read -s; seq 5000000" }));
    let (mut holder, mut viewer) = (terminal.connect(""), terminal.connect("mode=viewer"));
    let memory_before = daemon.memory_kb("VmHWM");
    holder.type_in("\n");
    assert_eq!(holder.exit_code(), 0);
    assert!(holder.stdout.trim_ascii_start() == numbers(5_000_000, "\r\n"));
    assert!(daemon.memory_kb("VmHWM") < memory_before + 16_000);

    // It skipped ahead, and its offsets say where.
    assert_eq!(viewer.exit_code(), 0);
    assert!(viewer.stdout.len() < holder.stdout.len() && viewer.text().ends_with("5000000\r\n"));
    let placed = viewer.offsets.iter().flat_map(|(offset, length)| &holder.stdout[*offset..][..*length]);
    assert!(placed.eq(&viewer.stdout));
}

#[test]
fn viewers_see_everything_and_change_nothing() {
    let daemon = Daemon::start();
    let terminal = daemon.terminal(json!({}));
    terminal.refusal("mode=viewer").assert_error(409, "VIEWER_REQUIRES_RUNNING_SESSION", "holder");
    let mut holder = terminal.connect("pty=0");
    assert_eq!(holder.ask("before"), "before");
    let [mut viewer, mut meddler] = [(); 2].map(|()| terminal.connect("mode=viewer&takeover=1"));
    assert_eq!(viewer.connected["role"], "viewer");

    meddler.send(json!({ "type": "ping" }));
    meddler.type_in("exit 1\n");
    meddler.send(json!({ "type": "stdin", "data": "exit 1\n" }));
    meddler.send(json!({ "type": "resize", "cols": 9, "rows": 9 }));
    for _ in 0..3 {
        meddler.send(json!({ "type": "signal", "signal": "SIGKILL" }));
    }
    assert_eq!(meddler.notice()["type"], "pong");
    for _ in 0..5 {
        assert_eq!(meddler.notice()["code"], "READ_ONLY");
    }
    assert_eq!(meddler.notice(), json!({ "close": 1006 }));

    let mut successor = terminal.connect("takeover=1");
    successor.type_in("echo after >&2; exit 5\n");
    assert_eq!((viewer.exit_code(), &*viewer.text()), (5, "<=before>\nafter\n"));
    assert_eq!(viewer.offsets, [(0, 10), (10, 6)]);
}

#[test]
fn a_silent_client_is_dropped_and_one_that_answers_pings_is_not() {
    let daemon = Daemon::builder().args(["--stall-timeout", "2s"]).start();
    let terminal = daemon.terminal(json!({}));
    let (_silent, mut viewer) = (terminal.connect(""), terminal.connect("mode=viewer"));
    // Reading answers them.
    let pings = std::iter::repeat_with(|| viewer.socket.read().unwrap()).filter(|message| message.is_ping());
    assert_eq!(pings.take(3).count(), 3);
    assert_eq!(terminal.connect("").ask("$((6 * 7))"), "42");
    viewer.expect("<=42>");
}
