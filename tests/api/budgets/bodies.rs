//! The total on request bodies.
