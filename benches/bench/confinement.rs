//! What limits add to a create, and hardening to a command.

use std::thread::sleep;

use serde_json::json;

use crate::daemon::Daemon;
use crate::report::{Samples, header, row};
use crate::sessions::PAUSE;

const ROUNDS: usize = 100;

pub fn overhead() {
    let daemons = [&[][..], &["--hardening"], &["--hardening", "--landlock"]].map(Daemon::start);
    let mut clients = daemons.each_ref().map(Daemon::client);
    let workspace = json!({ "path": daemons[0].workspace("w", 1000) });
    let limits = json!({ "memory_bytes": 1 << 30, "cpus": 1, "pids": 256 });
    let bodies = [json!({ "workspace": workspace }), json!({ "workspace": workspace, "limits": limits })];
    let (mut creates, mut commands) = (<[Samples; 2]>::default(), <[Samples; 3]>::default());
    for _ in 0..ROUNDS {
        for (samples, body) in creates.iter_mut().zip(&bodies) {
            sleep(PAUSE);
            let session = samples.time(|| clients[0].create(body));
            clients[0].call("DELETE", &session, "");
        }
        for (samples, client) in commands.iter_mut().zip(&mut clients) {
            sleep(PAUSE);
            assert!(
                samples
                    .time(|| client.call("POST", "/command", r#"{"command":"true"}"#))
                    .contains("execution_complete")
            );
        }
    }
    header();
    row("Warm create (baseline)", &creates[0], None);
    row("With memory, cpus and pids limits", &creates[1], Some(&creates[0]));
    row("`/command` with `true` (baseline)", &commands[0], None);
    row("With hardening", &commands[1], Some(&commands[0]));
    row("With hardening and Landlock", &commands[2], Some(&commands[0]));
}
