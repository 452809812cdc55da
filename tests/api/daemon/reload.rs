//! A running daemon follows its configuration files.

use std::fs;
use std::io::Write;

use serde_json::json;
use syscalls::Sysno;

use crate::support::{Builder, Daemon, FILE_SERVER, eventually, host, refusing};

const RELOADED: &str = "settings reloaded";
const REFUSED: &str = "keeping the old settings";

/// A daemon whose YAML file is `conf/execd.yaml`, in a directory that is hidden whole.
fn configured(text: &str) -> Builder {
    let builder = Daemon::builder().env("EXECD_POOL_SIZE", "").args(["--config={dir}/conf"]);
    fs::create_dir(builder.path("conf")).unwrap();
    fs::write(builder.path("conf/execd.yaml"), format!("pool_size: 0\n{text}")).unwrap();
    builder
}

/// Makes a change, and returns what the daemon logs up to `expected`.
#[track_caller]
fn after(daemon: &Daemon, expected: &str, change: impl FnOnce()) -> String {
    let known = daemon.log().len();
    change();
    eventually(expected, || daemon.log()[known..].contains(expected));
    daemon.log().split_off(known)
}

/// Saves as an editor does.
#[track_caller]
fn save(daemon: &Daemon, text: &str, expected: &str) -> String {
    after(daemon, expected, || {
        fs::write(daemon.path("conf/draft"), text).unwrap();
        fs::rename(daemon.path("conf/draft"), daemon.path("conf/execd.yaml")).unwrap();
    })
}

fn accepts(daemon: &Daemon, token: &str) -> bool {
    daemon.request("GET", "/ping", &[("X-EXECD-ACCESS-TOKEN", token)], b"").status == 200
}

/// What the kubelet does to publish `$T`.
const CONFIG_MAP: &str = "mkdir -p conf/..$T; cd conf; echo \"access_token: $T\" >..$T/execd.yaml
    old=$(readlink ..data || :); ln -s ..$T ..new; mv -T ..new ..data
    [ -L execd.yaml ] || ln -s ..data/execd.yaml; rm -rf $old";

#[test]
fn every_way_of_saving_is_noticed_again_and_again() {
    for way in [
        "mkdir -p conf; echo \"access_token: $T\" >conf/execd.yaml",
        "mkdir -p conf; echo \"access_token: $T\" >draft; mv draft conf/execd.yaml",
        "mkdir -p conf; rm -f conf/execd.yaml; echo \"access_token: $T\" >conf/execd.yaml",
        "mkdir -p conf far; echo \"access_token: $T\" >far/f; ln -s ../far/f conf/execd.yaml 2>/dev/null || :",
        "mkdir $T; echo \"access_token: $T\" >$T/execd.yaml; ln -s $T link; mv -T link conf",
        "mkdir new; echo \"access_token: $T\" >new/execd.yaml; [ ! -d conf ] || mv conf $T; mv new conf",
        CONFIG_MAP,
    ] {
        let builder = Daemon::builder().args(["--config=conf/execd.yaml", "--pool-size=0"]);
        let directory = builder.path("");
        let publish = |token| drop(host(&directory, &format!("T={token}; {way}")));
        publish("one");
        let daemon = builder.start();
        for (old, new) in [("one", "two"), ("two", "three")] {
            after(&daemon, "changed=\"access_token\"", || publish(new));
            assert!(accepts(&daemon, new) && !accepts(&daemon, old), "{way}");
        }
    }
}

#[test]
fn a_file_mounted_into_a_container_is_noticed() {
    let builder = configured("").prelude("echo '#' >outside; mount --bind outside conf/execd.yaml");
    let daemon = builder.start();
    after(&daemon, RELOADED, || fs::write(daemon.path("outside"), "access_token: new").unwrap());
    assert!(accepts(&daemon, "new") && !accepts(&daemon, "old"));
}

