//! `shell`, and the terminal in a session through which `try` runs its command too.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use crate::cli::Program;
use crate::client::{Client, Session, text};
use crate::relay::{self, Wiring};
use crate::show::{quoted, short_id};

#[derive(Args)]
pub struct Options {
    session: String,
    #[command(flatten)]
    program: Program,
}

pub fn run(client: &Client, Options { session, mut program }: Options) -> Result<u8> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "`shell` needs a terminal; scripts use `execctl run`"
    );
    let session = client.session(&session)?;
    let terminal = ["TERM", "COLORTERM"].map(|name| Some((name.into(), std::env::var(name).ok()?)));
    program.envs.splice(..0, terminal.into_iter().flatten());
    start(&session, program, &short_id(&session.id), Wiring::Terminal)
}

/// Runs `program`, or else a shell with `label` in its prompt, and returns its exit code.
pub fn start(session: &Session, program: Program, label: &str, wiring: Wiring) -> Result<u8> {
    let command = match (program.code, program.words) {
        (Some(code), _) => format!(r#"exec "$0" -c {}"#, quoted(&code)),
        (None, words) if !words.is_empty() => {
            format!("exec {}", shlex::try_join(words.iter().map(String::as_str))?)
        }
        _ => {
            format!(
                r#"export HISTFILE= PS1={}; exec "$0" ${{BASH:+--norc}}"#,
                quoted(&format!("({label}) $PWD \\$ "))
            )
        }
    };
    let body = json!({
        "isolated_session_id": session.id,
        "command": supervised(&command, &wiring),
        "envs": BTreeMap::from_iter(program.envs),
    });
    let created: Value = session.client.post("/pty", &body)?;
    let url = format!("/pty/{}", text(&created, "session_id"));
    let is_terminal = matches!(wiring, Wiring::Terminal);
    let socket = session.client.websocket(&format!("{url}/ws?pty={is_terminal}"));
    let code = socket.and_then(|socket| relay::run(socket, wiring));
    // It is gone already if its session is.
    drop(session.client.delete(&url));
    code
}

/// The daemon does not say which signal killed a terminal's shell. So that shell outlives the
/// command, in silence, and exits with the usual 128 + N.
fn supervised(command: &str, wiring: &Wiring) -> String {
    let before = match wiring {
        // A resize message could come after the command has asked for the size.
        Wiring::Terminal => relay::window()
            .map_or(String::new(), |(columns, rows)| format!("stty cols {columns} rows {rows};")),
        // Through a plain pipe: opening /dev/stdin would hang on a FIFO whose writer has left.
        Wiring::Pipes { input, .. } => {
            format!("{{ command -p cat {} 3>&- & }} |", quoted(&input.to_string_lossy()))
        }
    };
    format!("trap : HUP INT QUIT TERM; exec 3>&2 2>/dev/null; {before} (exec 2>&3 3>&-; {command}); exit $?")
}
