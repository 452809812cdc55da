//! What a session can and cannot reach, observed from inside.

use serde_json::json;

use super::container::allowing;
use crate::support::{Daemon, UNPRIVILEGED, each_identity, host};

/// As `each_identity`, with the two profiles that have a private `/tmp`.
fn each_identity_and_profile(test: impl Fn(&Daemon, &str, &str)) {
    for (unprivileged, uid_modes) in [(false, &["setpriv", "userns"][..]), (true, &["setpriv"])] {
        let daemon = allowing().unprivileged(unprivileged).start();
        for (uid_mode, profile) in uid_modes.iter().flat_map(|mode| [(mode, "strict"), (mode, "container")]) {
            eprintln!("unprivileged: {unprivileged}, uid_mode: {uid_mode}, profile: {profile}");
            test(&daemon, uid_mode, profile);
        }
    }
}

#[test]
fn sessions_share_no_process_scratch_directory_or_layer() {
    each_identity_and_profile(|daemon, uid_mode, profile| {
        let body = json!({ "workspace": { "path": daemon.workspace("") }, "uid_mode": uid_mode, "profile": profile });
        let (first, second) = (daemon.create(body.clone()), daemon.create(body));
        first.ok("touch mine /tmp/mine /var/tmp/mine /dev/shm/mine ~/mine; sleep 300 &");
        assert_eq!(second.ok("ps -eo comm=; hostname; echo $$"), "execd-init\nbash\nps\nsandbox\n2\n");
        assert_eq!(second.ok("find . /tmp /var/tmp /dev/shm ~ -name mine"), "");
        let namespaces = "readlink /proc/self/ns/{pid,mnt,ipc,uts}";
        let (ours, hosts) =
            (second.ok(namespaces), host(&daemon.path(""), namespaces) + &first.ok(namespaces));
        assert!(ours.lines().all(|namespace| !hosts.contains(namespace)));
    });
}

#[test]
fn each_mode_treats_writes_its_own_way_even_under_tmp() {
    for unprivileged in [false, true] {
        // The daemon gets a /tmp of its own, with its state directory inside.
        let prelude = "here=own/${PWD##*/}; mkdir -p $here; chmod 1777 own; mount --bind . $here; mount --rbind own /tmp; cd {dir}";
        let daemon = allowing().prelude(prelude).unprivileged(unprivileged).start();
        let under_tmp = daemon.workspace("");
        for (path, on_host) in
            [(under_tmp.as_path(), under_tmp.clone()), ("/tmp".as_ref(), daemon.path("own"))]
        {
            for profile in ["strict", "balanced", "container"] {
                for (mode, writable, lands) in
                    [("ro", false, false), ("overlay", true, false), ("rw", true, true)]
                {
                    let reply = daemon.try_create(
                        json!({ "workspace": { "path": path, "mode": mode }, "profile": profile }),
                    );
                    if unprivileged && mode == "overlay" && path == "/tmp" {
                        reply.assert_error(500, "RUNTIME_ERROR", "is mounted inside it");
                        continue;
                    }
                    let (session, name) = (daemon.attach(reply.json(201)), format!("{mode}-{profile}"));
                    assert_eq!(session.ok("pwd"), format!("{}\n", path.display()));
                    assert_eq!(session.run(&format!("touch {name}")).exit_code() == 0, writable, "{name}");
                    assert_eq!(on_host.join(&name).exists(), lands, "{name}");
                    assert_eq!(
                        session
                            .run(&format!("ls -A {} 2>/dev/null", daemon.path("state").display()))
                            .stdout(),
                        ""
                    );
                }
            }
        }
    }
}

#[test]
fn balanced_shares_tmp() {
    let daemon = Daemon::start();
    let session =
        daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "profile": "balanced" }));
    session.ok("touch ../shared private");
    assert_eq!(host(&daemon.path(""), "find . -name shared -o -name private -path './w*'"), "./shared\n");
}