#[test]
fn a_bad_file_changes_nothing() {
    let daemon = configured("access_token: old\n").start();
    for (text, cause) in [
        ("access_token: new\nmax_sesions: 1\n", "execd.yaml, line 2: unknown field `max_sesions`"),
        ("access_token: new\nsession_cpus: -1\n", "line 2: session_cpus"),
        ("access_token: [new\n", "line "),
        ("", "is empty or missing"),
    ] {
        let log = save(&daemon, text, REFUSED);
        assert!(log.contains(cause) && accepts(&daemon, "old") && !accepts(&daemon, "new"), "{log}");
    }
    after(&daemon, "No such file", || fs::remove_file(daemon.path("conf/execd.yaml")).unwrap());
    save(&daemon, "access_token: new\n", RELOADED);
    let metrics =
        daemon.request("GET", "/metrics/prometheus", &[("Authorization", "Bearer new")], b"").text();
    assert!(metrics.contains("execd_config_reloads_total{result=\"error\"} 5\n"), "{metrics}");
}

#[test]
fn half_a_file_is_not_applied() {
    let builder = configured("max_sessions: 1\n").args(["--isolation-config={dir}/other.toml"]);
    let daemon = builder.start();
    let log = after(&daemon, RELOADED, || {
        let mut file = fs::File::create(daemon.path("conf/execd.yaml")).unwrap();
        file.write_all(b"pool_size: 0\nretain: 5\n").unwrap();
        // Longer than the daemon waits after an editor's last step.
        std::thread::sleep(std::time::Duration::from_millis(300));
        file.write_all(b"max_sessions: 1\n").unwrap();
    });
    assert!(log.contains("changed=\"retain\"") && !log.contains("max_sessions"), "{log}");

    // The TOML file may come later, but losing it must not bring the defaults back.
    after(&daemon, RELOADED, || fs::write(daemon.path("other.toml"), "allowed_writable = []").unwrap());
    after(&daemon, REFUSED, || fs::remove_file(daemon.path("other.toml")).unwrap());
    assert_eq!(
        daemon.get("/v1/isolated/capabilities").json(200)["allowed_extra_writable_prefixes"],
        json!([])
    );
}

#[test]
fn what_cannot_be_applied_is_named_and_the_rest_is_applied() {
    let daemon = configured("access_token: old\n").args(["--max-commands=5"]).start();
    let log = save(&daemon, "pool_size: 0\nhardening: true\nmax_commands: 1\nlog_level: debug\n", RELOADED);
    assert!(log.contains("need a restart keys=\"access_token,hardening\""), "{log}");
    assert!(log.contains("overrides these changes keys=\"max_commands\""), "{log}");
    after(&daemon, "path=\"/ping\"", || assert!(accepts(&daemon, "old") && !accepts(&daemon, "")));

    save(&daemon, "pool_size: 0\naccess_token: old\n", RELOADED);
    assert!(accepts(&daemon, "old"));
    let known = daemon.log().len();
    save(&daemon, "pool_size: 0\naccess_token: new\n", RELOADED);
    assert!(!daemon.log()[known..].contains("DEBUG"));
}

#[test]
fn limits_and_allowlists_bind_new_work_and_end_nothing() {
    let daemon = configured("max_sessions: 1\n").start();
    let (first, path) = daemon.session("");
    let create = || daemon.try_create(json!({ "workspace": { "path": path } }));
    assert!(create().text().contains("max_sessions (1)"));
    save(&daemon, "pool_size: 0\nmax_sessions: 2\n", RELOADED);
    let second = daemon.session_on(&path);

    save(&daemon, "pool_size: 0\nmax_sessions: 1\nmax_shell_sessions: 0\n", RELOADED);
    assert!(daemon.post("/session", json!({})).text().contains("max_shell_sessions (0)"));
    assert_eq!(second.ok("echo alive"), "alive\n");
    second.delete("").json(200);
    assert!(create().text().contains("max_sessions (1)"));

    save(&daemon, "pool_size: 0\nallowed_workspaces: [/nowhere]\n", RELOADED);
    assert!(create().text().contains("outside allowed_workspaces"));
    assert_eq!(first.ok("echo alive"), "alive\n");
}

