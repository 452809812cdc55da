//! One run on a leased shell: its start, its timeout, its stop and its outcome.
//!
//! Isolated sessions and shell sessions on the host both run code this way. `RunHooks` holds what differs.

use std::time::Duration;

use tokio::sync::{oneshot, watch};

use crate::Error;
use crate::executor::ShellExecutor;
use crate::lease::ShellLease;
use crate::output::{Ending, Outcome, Output, StopReason};
use crate::script::Script;
use crate::shell::Shell;

/// Asks the runs that watch it to stop.
#[derive(Default)]
pub struct StopSignal(watch::Sender<Option<Ending>>);

impl StopSignal {
    /// The runs report `ending`, unless another was asked for earlier.
    pub fn request(&self, ending: Ending) {
        self.0.send_modify(|requested| *requested = requested.take().or(Some(ending)));
    }

    /// Resolves once a stop has been requested.
    pub async fn requested(&self) {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }

    fn ending_or(&self, default: Ending) -> Ending {
        self.0.borrow().clone().unwrap_or(default)
    }
}

/// What a session does at each stage of a run. A run calls either `failed_to_start` alone, or
/// `started`, perhaps `stopping`, and `ended`.
///
/// The last call must tell the session's actor that the run is over (see `MainShell::mark_saving`)
/// before the client hears of it. Otherwise the client's next run would count as overlapping this
/// one, and its changes to the shell's state would be dropped.
pub trait RunHooks {
    fn failed_to_start(&mut self, error: Error);

    /// Dropping `output` before its end interrupts the run.
    fn started(&mut self, output: Output);

    /// The run's processes are about to be stopped, which can take a while. A new run should wait for that.
    fn stopping(&mut self);

    /// Returns the outcome that the client gets.
    fn ended(&mut self, ending: Ending) -> impl Future<Output = Outcome> + Send;

    /// The outcome has gone to the reader of the output, and the shell has yet to save its state.
    fn reported(&mut self, _outcome: Outcome) -> impl Future<Output = ()> + Send {
        async {}
    }
}

impl<E: ShellExecutor> ShellLease<E> {
    /// Runs `script` to its end. A `timeout` of zero means none. `save_and_give_back` must follow.
    pub async fn run(
        &mut self,
        mut script: Script,
        timeout: Duration,
        stop: &StopSignal,
        hooks: &mut impl RunHooks,
    ) {
        let shell = match self.ready_shell().await {
            Ok(shell) => shell,
            Err(error) => return hooks.failed_to_start(error.into()),
        };
        let (output, mut outcome_sender) = match shell.begin(&mut script).await {
            Ok(begun) => begun,
            Err(error) => return hooks.failed_to_start(error),
        };
        // The code may be large, and the run long.
        drop(script);
        hooks.started(output);

        let ending = wait_or_stop(shell, timeout, stop, &mut outcome_sender, hooks).await;
        let outcome = hooks.ended(ending).await;
        let _ = outcome_sender.send(outcome.clone());
        hooks.reported(outcome).await;
        if shell.must_save() {
            // Lets the reply go out before the shell starts to save its state.
            tokio::task::yield_now().await;
        }
    }
}

/// Waits for the code to end. Stops it first if that is requested, its reader leaves, or it times out.
async fn wait_or_stop<E: ShellExecutor>(
    shell: &mut Shell<E>,
    timeout: Duration,
    stop: &StopSignal,
    outcome_sender: &mut oneshot::Sender<Outcome>,
    hooks: &mut impl RunHooks,
) -> Ending {
    let has_timed_out = tokio::select! {
        biased;
        () = stop.requested() => false,
        ending = shell.finished() => {
            // Whoever ends a sandbox requests a stop first, to say why.
            return if ending == Ending::Terminated { stop.ending_or(ending) } else { ending };
        }
        () = outcome_sender.closed() => false,
        () = tokio::time::sleep(timeout), if !timeout.is_zero() => true,
    };
    hooks.stopping();
    shell.stop().await;
    if has_timed_out {
        Ending::Stopped(StopReason::Timeout)
    } else {
        stop.ending_or(Ending::Stopped(StopReason::Interrupted))
    }
}
