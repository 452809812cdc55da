//! Compiles the probe, which the crate embeds.

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode};

fn from_cargo(name: &str) -> String {
    env::var(name).expect("cargo sets this for build scripts")
}

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=src/probe.c");
    println!("cargo::rerun-if-changed=src/kernel.h");
    println!("cargo::rerun-if-env-changed=CLANG");
    if env::var_os("CARGO_FEATURE_PROBE").is_none() {
        return ExitCode::SUCCESS;
    }
    let clang = env::var_os("CLANG").unwrap_or_else(|| "clang".into());
    let target = if from_cargo("CARGO_CFG_TARGET_ENDIAN") == "big" { "bpfeb" } else { "bpfel" };
    // `-g` emits the type information that fits the probe to the running kernel.
    let compiled = Command::new(&clang)
        .args(["-target", target, "-mcpu=v2", "-O2", "-g", "-fdebug-compilation-dir=.", "-nostdinc"])
        .args(["-Wall", "-Wextra", "-c", "src/probe.c", "-o"])
        .arg(Path::new(&from_cargo("OUT_DIR")).join("probe.o"))
        .output();
    match compiled {
        Ok(output) => {
            for line in String::from_utf8_lossy(&output.stderr).lines() {
                println!("cargo::warning={line}");
            }
            if output.status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        }
        Err(error) => {
            eprintln!("the `audit` feature needs clang, and {clang:?} cannot be run: {error}");
            ExitCode::FAILURE
        }
    }
}
