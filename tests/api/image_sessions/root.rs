//! What a session takes from its image, and what it never gets from the host.

use serde_json::json;

use super::{BASE, BASE_LAYER, each_daemon, load, on_image};
use crate::files::client::Files;
use crate::support::images::{TestImage, layer};
use crate::support::{Daemon, Session, host};

fn files<'a>(session: &Session<'a>) -> Files<'a> {
    Files { daemon: session.daemon, prefix: session.url.clone(), base: "/".into() }
}

#[test]
fn the_images_variables_directory_and_user_apply_and_the_daemons_do_not() {
    each_daemon(|daemon| {
        let config = json!({ "Env": ["PATH=/bin", "A=b=c"], "WorkingDir": "/srv/app", "User": "user" });
        load(daemon, "app", config, &[BASE]);
        for profile in ["container", "strict"] {
            let session = daemon.create(json!({ "image": "app", "profile": profile }));
            assert_eq!(
                session.ok("echo $PWD $(whoami) $(id -g) $HOME $A $PATH ${FROM_DAEMON-none} ${LANG-none}"),
                "/srv/app user 1000 /home/user b=c /bin none none\n"
            );
            session.ok("touch ~/mine /tmp/mine");
        }
        let session = on_image(daemon, "app");
        assert_eq!(
            (&session.created["image"], &session.created["profile"]),
            (&json!("app"), &json!("container"))
        );
        if daemon.is_root() {
            assert_eq!(session.ok("id -Gn"), "user staff\n");
            session.fails("touch /bin/mine");
        }
        let asked = json!({ "image": "app", "uid": 0, "env_passthrough": { "mode": "allow", "keys": ["FROM_DAEMON"] } });
        assert_eq!(daemon.create(asked).ok("echo $(whoami) $HOME $FROM_DAEMON"), "root /root 1\n");
        let stranger = daemon.create(json!({ "image": "app", "uid": 4242 }));
        assert_eq!(stranger.ok("touch ~/mine; echo $(whoami) $HOME"), "sandbox /home/4242\n");
    });
}

#[test]
fn the_host_is_absent_and_the_supplied_files_are_in_no_diff() {
    each_daemon(|daemon| {
        let linked = "mkdir etc; ln -s ../run/systemd/resolve/stub-resolv.conf etc/resolv.conf";
        load(daemon, "plain", json!({}), &[BASE, linked]);
        let session = on_image(daemon, "plain");
        assert_eq!(session.ok("echo $PWD; ls / | xargs"), "/\nbin dev etc home proc root run sys tmp var\n");
        let outside = "cut -d' ' -f5 /proc/self/mountinfo | grep -Ev '^/(dev|proc|sys)(/|$)' | sort | xargs";
        assert_eq!(
            session.ok(outside),
            "/ /etc/hostname /etc/hosts /etc/resolv.conf /run/execd/in /run/execd/out\n"
        );
        session.ok(
            "hostname -i && echo '10.0.0.1 db' >>/etc/hosts && echo nameserver 10.0.0.2 >/etc/resolv.conf",
        );
        assert_eq!(session.changes(), [""; 0]);

        session.ok("echo 1 >/tmp/a; echo 2 >/var/tmp/b; echo 3 >~/c; rm /bin/vi");
        assert_eq!(session.changes(), ["deleted bin/vi", "added root/c", "added tmp/a", "added var/tmp/b"]);
        assert!(session.diff_names().contains(&"bin/.wh.vi".into()), "{:?}", session.diff_names());
        session.post("/commit", json!({})).assert_error(400, "INVALID_REQUEST_BODY", "host workspaces");
        assert_eq!(
            on_image(daemon, "plain").ok("ls /bin/vi; grep -c 10.0.0.1 /etc/hosts; ls /tmp"),
            "/bin/vi\n0\n"
        );
    });
}

#[test]
fn file_requests_and_terminals_use_the_images_files_and_accounts() {
    each_daemon(|daemon| {
        let secret = daemon.workspace("echo host >secret").join("secret");
        let links = format!(
            "ln -s {0} absolute; ln -s ../../../../../..{0} climbing; ln -s /proc/1/root{0} magic",
            secret.display()
        );
        load(daemon, "links", json!({ "WorkingDir": "/root" }), &[BASE, &links]);
        let session = on_image(daemon, "links");
        let files = files(&session);
        for link in ["absolute", "climbing", "magic"] {
            let reply = files.download(link);
            assert!(reply.status >= 400, "{link}: {}", reply.text());
        }
        for link in ["absolute", "climbing", "magic"] {
            files.upload(link, "session");
        }
        assert_eq!(std::fs::read_to_string(&secret).unwrap(), "host\n");

        files.write("opt/new/note", "uploaded");
        assert_eq!(session.ok("cat /opt/new/note; sed -i s/^root/chief/ /etc/passwd"), "uploaded");
        assert_eq!(files.info("opt/new/note")["owner"], "chief");
        if daemon.is_root() {
            assert_eq!(
                files.upload_with("theirs", json!({ "owner": "user", "group": "staff" }), "").status,
                200
            );
            assert_eq!(session.ok("stat -c %u:%g /theirs"), "1000:50\n");
        }
        let terminal = daemon.terminal(json!({ "isolated_session_id": session.created["session_id"] }));
        assert_eq!(terminal.connect("").ask("$PWD $(tty) $(cat /opt/new/note)"), "/root /dev/pts/0 uploaded");
    });
}

