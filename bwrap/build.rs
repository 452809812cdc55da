//! Prepares the bubblewrap that the crate embeds, if one is named, and identifies the source of init.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs, io};

/// All of the project that init is built from.
const INIT_SOURCES: [&str; 3] = ["src", "../crates/layers/src", "../crates/sys/src"];

fn main() -> ExitCode {
    match stage_bubblewrap().and_then(|()| hash_sources()) {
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

fn hash_sources() -> Result<(), String> {
    let mut hasher = DefaultHasher::new();
    for directory in INIT_SOURCES {
        println!("cargo::rerun-if-changed={directory}");
        hash_tree(Path::new(directory), &mut hasher)
            .map_err(|error| format!("cannot read {directory}: {error}"))?;
    }
    println!("cargo::rustc-env=SOURCE_HASH={:016x}", hasher.finish());
    Ok(())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        return fs::read(path).map(|text| hasher.write(&text));
    }
    let mut paths = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| hash_tree(path, hasher))
}
