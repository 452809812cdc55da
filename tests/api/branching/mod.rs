//! Changes, checkpoints, rollback and forks.

mod changes;
mod checkpoints;
mod conflicts;
mod extremes;
mod faults;
mod forks;
mod model;
mod next_uppers;
mod one_shot;
mod overrides;
mod recovery;
mod strategies;
mod watch;
