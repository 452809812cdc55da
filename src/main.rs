//! execd: isolated shell sessions over HTTP.

mod error;
mod event_id;
mod events;
mod guard;
mod host_metrics;
mod lines;
mod logging;
mod proxy;
mod request;
mod routes;
mod server;
mod websocket;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use execd_actors::terminal::Terminals;
use execd_actors::{Commands, Interpreter, Sessions, Supervisor};
use execd_conf::{Cli, Settings};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::host_metrics::HostMetrics;
use crate::server::Server;

/// For the last events of ended runs to reach their clients, and for layers to be removed.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// What the routes work with.
pub struct App {
    pub settings: Arc<Settings>,
    pub sessions: Arc<Sessions>,
    pub commands: Arc<Commands>,
    pub terminals: Arc<Terminals>,
    pub host_metrics: HostMetrics,
    pub interpreter: Arc<Interpreter>,
}

fn main() -> ExitCode {
    if let Some(code) = execd_bwrap::init::run_if_asked() {
        return code;
    }
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("execd: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> anyhow::Result<()> {
    let settings = Arc::new(Cli::from_process().settings()?);
    let _flush_logs_on_exit = logging::start(&settings)?;
    execd_bwrap::raise_descriptor_limit();
    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    let served = runtime.block_on(serve(settings));
    runtime.shutdown_timeout(LAST_WORDS);
    served
}

async fn serve(settings: Arc<Settings>) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let supervisor = Supervisor::start().await?;
    let sessions = Arc::new(Sessions::start(settings.clone(), supervisor.clone()).await?);
    let commands =
        Arc::new(Commands::start(settings.clone(), supervisor.clone(), sessions.spill_directory()).await?);
    let terminals = Arc::new(Terminals::start(&settings, supervisor.clone()).await?);
    let interpreter = Arc::new(Interpreter::new(settings.clone(), supervisor.clone()));
    for shortcoming in sessions.capabilities().shortcomings() {
        tracing::warn!("{shortcoming}");
    }
    for layer in &settings.requested_hardening {
        tracing::warn!("the isolation config enables {layer}, which this version does not provide");
    }
    if settings.access_token.expose().is_none() && !settings.host.is_loopback() {
        tracing::warn!("no access token is set: whoever reaches this port controls this machine");
    }

    let address = (settings.host, settings.port);
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {}:{}", address.0, address.1))?;
    tracing::info!(address = %listener.local_addr()?, version = env!("CARGO_PKG_VERSION"), "listening");
    let server = Server::new(Arc::new(App {
        settings: settings.clone(),
        sessions: sessions.clone(),
        commands: commands.clone(),
        terminals: terminals.clone(),
        host_metrics: HostMetrics::start(),
        interpreter: interpreter.clone(),
    }));
    tokio::select! {
        () = server.accept(listener) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    tracing::info!("shutting down");
    tokio::select! {
        () = server.drain(settings.graceful_shutdown_timeout.0) => {}
        _ = interrupt.recv() => {}
    }
    tokio::join!(terminals.shut_down(), sessions.shut_down(), commands.shut_down());
    // Jupyter finishes a shutdown that it has been asked for, whether or not we wait.
    drop(tokio::time::timeout(LAST_WORDS, interpreter.delete_all(None)).await);
    server.drain(LAST_WORDS).await;
    Ok(())
}
