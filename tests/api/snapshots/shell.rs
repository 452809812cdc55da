//! The shell's state in a snapshot, and what stays behind when one travels.

use serde_json::json;

use super::{carry, start_from, take};
use crate::support::Daemon;

const SET: &str = r#"cd d; export PATH="/opt/venv/bin:$PATH" ODD='a "b" $c\
é'"'"; plain=1; unset DROPPED; umask 027
export HF_TOKEN=hunter1; PGPASSWORD=hunter2; export signing_key=hunter3; readonly signing_key; export TOKENIZERS=4
export DATABASE=postgres://user:hunter5@host/name"#;
const SHOW: &str =
    r#"echo "${PWD##*/} ${PATH%%:*} $plain ${DROPPED-unset} $(umask) $TOKENIZERS"; printenv ODD"#;
const SHOWN: &str = "d /opt/venv/bin 1 unset 0027 4\na \"b\" $c\\\né'\n";
const SHOW_OWN: &str = r#"echo "$OF_DAEMON ${HF_TOKEN-} ${PGPASSWORD-} ${signing_key-}.""#;

#[test]
fn the_state_travels_without_secrets_and_without_the_daemons_variables() {
    for shell in ["/bin/bash", "/bin/dash"] {
        let start = |value| {
            Daemon::builder().env("EXECD_SHELL", shell).env("OF_DAEMON", value).env("DROPPED", "1").start()
        };
        let (daemon, other) = (start("hunter-daemon"), start("other"));
        let (session, _) = daemon.session("mkdir d");
        session.ok(SET);
        let is_bash = shell == "/bin/bash";
        if is_bash {
            session.ok(
                "list=(1 $'2\\n'); greet() { cat <<END\nit's ${list[0]}\nEND\n}; export MY_SECRET=hunter4",
            );
        }
        // Neither the second session nor its fork saves a state of its own.
        let second = start_from(&daemon, &take(&session, json!({})));
        let id = take(&second.fork(json!({}))[0], json!({}));
        let archive = String::from_utf8_lossy(&carry(&daemon, &id, &other)).into_owned();
        assert!(archive.contains("/opt/venv/bin") && !archive.contains("hunter"), "{archive}");

        for (daemon, own) in [(&daemon, "hunter-daemon hunter1 hunter2 hunter3.\n"), (&other, "other   .\n")]
        {
            let session = start_from(daemon, &id);
            assert_eq!(session.ok(SHOW), SHOWN, "{shell}");
            assert_eq!(session.ok(SHOW_OWN), own, "{shell}");
            assert_eq!(session.ok("echo $HOME"), format!("{}\n", daemon.path("home").display()));
            if is_bash {
                assert_eq!(session.ok("greet"), "it's 1\n");
            }
        }
    }
}

#[test]
fn a_later_snapshot_replaces_the_variables_of_an_earlier_one() {
    let daemon = Daemon::start();
    let (first, _) = daemon.session("");
    first.ok("export X=1 Z=1");
    let second = start_from(&daemon, &take(&first, json!({})));
    second.ok("readonly X=2; export -n Z; Z=2");
    assert_eq!(start_from(&daemon, &take(&second, json!({}))).ok("echo $X $Z"), "2 2\n");
}
