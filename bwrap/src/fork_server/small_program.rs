//! `execd-init`: the fork server and init as a program of their own.
//!
//! Each sandbox forks that program or, under bubblewrap, loads it. The daemon's own is many times larger,
//! and does the same work more slowly where the small one is missing.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use memchr::memmem;

const NAME: &str = "execd-init";
/// Both ends of a sandbox's socket must be built from the same source, so the program holds this text.
pub const BUILD: &str = concat!("execd-init, built from ", env!("SOURCE_HASH"));

static EMBEDDED: OnceLock<&'static [u8]> = OnceLock::new();

/// For a daemon that holds the program in itself.
pub fn embed(program: &'static [u8]) {
    EMBEDDED.get_or_init(|| program);
}

/// This blocks.
pub fn is_present() -> bool {
    EMBEDDED.get().is_some() || find().is_some()
}

/// The embedded program, or else the one beside this.
pub fn find() -> Option<Cow<'static, [u8]>> {
    let program = EMBEDDED.get().map(|program| Cow::Borrowed(*program));
    let program = program.or_else(|| read_neighbour().ok().map(Cow::Owned))?;
    memmem::find(&program, BUILD.as_bytes()).map(|_| program)
}

fn read_neighbour() -> io::Result<Vec<u8>> {
    let own = fs::metadata("/proc/self/exe")?;
    let path = std::env::current_exe()?.with_file_name(NAME);
    // It will run with the daemon's privileges, so nobody may change it who could not change the daemon.
    let is_trusted = |meta: fs::Metadata| {
        meta.is_file()
            && meta.uid() == own.uid()
            && meta.gid() == own.gid()
            && meta.mode() & !own.mode() & 0o022 == 0
    };
    // The first check keeps a FIFO from being opened.
    let file = is_trusted(path.symlink_metadata()?).then(|| File::open(&path)).transpose()?;
    let mut file =
        file.filter(|file| file.metadata().is_ok_and(is_trusted)).ok_or(io::ErrorKind::NotFound)?;
    let mut program = Vec::new();
    file.read_to_end(&mut program).map(|_| program)
}
