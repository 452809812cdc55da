//! Saved shell state is counted once, shared between checkpoints, and never dropped.

use serde_json::json;

use crate::support::{Daemon, eventually};

const ONE_VARIABLE: &str = "big=$(head -c 1000000 /dev/zero | tr '\\0' x)";
const MANY_VARIABLES: &str = "for ((n = 0; n < 10000; n++)); do printf -v v$n %080d $n; done";

fn used(daemon: &Daemon) -> u64 {
    let metrics = daemon.get("/metrics/prometheus").text();
    let prefix = r#"execd_budget_used{setting="shell_state_total_max_bytes"} "#;
    metrics.lines().find_map(|line| line.strip_prefix(prefix)).expect(&metrics).parse().unwrap()
}

#[test]
fn checkpoints_and_forks_share_the_state_that_has_not_changed() {
    for state in [ONE_VARIABLE, MANY_VARIABLES] {
        let daemon = Daemon::start();
        let (session, _) = daemon.session("");
        session.ok(state);
        let digest = "declare -p big ${!v@} step 2>/dev/null | md5sum";
        let mut seen = Vec::new();
        for step in 0..8 {
            seen.push((session.ok(&format!("step={step}; {digest}")), session.checkpoint()));
        }
        let forks = session.fork(json!({ "count": 2 }));
        for fork in &forks {
            assert_eq!(fork.ok(digest), seen[7].0);
        }
        assert!((1_000_000..2_000_000).contains(&used(&daemon)), "{} after `{state}`", used(&daemon));
        session.roll_back(&seen[2].1);
        assert_eq!(session.ok(digest), seen[2].0);
        for session in forks.iter().chain([&session]) {
            assert_eq!(session.delete("").status, 200);
        }
        eventually("all is released", || used(&daemon) == 0);
    }
}

#[test]
fn state_past_the_budget_is_kept_and_counted_until_it_is_unset() {
    let daemon = Daemon::builder().env("EXECD_SHELL_STATE_TOTAL_MAX_BYTES", "100KiB").start();
    let (session, _) = daemon.session("");
    session.ok(ONE_VARIABLE);
    session.run("kill -9 $$");
    assert_eq!(session.ok("echo ${#big}"), "1000000\n");
    assert!(used(&daemon) > 1_000_000);
    session.ok("unset big");
    eventually("it is released", || used(&daemon) < 100 << 10);
    session.checkpoint();
}
