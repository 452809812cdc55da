//! Prepares what the crate embeds: bubblewrap, if one is named, and the audit's probe.

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

fn main() -> ExitCode {
    match stage_bubblewrap() {
        Ok(()) => compile_probe(),
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn from_cargo(name: &str) -> String {
    env::var(name).expect("cargo sets this for build scripts")
}

/// Copies the program at `EMBED_BWRAP` to where the crate includes it. An empty copy means none.
fn stage_bubblewrap() -> Result<(), String> {
    println!("cargo::rerun-if-env-changed=EMBED_BWRAP");
    let mut program = Vec::new();
    if let Some(path) = env::var("EMBED_BWRAP").ok().filter(|path| !path.is_empty()) {
        println!("cargo::rerun-if-changed={path}");
        program = fs::read(&path).map_err(|error| format!("cannot read EMBED_BWRAP={path}: {error}"))?;
        if !program.starts_with(b"\x7fELF") {
            return Err(format!("EMBED_BWRAP={path} is not an ELF program"));
        }
    }
    let copy = Path::new(&from_cargo("OUT_DIR")).join("bwrap");
    fs::write(&copy, program).map_err(|error| format!("cannot write {copy:?}: {error}"))
}

fn compile_probe() -> ExitCode {
    println!("cargo::rerun-if-changed=src/audit/probe.c");
    println!("cargo::rerun-if-changed=src/audit/kernel.h");
    println!("cargo::rerun-if-env-changed=CLANG");
    if env::var_os("CARGO_FEATURE_AUDIT").is_none() {
        return ExitCode::SUCCESS;
    }
    let clang = env::var_os("CLANG").unwrap_or_else(|| "clang".into());
    let target = if from_cargo("CARGO_CFG_TARGET_ENDIAN") == "big" { "bpfeb" } else { "bpfel" };
    // `-g` emits the type information that fits the probe to the running kernel.
    let compiled = Command::new(&clang)
        .args(["-target", target, "-mcpu=v2", "-O2", "-g", "-fdebug-compilation-dir=.", "-nostdinc"])
        .args(["-Wall", "-Wextra", "-c", "src/audit/probe.c", "-o"])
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