#[test]
fn the_pool_is_rebuilt_under_the_new_settings() {
    let daemon = configured("").start();
    let is_shell =
        |pid: &i32| fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| path.ends_with("bash"));
    let shells = || daemon.descendants().into_iter().filter(is_shell).collect::<Vec<_>>();
    save(&daemon, "pool_size: 2\nscratch_max_bytes: 4MiB\n", RELOADED);
    eventually("two sandboxes wait", || shells().len() == 2);
    let old = shells();
    save(&daemon, "pool_size: 1\nscratch_max_bytes: 4MiB\n", RELOADED);
    eventually("one new sandbox waits", || matches!(shells()[..], [pid] if !old.contains(&pid)));

    // Each create comes right after a reload, with the pool stocked or in the middle of a refill.
    let workspace = daemon.workspace("");
    for mebibytes in [5, 6, 7] {
        save(&daemon, &format!("pool_size: 2\nscratch_max_bytes: {mebibytes}MiB\n"), RELOADED);
        for _ in 0..3 {
            let session = daemon.session_on(&workspace);
            assert_eq!(session.ok("df -m --output=size /var/tmp | tail -1").trim(), mebibytes.to_string());
            session.delete("").json(200);
        }
    }
    save(&daemon, "pool_size: 0\n", RELOADED);
    eventually("the pool is empty", || shells().is_empty());
}

#[test]
fn a_running_session_cannot_read_a_rotated_token() {
    let renamed = "mkdir -p conf; echo \"access_token: $T\" >conf/draft; mv conf/draft conf/execd.yaml";
    for (config, way, is_safe) in
        [("conf", renamed, true), ("conf/execd.yaml", CONFIG_MAP, true), ("conf/execd.yaml", renamed, false)]
    {
        let builder = Daemon::builder().args(["--config", config, "--pool-size=0"]);
        let directory = builder.path("");
        host(&directory, &format!("T=first-token; {way}"));
        let mut daemon = builder.start();
        assert_eq!(daemon.log().contains("holds a secret"), !is_safe, "{config}: {way}");
        daemon.token = Some("first-token".into());
        let created = daemon.create(json!({ "workspace": { "path": directory, "mode": "ro" } })).created;
        let search = "grep -Rhs access_token conf || :";
        assert_eq!(daemon.attach(created.clone()).ok(search), "");

        let log = after(&daemon, RELOADED, || drop(host(&directory, &format!("T=second-token; {way}"))));
        daemon.token = Some("second-token".into());
        assert_eq!(log.contains("holds a secret"), !is_safe);
        assert!(!is_safe || daemon.attach(created).ok(search).is_empty());
        assert!(!daemon.log().contains("-token"));
    }
}

#[test]
fn a_file_that_inotify_cannot_watch_is_polled() {
    const EMFILE: u32 = 24;
    let no_instance = refusing(Sysno::inotify_init1, None, EMFILE);
    for (prelude, directory) in [(FILE_SERVER, "share"), (&no_instance, "server")] {
        let builder = Daemon::builder().prelude(prelude).args(["--config", &format!("{{dir}}/{directory}")]);
        host(&builder.path(""), "mkdir server; echo 'access_token: old' >server/execd.yaml");
        let daemon = builder.start();
        host(&daemon.path("server"), "echo 'access_token: new' >draft; mv draft execd.yaml");
        eventually("the new token applies", || accepts(&daemon, "new"));
    }
}

#[test]
fn the_files_are_polled_when_inotify_has_no_instance_left() {
    // The limit belongs to the new user namespace.
    let prelude =
        r#"set -- unshare -Ur sh -ec 'echo 0 >/proc/sys/user/max_inotify_instances; exec "$@"' - "$@""#;
    let daemon = configured("access_token: old").prelude(prelude).start();
    assert!(daemon.log().contains("they are polled"), "{}", daemon.log());
    save(&daemon, "pool_size: 0\naccess_token: new", RELOADED);
    assert!(accepts(&daemon, "new") && !accepts(&daemon, "old"));
}