#[test]
fn the_daemons_files_are_hidden_under_every_name() {
    let prelude =
        "echo 'access_token: from-file' >execd.yaml; mkdir alias mnt state; mount --bind state alias";
    let mut daemon = allowing()
        .prelude(prelude)
        .args(["--config", "{dir}/execd.yaml", "--allowed-writable", "{dir}"])
        .start();
    daemon.token = Some("from-file".into());
    let other = daemon.session("").0;
    other.ok("touch theirs");
    let top = daemon.path("");
    let bodies = ["rw", "ro", "overlay"].map(|mode| json!({ "workspace": { "path": top, "mode": mode } }));
    let bound = json!({ "workspace": { "path": daemon.workspace("") }, "binds": [{ "source": top, "dest": "/tmp/bound" }] });
    let balanced = json!({ "workspace": { "path": daemon.workspace("") }, "profile": "balanced" });
    let in_container = |mut body: serde_json::Value| {
        body["profile"] = json!("container");
        body
    };
    let bodies = bodies.into_iter().chain([bound]).flat_map(|body| [body.clone(), in_container(body)]);
    for body in bodies.chain([balanced]) {
        let search = format!(
            "cd /tmp/bound 2>/dev/null || cd {}; ls execd.yaml; cat execd.yaml; find . -name theirs",
            top.display()
        );
        assert_eq!(daemon.create(body.clone()).ok(&search), "execd.yaml\n", "{body}");
    }
    daemon.try_create(json!({ "workspace": { "path": daemon.path("alias/sessions") } })).assert_error(
        400,
        "RUNTIME_ERROR",
        "daemon's own",
    );
}

#[test]
fn root_inside_cannot_change_the_host_or_reach_init() {
    each_identity(|daemon, uid_mode| {
        let session =
            daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "uid_mode": uid_mode }));
        // Each is harmless even if it were allowed.
        let attempts = [
            "mount -o remount,rw /",
            ": >>/proc/sys/kernel/hostname",
            "chmod 666 /dev/null",
            "mknod /tmp/null c 1 3",
            "unshare -U true",
            "chroot / true",
            "ls /proc/1/fd/0",
            "ls /proc/1/root/",
            "head -c 0 /proc/1/mem",
            "prlimit --pid 1 --core=0",
        ];
        let refusals =
            ["permission denied", "not permitted", "read-only", "write-protected", "must be superuser"];
        for attempt in attempts {
            let output = session.fails(attempt).to_lowercase();
            assert!(
                refusals.iter().any(|refusal| output.contains(refusal)),
                "`{attempt}` printed {output:?}"
            );
        }
        session.fails("test -w /usr");
        session.fails("test -w /proc/sysrq-trigger");
        session.run("for signal in KILL STOP TERM CHLD; do kill -$signal 1; done");
        let capabilities = if daemon.is_root() { "000000000000001b" } else { "0000000000000000" };
        let status =
            session.ok("awk '/^(CapEff|CapBnd|NoNewPrivs|Seccomp):/ { print $2 }' /proc/self/status | xargs");
        assert_eq!(status, format!("{capabilities} {capabilities} 1 2\n"));
    });
}

