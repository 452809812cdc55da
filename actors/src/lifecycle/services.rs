//! What all sandboxes use.

use std::sync::Arc;

use execd_conf::LiveSettings;

use crate::command::Commands;
use crate::manager::Sessions;
use crate::supervisor::Supervisor;

pub struct Services {
    pub settings: LiveSettings,
    pub supervisor: Supervisor,
    pub sessions: Arc<Sessions>,
    pub commands: Arc<Commands>,
}
