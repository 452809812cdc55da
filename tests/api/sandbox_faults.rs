//! Workloads and failures that test a sandbox's init.
