//! `snapshot`, `snapshots`, and sessions that start from one.

use super::User;
use crate::support::{Daemon, Registry, test_image};

#[test]
fn a_prepared_environment_is_pushed_and_a_second_daemon_starts_sixteen_sessions_from_it() {
    let registry = Registry::plain();
    registry.upload(&test_image("busybox.tar"), "task:1", "oci");
    let (first, second) = (Daemon::start(), Daemon::start());
    let task = registry.uri("task");
    User::of(&first, "").ok(&format!(
        r#"execctl pull {task}:1
        S=$(execctl create --image {task}:1)
        execctl run $S -c 'mkdir -p /opt/bin && echo "echo installed" >/opt/bin/tool && chmod +x /opt/bin/tool && PATH=/opt/bin:$PATH'
        execctl snapshot $S --name ready && execctl push ready {task}:ready"#
    ));
    let printed = User::of(&second, "").ok(&format!(
        "for n in $(seq 16); do execctl create --image {task}:ready >id-$n & done; wait
        for n in $(seq 16); do execctl run $(cat id-$n) -c 'tool; ls /mine 2>/dev/null; touch /mine'; done"
    ));
    assert_eq!(printed, "installed\n".repeat(16));
}

#[test]
fn a_snapshot_is_taken_listed_saved_and_deleted() {
    let daemon = Daemon::start();
    let user = User::of(&daemon, "echo old >f");
    user.ok("execctl create >session; execctl checkpoint $(cat session) >checkpoint; execctl run $(cat session) -c 'echo new >f'");
    let id = user.ok("execctl snapshot $(cat session) $(head -c 8 checkpoint)");
    let short = &id[..8];
    assert_eq!(user.json("execctl snapshot $(cat session) --name later --json")["name"], "later");
    let table = user.ok("execctl snapshots");
    assert!(table.starts_with("SNAPSHOT ") && table.contains(short) && table.contains(" later "), "{table}");
    let read = |name: &str| user.ok(&format!("execctl run $(execctl create --snapshot {name}) cat f"));
    assert_eq!([read(short), read("later --retain 1h")], ["old\n", "new\n"]);
    user.fails("execctl push later", 1, "needs a name in the registry");

    user.ok(&format!(
        "execctl save {short} -o old.tar; execctl snapshots -d {short}; execctl snapshots -d later"
    ));
    assert_eq!(user.ok("execctl snapshots -q"), "");
    user.fails("execctl create --snapshot later", 1, "no snapshot");
    assert_eq!(user.ok("execctl load old.tar"), id);
    assert_eq!(user.json("execctl snapshots --json")["snapshots"][0]["id"], id.trim());
}
