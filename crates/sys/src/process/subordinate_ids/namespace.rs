//! Makes a user namespace with ranges of ids, which only the setuid programs of shadow-utils can map.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sched::{CloneFlags, setns, unshare};

use super::ranges::Line;
use crate::IoContext;
use crate::process::host::Claim;

pub fn create(uids: &[Line], gids: &[Line]) -> io::Result<OwnedFd> {
    // They need a process in the namespace. This one waits until its input closes.
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "read line"]).env_clear().stdin(Stdio::piped());
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(unshare(CloneFlags::CLONE_NEWUSER)?)) };
    let (mut member, _claim) = start(&mut command).context("create a user namespace")?;
    let pid = member.id();
    let opened = map("newuidmap", pid, uids)
        .and_then(|()| map("newgidmap", pid, gids))
        .and_then(|()| File::open(format!("/proc/{pid}/ns/user")).context("open a user namespace"));
    member.wait()?;
    Ok(opened?.into())
}

fn start(command: &mut Command) -> io::Result<(Child, Claim)> {
    let claim = Claim::before_start();
    let child = command.spawn()?;
    let claim = claim.on(child.id().cast_signed());
    Ok((child, claim))
}

fn map(program: &str, pid: u32, lines: &[Line]) -> io::Result<()> {
    let mut command = Command::new(program);
    command.arg(pid.to_string()).args(lines.as_flattened().iter().map(u32::to_string));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let (child, _claim) = start(&mut command).context(format_args!("run {program}"))?;
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim())))
}

pub fn enter_before_exec(command: &mut Command, namespace: BorrowedFd<'static>) {
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || Ok(setns(namespace, CloneFlags::CLONE_NEWUSER)?)) };
}
