//! Starting, configuring and observing the daemon.

#[cfg(feature = "audit")]
mod audit;
mod config;
mod hardening;
mod hooks;
mod init;
mod memory;
mod metrics;
mod reload;
mod runtime_init;
mod startup;
mod verifier;
