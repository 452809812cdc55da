//! `shell`, and the terminal in a session through which `try` runs its command too.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use clap::Args;
use execd_api::command::Created;
use execd_api::paths;
use execd_api::terminal::TerminalRequest;

use crate::cli::Program;
use crate::client::{Client, Session};
use crate::relay::{self, StdioMode};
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
    start(&session, program, &short_id(&session.id), StdioMode::Terminal)
}

/// Runs `program`, or else a shell with `label` in its prompt, and returns its exit code.
pub fn start(session: &Session, program: Program, label: &str, mode: StdioMode) -> Result<u8> {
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
    let request = TerminalRequest {
        isolated_session_id: Some(session.id.clone()),
        command: Some(supervised(&command, &mode)),
        envs: Some(program.envs.into_iter().collect()),
        cwd: None,
    };
    let created: Created = session.client.post(paths::CREATE_TERMINAL, &request)?;
    let url = |route| paths::fill(route, &[&created.session_id.to_string()]);
    let is_terminal = matches!(mode, StdioMode::Terminal);
    let socket = session.client.websocket(&format!("{}?pty={is_terminal}", url(paths::TERMINAL_SOCKET)));
    let code = socket.and_then(|socket| relay::run(socket, mode));
    // The terminal is gone already if its session is.
    let _ = session.client.delete(&url(paths::TERMINAL));
    code
}

/// The daemon does not say which signal killed a terminal's shell. So that shell outlives the
/// command, in silence, and exits with the usual 128 + N.
fn supervised(command: &str, mode: &StdioMode) -> String {
    let before = match mode {
        // A resize message could come after the command has asked for the size.
        StdioMode::Terminal => relay::window()
            .map_or(String::new(), |(columns, rows)| format!("stty cols {columns} rows {rows};")),
        // Through a plain pipe: opening /dev/stdin would hang on a FIFO whose writer has left.
        StdioMode::Pipes { input, .. } => {
            format!("{{ command -p cat {} 3>&- & }} |", quoted(&input.to_string_lossy()))
        }
    };
    format!("trap : HUP INT QUIT TERM; exec 3>&2 2>/dev/null; {before} (exec 2>&3 3>&-; {command}); exit $?")
}
