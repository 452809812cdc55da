//! The two isolators, and the fork server that both start from. The whole suite runs on each.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::{Daemon, assert_same, eventually, host};

/// All that a workload can tell of its confinement, given the daemon's own namespaces as `$HOST`.
const PORTRAIT: &str = r#"
    sed -E 's/^([0-9]+ ){2}[0-9:]+ //; s/(lower|upper|work)dir=[^,]*/\1dir/g' /proc/self/mountinfo | sort
    for ns in /proc/self/ns/*; do [[ $HOST == *$(readlink $ns)* ]] && echo shared $ns || echo own $ns; done
    grep -E '^(Cap|Seccomp|NoNewPrivs|Sig(Blk|Ign)|Umask|Groups|[UG]id|NS(sid|pgid))' /proc/self/status
    grep -E '^(Cap(Prm|Eff|Amb)|NoNewPrivs|SigCgt)' /proc/1/status
    cat /proc/self/{uid_map,gid_map,limits} /proc/sys/kernel/hostname /proc/net/if_inet6
    env | grep -v ^HOST= | sort; ps -eo pid=,comm=; ls /proc/$$/fd; stat -c '%N %a %t:%T' /dev/*
    perl -e 'for $n (split " ", $ENV{CALLS}) { syscall($n, 0, 0, 0, 0, 0, 0); print "$n: $!\n" }'"#;

#[test]
fn both_isolators_look_the_same_from_inside() {
    use syscalls::Sysno::*;
    let calls = [
        mount,
        umount2,
        pivot_root,
        ptrace,
        bpf,
        keyctl,
        setns,
        unshare,
        fsopen,
        open_tree,
        clone3,
        sethostname,
    ];
    let calls = calls.map(|call| call.id().to_string()).join(" ");
    let namespaces =
        std::fs::read_dir("/proc/self/ns").unwrap().map(|entry| entry.unwrap().path().read_link().unwrap());
    let envs = json!({ "CALLS": calls, "HOST": format!("{:?}", namespaces.collect::<Vec<_>>()) });
    for unprivileged in [false, true] {
        let builder = Daemon::builder().unprivileged(unprivileged);
        let kinds = [
            json!({}),
            json!({ "share_net": false, "profile": "balanced" }),
            json!({ "uid": 1000, "uid_mode": if unprivileged { "userns" } else { "setpriv" } }),
        ];
        let mut workspace = None;
        let [bwrap, native] = ["bwrap", "native"].map(|isolator| {
            let daemon = builder.clone().args(["--isolator", isolator]).start();
            assert_eq!(daemon.get("/v1/isolated/capabilities").json(200)["isolator"], isolator);
            let path = workspace.get_or_insert_with(|| daemon.workspace(""));
            kinds.clone().map(|mut body| {
                body["workspace"] = json!({ "path": path });
                daemon.create(body).start(json!({ "code": PORTRAIT, "envs": envs })).finish().stdout()
            })
        });
        for (ours, theirs) in native.iter().zip(&bwrap) {
            assert!(
                ours.contains("own /proc/self/ns/pid\n") && ours.contains(": Permission denied\n"),
                "{ours}"
            );
            assert_same(ours, theirs, "the isolators differ");
        }
    }
}

#[test]
fn auto_takes_the_native_isolator_where_there_is_no_bubblewrap() {
    for (path, expected) in [("bwrap", "bwrap"), ("no-such-bwrap", "native")] {
        let daemon = Daemon::builder().args(["--isolator", "auto", "--bwrap-path", path]).start();
        assert_eq!(daemon.get("/v1/isolated/capabilities").json(200)["isolator"], expected);
        daemon.session("").0.ok("touch a");
    }
}

#[test]
fn auto_gives_up_a_bubblewrap_that_starts_no_session() {
    // As AppArmor's profile for bubblewrap does, this leaves init no capabilities.
    let prelude =
        r#"printf '#!/bin/sh\nexec %s --cap-drop ALL "$@"' $(command -v bwrap) >confined; chmod +x confined"#;
    let start = |isolator| {
        Daemon::builder()
            .prelude(prelude)
            .args(["--isolator", isolator, "--bwrap-path", "{dir}/confined"])
            .start()
    };
    let found = start("bwrap").get("/v1/isolated/capabilities").json(200);
    assert!(found["available"] == false && found["isolator"] == "bwrap", "{found}");
    let daemon = start("auto");
    assert_eq!(daemon.get("/v1/isolated/capabilities").json(200)["isolator"], "native");
    let (session, workspace) = daemon.session("");
    session.ok("touch a");
    session.commit();
    assert!(workspace.join("a").exists());
}

#[test]
fn a_fork_server_that_dies_or_stops_is_replaced() {
    let daemon = Daemon::builder().env("EXECD_POOL_SIZE", "0").env("TOKIO_WORKER_THREADS", "2").start();
    let (older, _) = daemon.session("");
    for signal in [Signal::KILL, Signal::STOP] {
        let [server] = daemon.descendants_named("execd-forks")[..] else { panic!("there is not one server") };
        kill_process(Pid::from_raw(server).unwrap(), signal).unwrap();
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| daemon.session("").0.ok("true"));
            }
        });
        eventually("the old server is reaped", || !daemon.descendants().contains(&server));
        older.ok("true");
    }
}

#[test]
fn on_many_cores_a_busy_fork_server_holds_up_no_other_create() {
    let daemon = Daemon::builder().env("EXECD_POOL_SIZE", "0").env("TOKIO_WORKER_THREADS", "16").start();
    let first = daemon.descendants_named("execd-forks")[0];
    kill_process(Pid::from_raw(first).unwrap(), Signal::STOP).unwrap();
    std::thread::scope(|scope| {
        let creates = [(); 2].map(|()| scope.spawn(|| daemon.session("").0.ok("true")));
        // A server that does not answer is killed before any other takes its place.
        eventually("a second server runs beside the first", || {
            let servers = daemon.descendants_named("execd-forks");
            servers.len() == 2 && servers.contains(&first)
        });
        eventually("a create is served", || creates.iter().any(|create| create.is_finished()));
        let _ = kill_process(Pid::from_raw(first).unwrap(), Signal::CONT);
    });
}

#[test]
fn init_is_the_small_program_only_if_that_is_of_this_build_and_as_protected_as_the_daemon() {
    let replace = "cp execd-init copy; mv copy execd-init";
    let cases = [
        (String::new(), "execd-init"),
        ("rm execd-init".into(), "execd"),
        ("rm execd-init; cp /bin/true execd-init".into(), "execd"),
        ("rm execd-init; mkfifo execd-init".into(), "execd"),
        (format!("{replace}; chown 1000 execd-init"), "execd"),
        (format!("{replace}; chmod o+w execd-init"), "execd"),
    ];
    for (change, expected) in cases {
        let builder = Daemon::builder().env("EXECD_POOL_SIZE", "0");
        host(&builder.path(""), &change);
        let daemon = builder.start();
        daemon.session("").0.ok("true");
        let size = |path: std::path::PathBuf| path.metadata().map(|meta| meta.len()).ok();
        let inits = daemon.descendants_named("execd-init").into_iter();
        let running = inits.filter_map(|init| size(format!("/proc/{init}/exe").into())).next_back();
        assert_eq!(running, size(daemon.path(expected)), "{change}");
        assert_eq!(daemon.log().contains("no execd-init of this build"), expected == "execd", "{change}");
    }
}

#[test]
fn init_loads_no_library_and_its_addresses_are_random() {
    let [first, second] = [(); 2].map(|()| {
        let daemon = Daemon::builder().env("EXECD_POOL_SIZE", "0").start();
        daemon.session("").0.ok("true");
        let inits = daemon.descendants_named("execd-init").into_iter();
        let mut maps = inits.flat_map(|init| std::fs::read_to_string(format!("/proc/{init}/maps")));
        maps.rfind(|maps| !maps.is_empty()).unwrap()
    });
    assert!(!first.contains(".so"), "THIS TEST NEEDS THE C LIBRARY'S STATIC ARCHIVES: {first}");
    let program =
        |maps: &str| maps.lines().find(|line| line.contains("execd-init")).unwrap()[..12].to_owned();
    assert_ne!(program(&first), program(&second));
}
