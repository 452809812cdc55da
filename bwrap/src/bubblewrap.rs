//! The bubblewrap back end.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::{Base, Context, Isolator, Launch, init};

const OLDEST_VERSION: [u32; 2] = [0, 8];

pub struct Bubblewrap {
    program: PathBuf,
    version: String,
}

impl Bubblewrap {
    /// Looks for `program`, on PATH if it is a bare name, and checks its version.
    pub fn find(program: &Path) -> io::Result<Self> {
        let program = if program.components().count() > 1 {
            std::path::absolute(program)?
        } else {
            let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
            std::env::split_paths(&search)
                .map(|directory| directory.join(program))
                .find(|path| path.is_absolute() && path.is_file())
                .ok_or_else(|| io::Error::other(format!("{program:?} is not on PATH; install bubblewrap")))?
        };
        let output = std::process::Command::new(&program).arg("--version").output();
        let text =
            String::from_utf8_lossy(&output.step(format_args!("run {program:?}"))?.stdout).into_owned();
        let version = text.trim().trim_start_matches("bubblewrap ").to_owned();
        let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
        if numbers.as_slice() < OLDEST_VERSION.as_slice() {
            return Err(io::Error::other(format!(
                "{program:?} is version {version:?}; bubblewrap 0.8 is needed"
            )));
        }
        Ok(Self { program, version })
    }
}

impl Isolator for Bubblewrap {
    fn name(&self) -> &'static str {
        "bwrap"
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn launch(&self, base: &Base, socket: OwnedFd) -> io::Result<Launch> {
        // The environment is empty from the start, or it would stay readable in /proc.
        tokio::process::Command::new("/proc/self/exe")
            .arg0("execd")
            .arg(init::ENTER_COMMAND)
            .arg(&self.program)
            .args(arguments(base, hidden_resolver()))
            .env_clear()
            .stdin(socket)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .map(Launch)
            .step("start bubblewrap")
    }
}

/// The file behind `/etc/resolv.conf` and the place to show it, if the link leads into `/run`.
fn hidden_resolver() -> Option<(PathBuf, PathBuf)> {
    let file = std::fs::canonicalize("/etc/resolv.conf").ok()?;
    let first_hop = Path::new("/etc").join(std::fs::read_link("/etc/resolv.conf").ok()?);
    let plain_hop =
        first_hop.strip_prefix("/etc/..").map_or(first_hop.clone(), |rest| Path::new("/").join(rest));
    let in_run =
        plain_hop.strip_prefix("/var/run").map_or(plain_hop.clone(), |rest| Path::new("/run").join(rest));
    let place = [in_run, file.clone()].into_iter().find(|path| path.starts_with("/run"))?;
    Some((file, place))
}

/// A later mount covers an earlier one, so the order of these segments is fixed. Init adds the
/// rest after them: home, workspaces, binds, masks, and then identity and seccomp for each process.
fn arguments(base: &Base, resolver: Option<(PathBuf, PathBuf)>) -> Vec<OsString> {
    let size = base.scratch_bytes.to_string();
    let size: &[&str] = if base.scratch_bytes == 0 { &[] } else { &["--size", &size] };
    let scratch = |path| [size, &["--perms", "1777", "--tmpfs", path]].concat();

    // There is no --die-with-parent: init exits when the daemon's end of its socket closes.
    let mut words = vec!["--unshare-pid", "--unshare-uts", "--unshare-ipc", "--hostname", "sandbox"];
    if !base.share_net {
        words.push("--unshare-net");
    }
    words.extend(["--as-pid-1", "--chdir", "/"]);
    words.extend(["--ro-bind", "/", "/"]);
    words.extend(if base.share_tmp { vec!["--bind", "/tmp", "/tmp"] } else { scratch("/tmp") });
    words.extend([size, &["--tmpfs", "/run"]].concat());
    words.extend(["--dev", "/dev"]);
    words.extend(scratch("/dev/shm"));
    words.extend(["--proc", "/proc"]);

    let mut arguments: Vec<OsString> = words.into_iter().map(Into::into).collect();
    if let Some((file, place)) = resolver {
        let mut parents: Vec<_> = place.ancestors().skip(1).take_while(|parent| *parent != "/run").collect();
        // Parents that bubblewrap makes by itself come out 0700.
        while let Some(parent) = parents.pop() {
            arguments.extend(["--dir".into(), parent.into()]);
        }
        arguments.extend(["--ro-bind".into(), file.into(), place.into()]);
    }
    arguments.push("--".into());
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Identity;

    fn line(share_tmp: bool, share_net: bool) -> String {
        let identity = Identity { uid: 0, gid: 0, mapped: false };
        let base = Base {
            share_net,
            share_tmp,
            identity,
            home: None,
            scratch_bytes: 0,
            limits: crate::Limits::default(),
        };
        arguments(&base, None).join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn segments_come_in_a_fixed_order() {
        for (share_tmp, share_net) in [(false, false), (false, true), (true, false), (true, true)] {
            let line = line(share_tmp, share_net);
            let segments =
                ["--unshare-pid", "--ro-bind / /", " /tmp ", "--tmpfs /run", "--dev /dev", "--proc /proc"];
            assert!(segments.map(|segment| line.find(segment).expect(segment)).is_sorted(), "{line}");
            assert_eq!(line.contains("--unshare-net"), !share_net);
        }
    }

    #[test]
    fn tmp_is_either_private_or_shared() {
        for share_tmp in [false, true] {
            let line = line(share_tmp, true);
            assert_eq!(line.contains("--bind /tmp /tmp"), share_tmp);
            assert_eq!(line.contains("--tmpfs /tmp"), !share_tmp);
        }
    }
}
