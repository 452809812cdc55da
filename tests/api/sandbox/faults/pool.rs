//! The pool at its default size. Other tests use a size of 1, which starts faster.

use std::collections::HashSet;

use crate::support::{Daemon, eventually, host};

#[test]
fn a_pool_of_the_default_size_hands_out_each_sandbox_once_and_none_that_is_stale() {
    // An empty variable counts as unset.
    let daemon = Daemon::builder().env("EXECD_POOL_SIZE", "").start();
    let namespace =
        |pid: &i32| Some(std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok()?.to_str()?.to_owned());
    let shells = || daemon.descendants_named("bash");
    eventually("four sandboxes wait", || shells().len() == 4);
    let warm: HashSet<_> = shells().iter().filter_map(namespace).collect();

    let workspace = daemon.workspace("echo old >a");
    let burst = |expected: &str| {
        let visit = || {
            let session = daemon.session_on(&workspace);
            assert_eq!(session.ok("cat a; ls /tmp/mine mine 2>/dev/null; touch mine /tmp/mine"), expected);
            let own = session.ok("readlink /proc/self/ns/pid").trim().to_owned();
            (session, own)
        };
        let (sessions, used): (Vec<_>, HashSet<_>) = std::thread::scope(|scope| {
            let visits: Vec<_> = (0..6).map(|_| scope.spawn(visit)).collect();
            visits.into_iter().map(|visit| visit.join().unwrap()).unzip()
        });
        assert_eq!(used.len(), 6);
        sessions.iter().for_each(|session| drop(session.delete("").json(200)));
        used
    };
    assert!(burst("old\n").intersection(&warm).count() > 1);

    let is_in_workspace =
        |pid: &&i32| std::fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd == workspace);
    eventually("several sandboxes wait in the workspace", || {
        shells().iter().filter(is_in_workspace).count() > 1
    });
    host(&workspace, "mv $PWD $PWD.old; mkdir $PWD; echo new >$PWD/a");
    burst("new\n");
}
