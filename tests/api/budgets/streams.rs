//! The total on replies that wait for their clients.
