//! The step between the daemon and the isolator.
//!
//! Init mounts host paths that the sandbox hides or shows read-only. So before the isolator runs,
//! this step takes a private copy of the host's mount namespace, which init inherits as a
//! descriptor. A daemon that may not mount gets the right to here, from a user namespace.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags, open, openat};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};

use super::INIT_COMMAND;
use crate::bubblewrap::PROGRAM_ON_STDOUT;
use crate::{Context, descriptor_path};

/// What this step hands to init.
pub struct Entry {
    pub host_namespace: OwnedFd,
    pub in_user_namespace: bool,
}

impl Entry {
    pub fn recover(arguments: &[OsString], inherited: Vec<OwnedFd>) -> io::Result<Self> {
        let malformed = || io::Error::other("only the daemon may start a sandbox's init");
        let [number, privilege] = arguments else { return Err(malformed()) };
        let host_namespace = inherited.into_iter().find(|fd| *number == *fd.as_raw_fd().to_string());
        Ok(Self {
            host_namespace: host_namespace.ok_or_else(malformed)?,
            in_user_namespace: privilege == "userns",
        })
    }
}

/// Replaces this process with `isolator`, a command line that lacks only the program to run.
pub fn enter(isolator: Vec<OsString>, inherited: Vec<OwnedFd>) -> io::Result<()> {
    drop(inherited);
    let (program, arguments) =
        isolator.split_first().ok_or_else(|| io::Error::other("no isolator was named"))?;
    let (uid, gid) = (geteuid(), getegid());
    let may_mount = crate::may_mount();
    if !may_mount {
        unshare(CloneFlags::CLONE_NEWUSER)
            .step("create a user namespace, which a daemon that is not root with CAP_SYS_ADMIN needs")?;
        map_own_ids(&File::open("/proc")?.into(), (0, uid.as_raw()), (0, gid.as_raw()))
            .step("map ids in a user namespace")?;
    }
    unshare(CloneFlags::CLONE_NEWNS).step("create a mount namespace")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .step("make the mounts private")?;

    // Both survive exec. Starting init by descriptor works even if its file is hidden or replaced.
    let host_namespace = open("/proc/self/ns/mnt", OFlags::RDONLY, Mode::empty())?;
    let binary = open("/proc/self/exe", OFlags::PATH, Mode::empty())?;
    let in_memory = (program == PROGRAM_ON_STDOUT).then(|| io::stdout().as_fd().try_clone_to_owned());
    let in_memory = in_memory.transpose()?;
    let error = Command::new(in_memory.as_ref().map_or(program.into(), descriptor_path))
        .arg0("bwrap")
        .stdout(Stdio::null())
        .args(arguments)
        .arg(descriptor_path(&binary))
        .args([
            INIT_COMMAND,
            &host_namespace.as_raw_fd().to_string(),
            if may_mount { "root" } else { "userns" },
        ])
        .exec();
    Err(error).step(format_args!("run {program:?}"))
}

/// Maps one uid and one gid, each given as inside and outside, in the caller's new user namespace.
pub fn map_own_ids(proc: &OwnedFd, uid: (u32, u32), gid: (u32, u32)) -> io::Result<()> {
    let line = |(inside, outside)| format!("{inside} {outside} 1");
    for (name, text) in
        [("self/setgroups", "deny".into()), ("self/uid_map", line(uid)), ("self/gid_map", line(gid))]
    {
        rustix::io::write(
            openat(proc, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?,
            text.as_bytes(),
        )?;
    }
    Ok(())
}
