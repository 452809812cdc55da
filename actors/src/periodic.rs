//! The actor for work that is done on a timer.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::supervisor::Supervisor;

pub trait PeriodicJob: Clone + Send + Sync + 'static {
    fn interval(&self) -> Duration;

    /// This must not block.
    fn tick(&self);
}

/// Calls its job's `tick` at each interval.
pub struct Periodic<J>(J);

impl<J: PeriodicJob> Periodic<J> {
    /// Runs `job` for as long as the daemon does. It is started again after a panic.
    pub async fn start(supervisor: &Supervisor, job: J) {
        supervisor.keep_running(Arc::new(move || (Self(job.clone()), ())), Arc::new(drop)).await;
    }
}

impl<J: PeriodicJob> Actor for Periodic<J> {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<()>, (): ()) -> Result<(), ActorProcessingErr> {
        myself.send_interval(self.0.interval(), || ());
        Ok(())
    }

    async fn handle(&self, _: ActorRef<()>, (): (), (): &mut ()) -> Result<(), ActorProcessingErr> {
        self.0.tick();
        Ok(())
    }
}
