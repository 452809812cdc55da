mod changes;
mod checkpoints;
mod forks;
mod model;
mod one_shot;
mod strategies;
mod watch;