/// Prints the errno of each raw system call: ptrace, fsopen, clone for a user namespace with
/// flags that can never succeed, clone3, and getpid by its x32 number.
#[cfg(target_arch = "x86_64")]
const SYSTEM_CALLS: &str = "python3 -c 'import ctypes
libc = ctypes.CDLL(None, use_errno=True)
for call in [(101, -1), (430, 0), (56, 0x10000200), (435, 0), (0x40000027, 0)]:
    libc.syscall(*call, 0, 0, 0); print(ctypes.get_errno(), end=\" \")'";

#[test]
#[cfg(target_arch = "x86_64")]
fn the_deny_list_covers_the_other_ways_in() {
    assert_eq!(Daemon::start().session("").0.ok(SYSTEM_CALLS), "13 13 13 38 13 ");
}

#[test]
fn io_uring_looks_missing_and_perf_events_and_the_newest_mount_call_are_denied() {
    // These arguments are invalid, so an allowed call gives another errno.
    let io_uring_setup = 425;
    let perf_event_open = if cfg!(target_arch = "x86_64") { 298 } else { 241 };
    let open_tree_attr = 467;
    let calls = [io_uring_setup, io_uring_setup + 1, io_uring_setup + 2, perf_event_open, open_tree_attr];
    let code = format!(
        "python3 -c 'import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for call in {calls:?}:
    libc.syscall(call, -1, 0, 0, 0, -1, 0); print(errno.errorcode[ctypes.get_errno()], end=\" \")'"
    );
    assert_eq!(Daemon::start().session("").0.ok(&code), "ENOSYS ENOSYS ENOSYS EACCES EACCES ");
}

#[test]
fn a_custom_deny_list_and_profile_apply() {
    let builder = allowing().args([
        "--seccomp-deny",
        "mkdir,mkdirat,no_such_call",
        "--seccomp-profile",
        "{dir}/filter",
    ]);
    // It loads the call's number, fails `symlinkat` with EDOM, and allows the rest.
    let symlinkat = if cfg!(target_arch = "x86_64") { 266 } else { 36 };
    let program: [(u16, u8, u8, u32); 4] = [
        (0x20, 0, 0, 0),
        (0x15, 0, 1, symlinkat),
        (0x06, 0, 0, 0x5_0000 | rustix::io::Errno::DOM.raw_os_error().cast_unsigned()),
        (0x06, 0, 0, 0x7fff_0000),
    ];
    let bytes = program
        .map(|(code, yes, no, value)| [&code.to_ne_bytes()[..], &[yes, no], &value.to_ne_bytes()].concat());
    std::fs::write(builder.path("filter"), bytes.concat()).unwrap();
    let daemon = builder.start();
    let (session, _) = daemon.session("");
    assert!(session.fails("mkdir d").contains("Permission denied"));
    assert!(session.fails("ln -s a b").contains("out of domain"));
    session.ok("setarch -R true");
    let container =
        daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "profile": "container" }));
    assert!(container.fails("mkdir d").contains("not permitted"));
    assert!(container.fails("ln -s a b").contains("out of domain"));
    let hash = daemon.get("/v1/isolated/capabilities").json(200)["seccomp_profile_sha256"].clone();
    assert_eq!(hash, host(&daemon.path(""), "sha256sum filter")[..64]);
}

#[test]
fn variables_pass_as_asked_and_secrets_do_not() {
    let builder = allowing().env("EXECD_ACCESS_TOKEN", "hunter2").env("JUPYTER_TOKEN", "hunter3");
    let daemon = builder.env("X_PLAIN", "1").env("X_OTHER", "1").env("X_api_key", "hunter4").start();
    let workspace = json!({ "path": daemon.workspace("") });
    let cases = [
        (json!({ "workspace": workspace }), "X_OTHER X_PLAIN"),
        (json!({ "workspace": workspace, "profile": "balanced" }), "X_OTHER X_PLAIN"),
        (json!({ "isolation": { "workspace": workspace, "profile": "container" } }), "X_OTHER X_PLAIN"),
        (
            json!({ "workspace": workspace, "profile": "container", "env_passthrough": { "mode": "deny", "keys": ["X_OTHER"] } }),
            "X_PLAIN",
        ),
        (
            json!({ "isolation": { "workspace": workspace, "profile": "balanced" } }),
            "X_OTHER X_PLAIN X_api_key",
        ),
        (
            json!({ "workspace": workspace, "env_passthrough": { "mode": "deny", "keys": ["X_OTHER"] } }),
            "X_PLAIN",
        ),
        (
            json!({ "workspace": workspace, "profile": "balanced", "env_passthrough": { "mode": "deny", "keys": ["X_OTHER"] } }),
            "X_PLAIN X_api_key",
        ),
        (
            json!({ "workspace": workspace, "env_passthrough": { "mode": "allow", "keys": ["X_api_key", "EXECD_ACCESS_TOKEN"] } }),
            "X_api_key",
        ),
        (json!({ "workspace": workspace, "env_passthrough": { "mode": "allow" } }), ""),
    ];
    for (body, expected) in cases {
        let names = daemon
            .create(body.clone())
            .ok("compgen -e | grep -E '^(X_|EXECD|JUPYTER)' | LC_ALL=C sort | xargs");
        assert_eq!(names.trim(), expected, "{body}");
    }
    let session = daemon.create(json!({ "workspace": workspace }));
    let everything = session.run("cat /proc/*/environ /proc/*/cmdline").stdout();
    assert!(everything.contains("X_PLAIN=1") && !everything.contains("hunter"));
    assert_eq!(
        session.start(json!({ "code": "echo $X_PLAIN", "envs": { "X_PLAIN": "2" } })).finish().stdout(),
        "2\n"
    );
}