#[test]
fn an_image_with_no_shell_serves_files_and_branches() {
    each_daemon(|daemon| {
        load(daemon, "bare", json!({}), &["echo data >data"]);
        let session = on_image(daemon, "bare");
        session.post("/run", json!({ "code": "true" })).assert_error(
            400,
            "INVALID_REQUEST_BODY",
            "neither bash nor sh",
        );
        files(&session).write("first", "1");
        let checkpoint = session.checkpoint();
        files(&session).write("second", "2");
        assert_eq!(files(&session.fork(json!({}))[0]).read("second"), "2");
        session.roll_back(&checkpoint);
        assert_eq!(session.changes(), ["added first"]);
        session.post("/reset", json!({})).json(200);
        assert_eq!((session.changes().len(), &*files(&session).read("data")), (0, "data\n"));
    });
}

#[test]
fn an_image_may_have_127_layers_with_checkpoints_on_top() {
    let layers = (2..=127).map(|n| layer(&format!("dir d; file d/{n}; file top text={n}")));
    let archive = TestImage::new([BASE_LAYER.clone()].into_iter().chain(layers)).archive();
    each_daemon(|daemon| {
        daemon.load("deep", &archive);
        let session = on_image(daemon, "deep");
        for round in 0..18 {
            session.ok(&format!("rm d/{}", round + 2));
            session.checkpoint();
        }
        assert_eq!(session.fork(json!({}))[0].ok("echo $(cat top) $(ls d | wc -l)"), "127 108\n");
        assert_eq!(session.changes().len(), 18);
    });
}

#[test]
fn an_unusable_image_or_request_is_refused_by_name_and_leaves_no_session() {
    let daemon = Daemon::start();
    load(&daemon, "base", json!({}), &[BASE]);
    load(&daemon, "nobody", json!({ "User": "ghost" }), &[BASE]);
    load(&daemon, "proc", json!({}), &[BASE, "ln -s /etc proc"]);
    load(&daemon, "foreign", json!({}), &[BASE, "mkdir bin; printf '\\177ELF' >bin/bash; chmod +x bin/bash"]);
    for (body, cause) in [
        (json!({ "image": "nobody" }), "USER \"ghost\""),
        (json!({ "image": "proc" }), "\"/proc\" is no directory"),
        (json!({ "image": "foreign" }), "shell does not run"),
        (json!({ "image": "base", "profile": "balanced" }), "balanced"),
        (json!({ "image": "base", "workspace": { "path": "/", "mode": "rw" } }), "is the image"),
    ] {
        daemon.try_create(body).assert_error(400, "INVALID_REQUEST_BODY", cause);
    }
    assert_eq!(daemon.get("/v1/isolated/sessions").json(200)["sessions"], json!([]));
    assert_eq!(daemon.create(json!({ "image": "nobody", "uid": 0 })).ok("whoami"), "root\n");
}

#[test]
fn bash_comes_before_sh_and_runs_on_the_images_own_libraries() {
    let bash = "mkdir bin; cp /bin/bash bin; cp --parents $(ldd /bin/bash | grep -o '/[^ ]*') .";
    each_daemon(|daemon| {
        load(daemon, "bash", json!({}), &[BASE, bash]);
        let session = on_image(daemon, "bash");
        session.ok("list=(a b); show() { cat <<<${list[1]}; }; touch /first");
        let checkpoint = session.checkpoint();
        assert_eq!(session.fork(json!({}))[0].ok("show; ls /first"), "b\n/first\n");
        session.ok("rm -r /lib* /bin");
        session.roll_back(&checkpoint);
        assert_eq!(session.ok("show"), "b\n");
    });
}

#[test]
fn a_daemon_with_subordinate_ids_keeps_the_images_owners_through_every_operation() {
    let daemon = Daemon::builder().with_subordinate_ids().start();
    let private = "mkdir -p srv/private; echo secret >srv/private/key; chmod -R go= srv/private; chown -R 1000:50 srv/private";
    load(&daemon, "app", json!({ "User": "user" }), &[BASE, private]);
    let session = on_image(&daemon, "app");
    assert_eq!(session.ok("id -Gn; stat -c %U:%G /srv/private /bin"), "user staff\nuser:staff\nroot:root\n");
    session.fails("touch /bin/mine");
    session.ok("echo more >>/srv/private/key");
    assert_eq!(files(&session).read("srv/private/key"), "secret\nmore\n");
    let checkpoint = session.checkpoint();
    session.ok("rm /srv/private/key");
    assert_eq!(session.changes(), ["deleted srv/private/key"]);
    session.roll_back(&checkpoint);
    assert!(session.get("/diff?format=patch").text().contains(" secret\n+more\n"));
    let root = &session.fork(json!({ "uid": 0 }))[0];
    assert_eq!(root.ok("whoami; stat -c %U /srv/private/key"), "root\nuser\n");
}

#[test]
fn a_shell_that_is_a_link_through_inits_fds_reaches_no_file_of_the_host() {
    let daemon = Daemon::start();
    load(&daemon, "base", json!({}), &[BASE]);
    // A static program, which would run in any root.
    let outside = daemon.workspace("");
    std::fs::write(outside.join("layer.tar"), &*BASE_LAYER).unwrap();
    host(&outside, "tar xf layer.tar");
    // With a limit, init holds the directories of the session's cgroups.
    let session = daemon.create(json!({ "image": "base", "limits": { "pids": 64 } }));
    for number in 3..32 {
        let target = format!("/proc/self/fd/{number}{}{}/bin/busybox", "/..".repeat(16), outside.display());
        session.ok(&format!("ln -sf {target} /bin/sh"));
        let reply = session.post("/run", json!({ "code": "true", "background": true }));
        assert!(reply.status >= 400, "fd {number}: {}", reply.text());
    }
    session.ok("ln -sf busybox /bin/sh");
    session.background("true");
}
