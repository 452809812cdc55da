//! A session outlives the threads that helped to start it.

use std::fs;

use crate::support::{Daemon, eventually};

#[test]
fn a_session_works_after_the_daemons_spare_threads_have_retired() {
    let daemon = Daemon::builder().env("TOKIO_WORKER_THREADS", "2").args(["--pool-size=0"]).start();
    let (session, _) = daemon.session("");
    let runtime_threads = || {
        let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
        let names = threads.flat_map(|thread| fs::read_to_string(thread.path().join("comm")));
        names.filter(|name| name.starts_with("tokio")).count()
    };
    assert!(runtime_threads() > 2);
    eventually("only the workers are left", || runtime_threads() == 2);
    assert_eq!(session.ok("echo ok"), "ok\n");
}