#[test]
fn a_private_network_has_only_its_own_loopback() {
    each_identity_and_profile(|daemon, uid_mode, profile| {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = format!(": </dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
        let create = |share_net| {
            daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "uid_mode": uid_mode, "profile": profile, "share_net": share_net }))
        };
        create(true).ok(&connect);
        assert!(create(false).fails(&connect).contains("Connection refused"));
    });
}

#[test]
fn setpriv_ids_are_real_and_userns_ids_are_mapped() {
    let daemon = Daemon::start();
    for (uid_mode, owner_on_host) in [("setpriv", "1234:5678\n"), ("userns", "0:0\n")] {
        let path = daemon.workspace("chmod 777 .");
        let session = daemon
            .create(json!({ "workspace": { "path": path }, "uid": 1234, "gid": 5678, "uid_mode": uid_mode }));
        assert_eq!(
            session.ok("touch f; id -u; id -G; stat -c %u:%g f; grep -c 'CapEff:.0*$' /proc/self/status"),
            "1234\n5678\n1234:5678\n1\n"
        );
        session.commit();
        assert_eq!(host(&path, "stat -c %u:%g f"), owner_on_host);
    }
    let stranger =
        daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "uid": UNPRIVILEGED }));
    assert_eq!(stranger.ok("id -g"), format!("{UNPRIVILEGED}\n"));
    assert!(stranger.fails("touch f").contains("Permission denied"));
}

#[test]
fn binds_are_live_and_confined_to_the_allowlist() {
    for unprivileged in [false, true] {
        let daemon = Daemon::builder()
            .args(["--allowed-writable", "{dir}/allowed"])
            .unprivileged(unprivileged)
            .start();
        let (workspace, allowed) = (json!({ "path": daemon.workspace("mkdir in") }), daemon.path("allowed"));
        std::fs::rename(daemon.workspace("mkdir out data; echo 1 >data/f; ln -s /etc escape"), &allowed)
            .unwrap();
        let inside = format!("{}/in", workspace["path"].as_str().unwrap());
        let binds = json!([{ "source": allowed.join("data"), "dest": inside, "readonly": true }, { "source": allowed.join("data/f"), "dest": "/tmp/f" }]);
        let session = daemon.create(
            json!({ "workspace": workspace, "extra_writable": [allowed.join("out")], "binds": binds }),
        );
        assert_eq!(
            session.ok(&format!("echo 2 >>/tmp/f; cp in/f {}/out; cat in/f", allowed.display())),
            "1\n2\n"
        );
        session.fails("touch in/new");
        assert_eq!(host(&allowed, "cat out/f"), "1\n2\n");

        let refused = [
            (
                json!({ "source": allowed.join("escape") }),
                "leads to \"/etc\", which is outside allowed_writable",
            ),
            (json!({ "source": "/etc", "readonly": true }), "outside allowed_writable"),
            (json!({ "source": daemon.path("allowed-not") }), "outside allowed_writable"),
            (json!({ "source": allowed.join("../home") }), "without `..`"),
            (json!({ "source": allowed.join("missing") }), "No such file"),
            (json!({ "source": allowed, "dest": "/no/such" }), "must exist"),
            (json!({ "source": allowed, "dest": "/proc/sys" }), "the sandbox needs"),
            (json!({ "source": allowed, "dest": "/tmp" }), "overlaps"),
        ];
        for (bind, cause) in refused {
            let body = json!({ "workspace": { "path": daemon.path("new") }, "binds": [bind] });
            daemon.try_create(body).assert_error(400, "RUNTIME_ERROR", cause);
        }
        assert!(!daemon.path("new").exists());
    }
}

