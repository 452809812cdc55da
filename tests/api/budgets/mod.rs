//! Totals on what the daemon holds, and what one session can do to its neighbours.

mod bodies;
mod descriptors;
mod logs;
mod retained;
mod shell_state;
mod streams;
mod wire;
