//! What sessions must not see, so that they cannot read a configuration file or the TLS key.
//!
//! A mask is a mount, and the kernel removes it when its file is replaced, as an editor or the
//! kubelet does. So a directory that is plainly ours is hidden whole.

use std::path::{Path, PathBuf};

pub(crate) struct Hiding {
    pub paths: Vec<PathBuf>,
    /// Whether the file stays hidden when it is replaced.
    pub is_lasting: bool,
}

/// The paths to mask for `file`. `named` is the directory that `--config` names, if it names one.
pub(crate) fn hide(file: &Path, named: Option<&Path>) -> Hiding {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    let is_ours = |directory: &&Path| {
        let is_kubernetes_volume = directory.join("..data").is_symlink();
        Some(*directory) == named
            || *directory == Path::new("/etc/execd")
            || directory.ends_with(".config/execd")
            || is_kubernetes_volume
    };
    let directory = file.parent().filter(is_ours);
    let is_lasting =
        directory.is_some_and(|directory| !file.exists() || real(file).starts_with(real(directory)));
    let paths = directory.into_iter().chain((!is_lasting).then_some(file)).map(Into::into).collect();
    Hiding { paths, is_lasting }
}
