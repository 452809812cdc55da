//! Starting, configuring and observing the daemon.

#[cfg(feature = "audit")]
mod audit;
mod config;
mod hardening;
mod init;
mod metrics;
mod reload;
mod startup;
