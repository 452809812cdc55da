//! The bubblewrap back end.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::{Base, Context, Isolator, Launch, descriptor_path, init};

const OLDEST_VERSION: [u32; 2] = [0, 8];
const USUAL_NAME: &str = "bwrap";
/// In place of a path, this tells the step before bubblewrap that its standard output is the
/// program. Passing any other descriptor would rule out `posix_spawn`.
pub(crate) const PROGRAM_ON_STDOUT: &str = "-";
/// Empty, unless the build named a program to embed.
static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bwrap"));

pub struct Bubblewrap {
    program: PathBuf,
    /// The embedded program. Every sandbox runs this one copy, and so shares its pages.
    in_memory: Option<File>,
    version: String,
}

impl Bubblewrap {
    /// Looks for `program` and checks its version. `bwrap` means the embedded one, if there is one
    /// and the host lets it run. Otherwise a bare name is looked up on PATH.
    pub fn find(program: &Path) -> io::Result<Self> {
        // The smallest images lack these, and bubblewrap cannot make them under its read-only root.
        for (mount_point, mode) in [("/run", 0o755), ("/tmp", 0o1777)] {
            let _ = fs::create_dir(mount_point)
                .and_then(|()| fs::set_permissions(mount_point, Permissions::from_mode(mode)));
        }
        if EMBEDDED.is_empty() || program != USUAL_NAME {
            return Self::installed(program);
        }
        Self::from_bytes(EMBEDDED).or_else(|cause| {
            Self::installed(program).map_err(|error| {
                io::Error::other(format!("the embedded bubblewrap does not run ({cause}), and {error}"))
            })
        })
    }

    fn installed(program: &Path) -> io::Result<Self> {
        let program = if program.components().count() > 1 {
            std::path::absolute(program)?
        } else {
            let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
            std::env::split_paths(&search)
                .map(|directory| directory.join(program))
                .find(|path| path.is_absolute() && path.is_file())
                .ok_or_else(|| io::Error::other(format!("{program:?} is not on PATH; install bubblewrap")))?
        };
        Ok(Self { version: checked_version(&program)?, program, in_memory: None })
    }

    /// A sealed file in memory needs no writable directory, and nothing can swap or change it.
    fn from_bytes(bytes: &[u8]) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        // Kernels before 6.3 refuse EXEC, and later ones may need it.
        let made =
            memfd_create(USUAL_NAME, flags | MemfdFlags::EXEC).or_else(|_| memfd_create(USUAL_NAME, flags));
        let mut file = File::from(made.step("create a file in memory")?);
        file.write_all(bytes)?;
        fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
        let version = checked_version(&descriptor_path(&file))?;
        Ok(Self { program: PROGRAM_ON_STDOUT.into(), in_memory: Some(file), version })
    }
}

fn checked_version(program: &Path) -> io::Result<String> {
    let output = std::process::Command::new(program).arg("--version").output();
    let text = String::from_utf8_lossy(&output.step(format_args!("run {program:?}"))?.stdout).into_owned();
    let version = text.trim().trim_start_matches("bubblewrap ").to_owned();
    let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    if numbers.as_slice() < OLDEST_VERSION.as_slice() {
        return Err(io::Error::other(format!(
            "{program:?} is version {version:?}; bubblewrap 0.8 is needed"
        )));
    }
    Ok(version)
}

impl Isolator for Bubblewrap {
    fn name(&self) -> &'static str {
        "bwrap"
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn launch(&self, base: &Base, socket: OwnedFd) -> io::Result<Launch> {
        let program = self.in_memory.as_ref().map(File::try_clone).transpose()?;
        // The environment is empty from the start, or it would stay readable in /proc.
        tokio::process::Command::new("/proc/self/exe")
            .arg0("execd")
            .arg(init::ENTER_COMMAND)
            .arg(&self.program)
            .args(arguments(base, hidden_resolver()))
            .env_clear()
            .stdin(socket)
            .stdout(program.map_or_else(Stdio::null, Stdio::from))
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .map(Launch)
            .step("start bubblewrap")
    }
}

/// The file behind `/etc/resolv.conf` and the place to show it, if the link leads into `/run`.
fn hidden_resolver() -> Option<(PathBuf, PathBuf)> {
    let file = fs::canonicalize("/etc/resolv.conf").ok()?;
    let first_hop = Path::new("/etc").join(fs::read_link("/etc/resolv.conf").ok()?);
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
    fn a_program_in_memory_runs_and_cannot_be_changed() {
        let installed = Bubblewrap::installed(USUAL_NAME.as_ref()).unwrap();
        let embedded = Bubblewrap::from_bytes(&fs::read(&installed.program).unwrap()).unwrap();
        assert_eq!(embedded.version, installed.version);
        assert!(fs::write(descriptor_path(embedded.in_memory.as_ref().unwrap()), "other").is_err());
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
