//! Three sessions and the host work on one workspace at random.
