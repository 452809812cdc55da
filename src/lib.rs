//! The daemon. It is a library only so that the fuzz targets can reach its parsers.

mod config;
mod entrypoint;
mod hardening;
mod http;
mod logging;
mod memory_limit;
mod reload;
mod routes;
mod runtime_init;
mod telemetry;
mod workload;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use execd_actors::terminal::Terminals;
use execd_actors::{Commands, Interpreter, Sandboxes, Sessions, Supervisor};
use execd_conf::{Cli, LiveSettings};
use execd_sys::process::host;
use futures_util::future::OptionFuture;
use rustix::process::{Pid, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::hardening::Protections;
use crate::http::{Acceptor, Server};
#[doc(hidden)]
pub use crate::http::{
    events::LineSplitter,
    transfer::{Multipart, boundary, first_range},
};
use crate::telemetry::{Exporter, HostSampler};
use crate::workload::{InitCall, Startup, Workload};

/// How long shutdown waits for the last events to reach their clients, and for layers to be removed.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// Blocking threads start on demand, and the limits on connections and sessions bound the demand.
/// With tokio's default of 512, that many slow diffs would make a ping, a stop and a delete wait.
const MAX_BLOCKING_THREADS: usize = 1 << 15;

/// What the routes work with.
struct App {
    pub settings: LiveSettings,
    pub sessions: Arc<Sessions>,
    pub sandboxes: Arc<Sandboxes>,
    pub commands: Arc<Commands>,
    pub terminals: Arc<Terminals>,
    pub host_metrics: HostSampler,
    pub hardening: Protections,
    pub host_interpreter: Arc<Interpreter>,
    pub init_calls: mpsc::Sender<InitCall>,
}

pub fn main() -> ExitCode {
    if let Some(code) = execd_bwrap::run_if_asked().or_else(host::run_service_if_asked) {
        return code;
    }
    run().unwrap_or_else(|error| {
        eprintln!("execd: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> anyhow::Result<ExitCode> {
    let cli = Cli::from_process();
    let sources = cli.read()?;
    let mut settings = config::checked(&sources)?;
    if cli.check_config.is_some() || cli.print_config.is_some() {
        return config::inspect(&cli, &sources, &settings).map(|()| ExitCode::SUCCESS);
    }
    let hooks_source = cli.hooks();
    let (hooks, given_hooks) = config::hooks(&hooks_source)?;
    hooks_source.save(&given_hooks)?;
    let _claimed_hooks = hooks_source.claim();
    // A hook's command may hold a secret.
    settings.sources.extend(hooks_source.saved_file().map(Into::into));
    if settings.clone3_compat {
        // Before any thread starts, so that all inherit it.
        execd_sys::process::Seccomp::hide_clone3().context("cannot apply clone3_compat")?;
    }
    let (_flush_logs_on_exit, log_level) = logging::start(&settings)?;
    config::exposures(&sources).chain(cli.warnings.clone()).for_each(|warning| tracing::warn!("{warning}"));
    if settings.claim_cgroup
        && let Err(error) = execd_bwrap::container::claim()
    {
        tracing::warn!("claim_cgroup: {error}");
    }
    execd_sys::fd::raise_fd_limit();
    let hardening = config::set_up_hardening(&sources, &settings)?;
    let (_flush_audit_on_exit, audit) = execd_audit::start(&execd_audit::Config {
        enabled: settings.audit,
        observe: &settings.audit_observe,
        file: &settings.audit_file,
        max_sessions: settings.max_sessions,
    });
    let entrypoint = Some(cli.command.clone()).filter(|argv| settings.init && !argv.is_empty());
    let startup = Startup { hooks, entrypoint, notified: cli.notify_pid.and_then(Pid::from_raw) };
    execd_budget::configure(&settings);
    let live = LiveSettings::new(settings);
    reload::start(cli, sources, live.clone(), log_level);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(worker_threads())
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let served = runtime.block_on(serve(live, hardening.with_audit(audit), startup));
    runtime.shutdown_timeout(EXIT_GRACE);
    execd_bwrap::restore_cgroup();
    served
}

/// tokio would panic at a bad value in its variable, which may be meant for the workload.
fn worker_threads() -> usize {
    let given = std::env::var("TOKIO_WORKER_THREADS").ok().and_then(|count| count.parse().ok());
    given.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get)
}

async fn serve(live: LiveSettings, hardening: Protections, startup: Startup) -> anyhow::Result<ExitCode> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let settings = live.get();
    let certificate = reload::certificate::follow(settings.clone())?;
    let supervisor = Supervisor::start().await?;
    let sessions = Arc::new(Sessions::start(live.clone(), supervisor.clone()).await?);
    let commands =
        Arc::new(Commands::start(live.clone(), supervisor.clone(), sessions.spill_directory()).await?);
    let terminals = Arc::new(Terminals::start(live.clone(), supervisor.clone()).await?);
    let interpreter = Arc::new(Interpreter::new(live.clone(), supervisor.clone()));
    let sandboxes = Arc::new(
        Sandboxes::start(live.clone(), supervisor.clone(), sessions.clone(), commands.clone()).await?,
    );
    for shortcoming in sessions.capabilities().shortcomings().into_iter().chain(hardening.shortcomings()) {
        tracing::warn!("{shortcoming}");
    }
    let find_warnings = {
        let settings = settings.clone();
        let sessions = sessions.clone();
        move || memory_limit::warnings(&settings, &sessions)
    };
    for warning in tokio::task::spawn_blocking(find_warnings).await? {
        tracing::warn!("{warning}");
    }
    if let (None, Err(cause)) = (settings.access_token.expose(), sessions.peers().support()) {
        tracing::warn!("{cause}, so without an access token a session can call the daemon");
    }
    if settings.runtime_init && !settings.init_auth {
        tracing::warn!("without init_auth, whoever reaches /internal/init can replace the token at any time");
    } else if settings.access_token.expose().is_none() && !settings.host.is_loopback() {
        tracing::warn!("no access token is set: whoever reaches this port controls this machine");
    }

    let address = (settings.host, settings.port);
    let listener = http::listen(address.0, address.1)
        .await
        .with_context(|| format!("cannot listen on {}:{}", address.0, address.1))?;
    let address = listener.local_addr()?;
    execd_network::protect_port(address.port());
    let acceptor = Acceptor::new(listener, certificate, live.clone());
    tracing::info!(%address, version = env!("CARGO_PKG_VERSION"), "listening");
    let (init_calls, calls) = mpsc::channel(1);
    let app = Arc::new(App {
        settings: live.clone(),
        sessions: sessions.clone(),
        sandboxes: sandboxes.clone(),
        commands: commands.clone(),
        terminals: terminals.clone(),
        host_metrics: HostSampler::start(),
        host_interpreter: interpreter.clone(),
        hardening,
        init_calls,
    });
    let server = Server::new(live.clone(), sessions.clone(), sandboxes, routes::table(&app));
    let exporter = Exporter::start(&live.get(), sessions.clone(), app.host_metrics.clone());
    tokio::task::spawn_blocking(execd_sys::process::raw::release_startup_pages);
    if settings.init {
        tokio::spawn(host::reap_orphans());
    }
    let mut workload = Workload::new(app, startup);
    // The API stays up while the entrypoint stops.
    let until_the_end = async {
        let signal = tokio::select! {
            biased;
            end = Box::pin(workload.run(calls)) => return end,
            _ = terminate.recv() => Signal::TERM,
            _ = interrupt.recv() => Signal::INT,
        };
        Ok(workload.stop(signal).await)
    };
    let end = tokio::select! {
        // With nothing to start, the daemon is then ready before its first request.
        biased;
        end = until_the_end => end,
        never = server.accept(acceptor) => match never {},
    };

    tracing::info!("shutting down");
    workload.stop_hooks().await;
    tokio::select! {
        () = server.drain(live.get().graceful_shutdown_timeout.0) => {}
        _ = interrupt.recv() => {}
    }
    tokio::join!(terminals.shut_down(), sessions.shut_down(), commands.shut_down());
    // Jupyter finishes a shutdown that it has been asked for, whether or not we wait.
    let _ = tokio::time::timeout(EXIT_GRACE, interpreter.delete_all(None)).await;
    if settings.init {
        host::stop_descendants(settings.init_grace.0).await;
    }
    host::dismiss_watchdog();
    server.drain(EXIT_GRACE).await;
    OptionFuture::from(exporter.map(Exporter::finish)).await;
    Ok(end?.into())
}
