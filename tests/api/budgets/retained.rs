//! The total on sessions that have ended.
