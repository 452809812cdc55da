//! Prepares the bubblewrap that the crate embeds, if one is named.

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

fn main() -> ExitCode {
    match stage_bubblewrap() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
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
    let copy = Path::new(&env::var("OUT_DIR").expect("cargo sets this for build scripts")).join("bwrap");
    fs::write(&copy, program).map_err(|error| format!("cannot write {copy:?}: {error}"))
}
