//! The container's own processes: its hooks and its entrypoint. They start with the daemon, or at a runtime init.

use std::ffi::OsString;
use std::sync::Arc;

use execd_actors::{Hooks, HostHooks};
use execd_conf::Verifier;
use execd_sys::process::host;
use futures_util::future::{OptionFuture, join_all};
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::{mpsc, oneshot};

use crate::App;
use crate::entrypoint::Entrypoint;
use crate::runtime_init::revocation::{self, Revoked};
use crate::runtime_init::{Binding, Init, Readiness};

pub struct InitCall {
    pub init: Init,
    /// The bound verifier when the request's token was checked.
    pub admitted_under: Option<Verifier>,
    /// Gets the warnings, or why it failed.
    pub reply: oneshot::Sender<anyhow::Result<Vec<String>>>,
}

/// What the container was started with.
pub struct Startup {
    pub hooks: Hooks,
    /// Absent outside init mode.
    pub entrypoint: Option<Vec<OsString>>,
    /// The script that starts the entrypoint outside init mode. It waits for SIGUSR1.
    pub notified: Option<Pid>,
}

pub struct Workload {
    app: Arc<App>,
    startup: Startup,
    hooks: HostHooks,
    entrypoint: Option<Entrypoint>,
}

impl Workload {
    /// Call it before serving a request.
    pub fn new(app: Arc<App>, startup: Startup) -> Self {
        if app.settings.get().runtime_init {
            Readiness::Gated.install();
        }
        Self { app, startup, hooks: HostHooks::default(), entrypoint: None }
    }

    /// Starts up, and then carries out `calls` in turn. Returns the entrypoint's exit code when that ends.
    pub async fn run(&mut self, mut calls: mpsc::Receiver<InitCall>) -> anyhow::Result<u8> {
        if Readiness::current() == Readiness::Starting {
            self.start(self.startup.hooks.clone(), true).await?;
            Readiness::Ready.install();
        }
        if let Some(script) = self.startup.notified {
            let _ = kill_process(script, Signal::USR1);
        }
        loop {
            let InitCall { init, admitted_under, reply } = tokio::select! {
                biased;
                Some(code) = OptionFuture::from(self.entrypoint.as_mut().map(Entrypoint::wait)) => return Ok(code),
                call = calls.recv() => call.expect("the app has a sender"),
            };
            let settings = self.app.settings.get();
            let needs_token = !settings.runtime_init || settings.init_auth;
            let is_revoked = needs_token && admitted_under != Binding::current_verifier();
            let _ = reply.send(if is_revoked { Err(Revoked.into()) } else { self.initialize(init).await });
        }
    }

    /// Passes `signal` to the entrypoint, and ends the hooks. Returns the entrypoint's exit code, or else 0.
    pub async fn stop(&mut self, signal: Signal) -> u8 {
        let grace = self.app.settings.get().init_grace.0;
        let stopping = self.entrypoint.as_mut().map(|entrypoint| entrypoint.stop(signal, grace));
        tokio::join!(OptionFuture::from(stopping), self.hooks.stop()).0.unwrap_or(0)
    }

    pub async fn stop_hooks(&self) {
        self.hooks.stop().await;
    }

    async fn start(&mut self, hooks: Hooks, starts_entrypoint: bool) -> anyhow::Result<()> {
        self.hooks = HostHooks::default();
        self.hooks.start(hooks).await?;
        if let Some(argv) = self.startup.entrypoint.clone().filter(|_| starts_entrypoint) {
            self.entrypoint = Some(Entrypoint::start(argv).await?);
        }
        Ok(())
    }

    async fn initialize(&mut self, init: Init) -> anyhow::Result<Vec<String>> {
        let Init { mut binding, hooks, restarts_entrypoint, preserves_state, mut warnings } = init;
        let previous = Binding::current();
        // A call that leaves the hash out must not open the daemon.
        binding.verifier = binding.verifier.or(previous.as_ref().and_then(|previous| previous.verifier));
        let binding = Arc::new(binding);
        if preserves_state {
            if hooks.is_some() || restarts_entrypoint {
                warnings
                    .push("with preserveRuntimeState, lifecycle and entrypointPolicy have no effect".into());
            }
            self.bind(Some(binding.clone()));
            if binding.verifier != previous.and_then(|previous| previous.verifier) {
                revocation::revoke();
            }
        } else {
            Readiness::Gated.install();
            revocation::revoke();
            self.end_processes(restarts_entrypoint).await;
            self.bind(Some(binding.clone()));
            let hooks = hooks.unwrap_or_else(|| self.startup.hooks.clone());
            if let Err(error) = self.start(hooks, restarts_entrypoint).await {
                self.hooks.stop().await;
                self.bind(previous);
                tracing::warn!(cause = ?format!("{error:#}"), "a runtime init failed");
                return Err(error);
            }
            if restarts_entrypoint && self.startup.entrypoint.is_none() {
                warnings.push("entrypointPolicy restart needs init mode, with an entrypoint".into());
            }
        }
        if self.startup.entrypoint.is_some() && self.entrypoint.is_none() {
            warnings.push("the entrypoint has not started; entrypointPolicy restart starts it".into());
        }
        Readiness::Ready.install();
        tracing::info!(sandbox_id = ?binding.sandbox_id, generation = binding.generation.get(), "initialized");
        Ok(warnings)
    }

    fn bind(&self, binding: Option<Arc<Binding>>) {
        Binding::install(binding);
        // The pool's warm shells have the old variables.
        self.app.settings.renew();
    }

    /// Ends all that ran under the previous binding.
    async fn end_processes(&mut self, with_entrypoint: bool) {
        let App { sandboxes, sessions, commands, terminals, host_interpreter, settings, .. } = &*self.app;
        self.hooks.stop().await;
        join_all(sandboxes.list().iter().map(|sandbox| sandbox.delete())).await;
        let sessions = sessions.list();
        tokio::join!(
            join_all(sessions.iter().map(|session| session.delete(false))),
            terminals.shut_down(),
            commands.clear(),
            host_interpreter.delete_all(None),
        );
        host::kill_user_processes().await;
        if let Some(entrypoint) = self.entrypoint.as_mut().filter(|_| with_entrypoint) {
            let grace = settings.get().init_grace.0;
            entrypoint.stop(Signal::TERM, grace).await;
            self.entrypoint = None;
            // A server that it leaves would keep its port from the next one's.
            host::stop_orphans(grace).await;
        }
    }
}
