//! Isolated sessions: their creation, runs and end.

mod background;
mod faults;
mod labels;
mod lifecycle;
mod output;
mod pool;
