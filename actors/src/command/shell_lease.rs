//! One run in a shell session on the host, on a shell that the session's actor has lent.

use std::sync::Arc;

use execd_budget::Reservation;
use execd_shell::{Ending, HostExecutor, Launcher, Output, Script, Shell, Snapshot, StopReason};
use execd_sys::failpoint;
use ractor::ActorRef;
use tokio::sync::oneshot;

use super::shell_session::{Message, Origin, ShellRun, Started};
use crate::error::Error;
use crate::metrics::Timer;

/// The use of a shell: the session's own, which goes back when this is dropped, or a spare one.
pub(super) struct Loan {
    pub origin: Arc<Origin>,
    pub actor: ActorRef<Message>,
    pub is_own: bool,
    pub launcher: Arc<Launcher<HostExecutor>>,
    pub shell: Option<Shell<HostExecutor>>,
    pub snapshot: Option<Snapshot>,
    /// Among the session's runs, and among all.
    pub slots: Option<[Reservation; 2]>,
}

impl Loan {
    pub async fn run_to_end(mut self, mut run: ShellRun, started: Started) {
        if started.is_closed() {
            return;
        }
        let (deleting, timer) = (self.origin.deleting.clone(), Timer::start_on_host("run_in_session"));
        // The actor must hear of the end before the client does, or the client's next run would
        // count as overlapping this one.
        match self.begin(&mut run.script).await {
            Ok((shell, (output, mut finish))) => {
                drop((started.send(Ok(output)), run.script));
                failpoint::hit("shell-run");
                let ending = tokio::select! {
                    biased;
                    ending = shell.finished() => ending,
                    () = deleting.cancelled() => Ending::Stopped(StopReason::Interrupted),
                    () = finish.closed() => Ending::Stopped(StopReason::Interrupted),
                    () = tokio::time::sleep(run.timeout), if !run.timeout.is_zero() => {
                        Ending::Stopped(StopReason::Timeout)
                    }
                };
                if matches!(ending, Ending::Stopped(_)) {
                    shell.stop().await;
                }
                timer.finish(ending == Ending::Exit(0));
                self.announce_end();
                drop(finish.send(ending.into()));
            }
            Err(error) => {
                self.announce_end();
                drop(started.send(Err(error)));
            }
        }
        if let Some(shell) = &mut self.shell
            && let Some(Some(snapshot)) = deleting.run_until_cancelled(shell.settle()).await
        {
            self.snapshot = Some(snapshot);
        }
    }

    async fn begin(
        &mut self,
        script: &mut Script,
    ) -> Result<(&mut Shell<HostExecutor>, (Output, oneshot::Sender<execd_shell::Outcome>)), Error> {
        let shell = match self.shell.take().filter(Shell::is_ready) {
            Some(shell) => shell,
            None => {
                self.launcher.resume(&self.origin.directory, self.snapshot.as_ref(), !self.is_own).await?
            }
        };
        let shell = self.shell.insert(shell);
        let begun = shell.begin(script).await?;
        Ok((shell, begun))
    }

    fn announce_end(&mut self) {
        crate::host_writes::record_anywhere();
        self.slots = None;
        if self.is_own {
            drop(self.actor.cast(Message::Saving));
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Nothing watches the run's processes any more.
            drop(self.actor.cast(Message::Delete));
        } else if self.is_own {
            let shell = self.shell.take().filter(Shell::is_ready);
            drop(self.actor.cast(Message::ShellBack(shell.map(Box::new), self.snapshot.take())));
        }
    }
}
