//! Links `execd-init` statically, whatever the other programs are.
//!
//! Under bubblewrap each sandbox loads it, and under `native` each forks it. Shared libraries would add
//! to the time and the memory of both.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// rustc asks the linker for these as shared libraries. A linker script of the same name, found first,
/// gives it the archives.
const SHARED_LIBRARIES: [&str; 7] = ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"];
const SCRIPT: &str = "GROUP(-l:libc.a -l:libm.a -l:libgcc_eh.a -l:libgcc.a)\n";
/// What the C compiler must have for that. Some distributions package these apart.
const NEEDED_FILES: [&str; 4] = ["libc.a", "libm.a", "libgcc_eh.a", "rcrt1.o"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name| env::var(name).unwrap_or_default();
    // The release's build is static by other means, and only it is cross-compiled.
    let is_release = !variable("EMBED_INIT").is_empty();
    println!("cargo::rerun-if-env-changed=EMBED_INIT");
    let is_native_glibc = variable("TARGET") == variable("HOST") && variable("CARGO_CFG_TARGET_ENV") == "gnu";
    if is_release || !is_native_glibc || variable("CARGO_CFG_TARGET_FEATURE").contains("crt-static") {
        return Ok(());
    }
    if let Some(missing) = NEEDED_FILES.into_iter().find(|name| !compiler_has(name)) {
        println!("cargo::warning=execd-init is linked dynamically, since the C compiler lacks {missing}");
        return Ok(());
    }
    let scripts = PathBuf::from(variable("OUT_DIR"));
    for name in SHARED_LIBRARIES {
        fs::write(scripts.join(format!("lib{name}.so")), SCRIPT)?;
    }
    println!("cargo::rustc-link-arg-bin=execd-init=-L{}", scripts.display());
    println!("cargo::rustc-link-arg-bin=execd-init=-static-pie");
    Ok(())
}

/// The compiler prints the bare name of a file that it does not find.
fn compiler_has(name: &str) -> bool {
    let found = Command::new("cc").arg(format!("-print-file-name={name}")).output();
    found.is_ok_and(|found| Path::new(String::from_utf8_lossy(&found.stdout).trim()).is_absolute())
}
