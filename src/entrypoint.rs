//! Init mode: the daemon as the parent of the container's workload.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Context;
use execd_sys::process::{Exit, Process, ProcessSpec, host};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

const FORWARDED: [Signal; 4] = [Signal::HUP, Signal::USR1, Signal::USR2, Signal::WINCH];

pub struct Entrypoint(Process);

impl Entrypoint {
    /// Starts `argv` on the daemon's own standard streams, and forwards it the signals that
    /// applications use.
    pub async fn start(argv: Vec<OsString>) -> anyhow::Result<Self> {
        let listeners = FORWARDED
            .map(|kind| signal(SignalKind::from_raw(kind.as_raw())).map(|listener| (kind, listener)));
        let streams = [std::io::stdin().as_fd(), std::io::stdout().as_fd(), std::io::stderr().as_fd()]
            .map(|fd| fd.try_clone_to_owned());
        // It starts Jupyter and the database, so it needs their credentials even under hardening.
        let spec = ProcessSpec {
            env: execd_sys::environment::variables(),
            fds: (0..).zip(streams).map(|(number, fd)| Ok((number, fd?))).collect::<std::io::Result<_>>()?,
            ..ProcessSpec::new(argv)
        };
        let process = tokio::task::spawn_blocking(|| host::spawn_entrypoint(spec))
            .await?
            .context("the entrypoint does not start")?;
        for listener in listeners {
            let (kind, mut listener) = listener?;
            let process = process.clone();
            tokio::spawn(async move {
                while listener.recv().await.is_some() && process.is_running() {
                    host::signal_group(&process, kind);
                }
            });
        }
        Ok(Self(process))
    }

    /// Its exit code as a shell would give it. This is cancel safe.
    pub async fn wait(&mut self) -> u8 {
        let code = match self.0.wait().await {
            Some(Exit::Code(code)) => code,
            Some(Exit::Signal(signal)) => 128 + signal,
            None => 1,
        };
        code.try_into().unwrap_or(1)
    }

    /// Passes `signal` on, and kills the entrypoint if it outlasts `grace`.
    pub async fn stop(&mut self, signal: Signal, grace: Duration) -> u8 {
        host::signal_group(&self.0, signal);
        if tokio::time::timeout(grace, self.wait()).await.is_err() {
            host::signal_group(&self.0, Signal::KILL);
        }
        self.wait().await
    }
}
