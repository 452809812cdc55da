//! Root's ordinary work, with Debian's own tools.

use std::path::Path;

use serde_json::json;

use super::{AS_NOBODY, allowing, container};
use crate::support::eventually;

/// Made by `scripts/test-packages.sh`.
const PACKAGES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/test-packages");

#[test]
fn apt_installs_servers_and_they_serve() {
    assert!(Path::new(PACKAGES).join("Packages").exists(), "THIS TEST NEEDS {PACKAGES}: run `make test`");
    let daemon = allowing().start();
    let overlays = json!([{ "path": "/" }, { "path": PACKAGES, "mode": "ro" }]);
    let session = container(&daemon, json!({ "overlays": overlays, "share_net": false }));
    // As in Docker's images, installing a package starts no service.
    session.ok("printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d");
    session.ok(
        "rm -rf /etc/apt/sources.list.d /etc/apt/apt.conf.d /var/lib/apt/lists/* /var/lib/man-db/auto-update",
    );
    session
        .ok("cp -r . /tmp/packages && echo 'deb [trusted=yes] copy:/tmp/packages ./' >/etc/apt/sources.list");
    let install =
        "apt-get install -y --reinstall --no-install-recommends nginx-light postgresql redis-server sudo";
    let log = session.ok(&format!("cd / && apt-get update && DEBIAN_FRONTEND=noninteractive {install}"));
    assert!(!log.contains("unsandboxed"), "{log}");

    session.ok("service nginx start && service redis-server start");
    assert!(session.ok("curl -fsS --noproxy '*' http://localhost/").contains("nginx"));
    eventually("nginx has dropped its privileges", || {
        session.run("pgrep -u www-data nginx").exit_code() == 0
    });
    eventually("redis answers", || session.run("redis-cli ping").stdout() == "PONG\n");
    session.ok("pg_createcluster $(ls /usr/lib/postgresql | tail -1) test -p 5544 --start -- --no-sync");
    assert_eq!(session.ok("su postgres -c \"psql -p 5544 -Atc 'select current_user'\""), "postgres\n");

    session.ok(
        "useradd -m -G staff execd-test && echo 'execd-test ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/test",
    );
    assert_eq!(session.ok("runuser -u execd-test -- id -nG"), "execd-test staff\n");
    assert_eq!(session.ok("su - execd-test -c 'pwd; sudo id -u'"), "/home/execd-test\n0\n");
    // Setuid programs go on working on the mounts that a checkpoint makes.
    session.ok("service nginx stop; service redis-server stop; pkill -QUIT postgres");
    session.roll_back(&session.checkpoint());
    assert_eq!(session.ok("su execd-test -c 'sudo id -u'"), "0\n");
    assert!(!Path::new("/home/execd-test").exists());
}

#[test]
fn debuggers_and_sanitizers_work() {
    let daemon = allowing().start();
    let session = container(&daemon, json!({}));
    session.ok("echo 'int main(void) { return 0; }' >main.c && gcc -g -fsanitize=address,undefined main.c && ./a.out");
    session.ok("echo 'void *malloc(unsigned long); int main(void) { for (int i = 0; i < 9; i++) malloc(8); }' >leak.c");
    assert!(
        session.fails("gcc -w -fsanitize=address leak.c -o leak && ./leak").contains("detected memory leaks")
    );
    assert!(session.ok("strace true").contains("+++ exited with 0 +++"));
    let debugged =
        session.ok("gcc -g main.c && gdb -nx -batch -ex 'break main' -ex run -ex continue ./a.out");
    assert!(debugged.contains("Breakpoint 1, main") && debugged.contains("exited normally"), "{debugged}");
    assert!(!debugged.contains("randomization"), "{debugged}");
    assert_eq!(session.ok("setarch -R cat /proc/self/personality"), "00040000\n");
}

#[test]
fn the_other_profiles_give_the_symptoms_that_the_manual_lists() {
    let daemon = allowing().start();
    let session = daemon.create(json!({ "workspace": { "path": daemon.workspace("") }, "share_net": false }));
    session.ok("echo 'int main(void) { return 0; }' | gcc -fsanitize=address -x c -");
    for (code, symptom) in [
        ("./a.out", "LeakSanitizer has encountered a fatal error"),
        ("strace true", "Permission denied"),
        ("setarch -R true", "Permission denied"),
        ("su nobody -s /bin/true", "cannot set groups"),
        ("python3 -c 'import socket; socket.socket().bind((\"\", 80))'", "Permission denied"),
    ] {
        let output = session.fails(code);
        assert!(output.contains(symptom), "`{code}` printed {output:?}");
    }
    session.ok("ASAN_OPTIONS=detect_leaks=0 ./a.out");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_program_runs_under_the_same_rules() {
    // It exits with the errno of `unshare(0)`, which does nothing where it is allowed.
    let program = r".globl _start\n_start: mov $310,%eax; xor %ebx,%ebx; int $0x80; neg %eax; mov %eax,%ebx; mov $1,%eax; int $0x80\n";
    let daemon = allowing().start();
    let session = container(&daemon, json!({}));
    session.ok(&format!("printf %b '{program}' | as --32 -o a.o && ld -m elf_i386 a.o"));
    assert_eq!(session.run("./a.out").exit_code(), 1);
}

#[test]
fn setuid_programs_work_in_every_writable_place() {
    let daemon = allowing().start();
    for mode in ["overlay", "rw"] {
        let session =
            container(&daemon, json!({ "overlays": [{ "path": daemon.workspace(""), "mode": mode }] }));
        for directory in [".", "/tmp", "/var/tmp", "/run"] {
            let run = format!("install -m 4755 /usr/bin/id {directory} && {AS_NOBODY} {directory}/id -u");
            assert_eq!(session.ok(&run), "0\n", "{directory}");
            session.ok(&format!("rm {directory}/id"));
        }
    }
}

#[test]
fn the_kernels_files_are_a_containers() {
    for unprivileged in [false, true] {
        let daemon = allowing().unprivileged(unprivileged).start();
        let session = container(&daemon, json!({ "share_net": false }));
        assert_eq!(session.ok("id -u; ls /sys/class/net | grep -x -e lo -e 'e.*'"), "0\nlo\n");
        assert_eq!(session.ok("(printf named >/proc/self/comm; cat /proc/$BASHPID/comm; :)"), "named\n");
        session.ok("(echo 1000 >/proc/self/oom_score_adj) && ln -s null /dev/raw1394 && test -d /dev/mqueue");
        session.ok("prlimit --pid 1 --core && /usr/sbin/chroot / true && test -d /sys/fs/cgroup");
        session.ok("python3 -c 'from socket import *; socket(AF_INET, SOCK_RAW, IPPROTO_ICMP)'");
        let as_a_user = if unprivileged { "setpriv --bounding-set -all" } else { AS_NOBODY };
        let sockets = "socket().bind((\"\", 80)); socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP)";
        session.ok(&format!("{as_a_user} /usr/bin/python3 -c 'from socket import *; {sockets}'"));
    }
}

#[test]
fn a_terminal_starts_in_its_directory() {
    let daemon = allowing().start();
    let session = container(&daemon, json!({}));
    session.ok("mkdir /tmp/real; ln -s real /tmp/link");
    let body = json!({ "isolated_session_id": session.created["session_id"], "cwd": "/tmp/link" });
    let terminal = daemon.terminal(body);
    assert_eq!(terminal.connect("").ask("$PWD $(runuser -u nobody -- id -u)"), "/tmp/link 65534");
}
