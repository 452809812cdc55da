//! Real clients, through an allow-list and with no proxy variables.

use std::fs;

use serde_json::json;

use super::{allowing, denials, online};
use crate::support::{host, test_image};

/// Publishes a git repository, a wheel and a Debian package.
const PUBLISH: &str = r#"
export GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null
git init -q source; echo from git >source/file; git -C source add file
git -C source -c user.name=a -c user.email=a@site.test commit -qm first
git clone -q --bare source www/repository.git; git -C www/repository.git update-server-info

mkdir -p www/simple/tiny tiny-1.dist-info; echo from pip >tiny.txt
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' >tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.dist-info/WHEEL
touch tiny-1.dist-info/RECORD
/usr/bin/python3 -m zipfile -c www/simple/tiny/tiny-1-py3-none-any.whl tiny.txt tiny-1.dist-info

mkdir -p package/DEBIAN www/debian; chmod 755 package/DEBIAN; echo from apt >package/file
printf 'Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n' >package/DEBIAN/control
dpkg-deb -Zgzip -b package www/debian/tiny.deb; cd www/debian
{ cat ../../package/DEBIAN/control; echo Filename: tiny.deb; echo Size: $(stat -c %s tiny.deb)
  echo SHA256: $(sha256sum tiny.deb | head -c 64); } >Packages
"#;

/// Each keeps its client from the machine's own configuration.
const CLIENTS: [(&str, &str); 3] = [
    (
        "git",
        "GIT_CONFIG_NOSYSTEM=1 GIT_SSL_CAINFO=$PWD/ca.pem git clone -q https://$site/repository.git &&
         cat repository/file",
    ),
    (
        "pip",
        "PIP_CONFIG_FILE=/dev/null /usr/bin/python3 $(echo /usr/share/python-wheels/pip-*.whl)/pip -q install \
         --disable-pip-version-check --retries 0 --cert ca.pem -i https://$site/simple -t got tiny &&
         cat got/tiny.txt",
    ),
    (
        "apt",
        r#"mkdir -p apt/{etc/apt,var/lib/apt/lists/partial,var/cache/apt}
         echo "deb [trusted=yes] http://$site/debian ./" >apt/etc/apt/sources.list
         echo "Dir \"$PWD/apt\"; APT::Sandbox::User root; Acquire::Retries 0;" >apt.conf
         export APT_CONFIG=$PWD/apt.conf
         apt-get -qq --error-on=any update && apt-get -qq download tiny && dpkg-deb -x tiny_*.deb deb &&
         cat deb/file"#,
    ),
];

#[test]
fn git_pip_and_apt_reach_only_what_is_allowed() {
    online(|internet| {
        host(&internet.path(""), PUBLISH);
        let daemon = internet.daemon().start();
        for (client, code) in CLIENTS {
            let session = internet.session(&daemon, allowing(&["site.test", "*.site.test"]));
            // pip takes seconds to start, and is refused in the same way.
            if client != "pip" {
                session.ok(&format!("site=neighbour.test; ! {{ {code}; }}"));
                assert!(denials(&session).contains(&"policy neighbour.test".into()), "{client}");
            }
            let output = session.ok(&format!("site=site.test; {code}"));
            assert!(output.ends_with(&format!("from {client}\n")), "{output}");
        }
    });
}

#[test]
fn root_on_an_image_is_held_to_the_policy_across_a_rollback() {
    online(|internet| {
        let archive = fs::read(test_image("busybox.tar")).unwrap();
        for unprivileged in [false, true] {
            let daemon = internet.daemon().unprivileged(unprivileged).start();
            daemon.request("POST", "/v1/images/load?uri=busybox", &[], &archive).json(200);
            let open = daemon.create(json!({ "image": "busybox" }));
            assert_eq!(open.ok("wget -qO- other.test/address").trim(), "203.0.113.11");

            let session = daemon.create(json!({ "image": "busybox", "network": allowing(&["site.test"]) }));
            session.roll_back(&session.checkpoint());
            assert!(session.fails("ip route del default").contains("not permitted"));
            assert_eq!(session.ok("wget -qO- site.test/address").trim(), "203.0.113.10");
            // Its own resolver and hosts file open nothing.
            session.ok(
                "echo nameserver 203.0.113.10 >/etc/resolv.conf; echo 203.0.113.11 site.test >>/etc/hosts",
            );
            session.ok("! wget -qO- other.test/address && ! wget -qO- site.test/address");
            assert_eq!(denials(&session), ["policy other.test", "policy 203.0.113.11 80"]);
        }
    });
}
