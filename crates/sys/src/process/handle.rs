//! A process that was started, and how it ended.

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// A process that an executor started. `pid` is in that executor's pid namespace.
#[derive(Clone)]
pub struct Process {
    pub pid: i32,
    pub exit: watch::Receiver<Option<Exit>>,
}

impl Process {
    /// How the process ended, or `None` if the sandbox went with it.
    pub async fn wait(&mut self) -> Option<Exit> {
        self.exit.wait_for(Option::is_some).await.ok().and_then(|exit| *exit)
    }

    pub fn is_running(&self) -> bool {
        self.exit.borrow().is_none() && self.exit.has_changed().is_ok()
    }
}