#[test]
fn workspaces_are_confined_to_their_allowlist() {
    let daemon = Daemon::builder().args(["--allowed-workspaces", "{dir}/allowed"]).start();
    host(&daemon.path(""), "mkdir -p allowed/real; ln -s ../home allowed/escape; ln -s allowed/real link");
    for name in ["home", "allowed/escape", "allowed/escape/new"] {
        daemon.try_create(json!({ "workspace": { "path": daemon.path(name) } })).assert_error(
            400,
            "RUNTIME_ERROR",
            "allowed_workspaces",
        );
    }
    daemon.session_on(&daemon.path("link")).ok(&format!("touch {}/f; ls f", daemon.path("link").display()));
    daemon.session_on(&daemon.path("allowed/a,b:c\\ \"d/new")).ok("touch f");
    assert_eq!(host(&daemon.path("allowed"), "stat -c %a a,*/new"), "755\n");
}

#[test]
fn the_root_directory_can_be_an_overlay() {
    let daemon = Daemon::start();
    let (name, inner) = (format!("/usr/execd-test-{}", daemon.pid()), daemon.workspace(""));
    let session = daemon.create(json!({ "overlays": [{ "path": "/" }, { "path": inner, "mode": "rw" }] }));
    assert_eq!(
        session.ok(&format!("touch {name} here /tmp/x ~/y; echo $$; ls /proc/1/comm /dev/null | wc -l")),
        "2\n2\n"
    );
    assert_eq!(session.diff_names(), ["usr/", &name[1..]]);
    assert!(inner.join("here").exists() && !std::path::Path::new(&name).exists());
}

#[test]
fn ordinary_tools_work() {
    let prelude = "mount -t tmpfs t /run; mkdir -p /run/resolve etc work; echo 'nameserver 127.0.0.1' >/run/resolve/stub; touch /run/other
        mount -t overlay o -o lowerdir=/etc,upperdir=etc,workdir=work /etc; ln -sf ../run/resolve/stub /etc/resolv.conf; echo kept >home/.profile";
    let daemon = Daemon::builder().prelude(&format!("{prelude}; trap '' INT HUP; ulimit -Sn 1024")).start();
    for uid in [0, UNPRIVILEGED] {
        let path = daemon.workspace(&format!("git init -q; chown -R {uid}:{uid} ."));
        let session = daemon.create(json!({ "workspace": { "path": path }, "uid": uid }));
        session.ok("mkdir -p ~/.cache/x && touch /var/tmp/y /dev/shm/z && mktemp && git status && touch x && echo e >/dev/stderr");
        session.ok("python3 -c 'import multiprocessing, pty; multiprocessing.Lock(); pty.openpty()'; diff <(echo) <(echo)");
        assert_eq!(
            session.ok("cat /etc/resolv.conf; ls /run | xargs; echo $LANG; ulimit -n"),
            "nameserver 127.0.0.1\nexecd lock resolve\nC.UTF-8\n1024\n"
        );
        assert_eq!(session.ok("grep -cE '^Sig(Ign|Blk):.0{16}' /proc/self/status"), "2\n");
        assert_eq!(
            session.diff_names().iter().filter(|name| !name.starts_with(".git/")).collect::<Vec<_>>(),
            ["x"]
        );
        assert_eq!(session.run("cat ~/.profile 2>/dev/null").stdout(), if uid == 0 { "kept\n" } else { "" });
    }
    assert_eq!(host(&daemon.path("home"), "ls -A"), ".profile\n");
}
