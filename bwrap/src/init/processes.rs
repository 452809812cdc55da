//! Counts, signals and inspects the processes of the sandbox, through its own `/proc`.

use std::path::Path;
use std::{fs, io};

use execd_sys::process::table::{all, pids, thread_states};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::io::Errno;

const MAX_NAMED_USERS: usize = 8;
pub const EVERYONE: Pid = Pid::from_raw(-1);

/// Init does not count either. If they cannot be listed, there may be any number.
pub fn count_besides(pid: Option<i32>) -> usize {
    pids(CWD, "/proc").map_or(usize::MAX, |pids| pids.filter(|found| Some(*found) != pid).count())
}

pub fn signal(pid: i32, signal: Signal) {
    // It fails only if the process has just exited.
    let _ = kill(Pid::from_raw(pid), signal);
}

pub fn stop_all() {
    let _ = kill(EVERYONE, Signal::SIGSTOP);
}

pub fn kill_all() {
    let _ = kill(EVERYONE, Signal::SIGKILL);
}

/// Names the processes with a directory, fd or shared mapping on one of
/// `mounts`. One that cannot be inspected counts too.
pub fn mount_users(mounts: &[u64], shell: Option<i32>) -> Vec<String> {
    let is_on_mount = |path: &Path| match statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID) {
        Ok(stat) => mounts.contains(&stat.stx_mnt_id),
        Err(errno) => errno != Errno::NOENT,
    };
    let is_user = |process: &Process| -> io::Result<bool> {
        let directory = Path::new("/proc").join(process.pid.to_string());
        // The idle shell waits in `/`, and is sent back into the new mount before its next run.
        if Some(process.pid) != shell && ["cwd", "root"].iter().any(|name| is_on_mount(&directory.join(name)))
        {
            return Ok(true);
        }
        if fs::read_dir(directory.join("fd"))?.flatten().any(|fd| is_on_mount(&fd.path())) {
            return Ok(true);
        }
        let maps = String::from_utf8_lossy(&fs::read(directory.join("maps"))?).into_owned();
        let shared = maps.lines().filter(|line| {
            line.split(' ').nth(1).is_some_and(|mode| mode.starts_with("rw") && mode.ends_with('s'))
        });
        Ok(shared.filter_map(|line| Some(&line[line.find('/')?..])).any(|path| is_on_mount(Path::new(path))))
    };
    let name = |process: Process| {
        format!("{} (pid {})", process.stat().map(|stat| stat.comm).unwrap_or_default(), process.pid)
    };
    let alive = all().filter(|process| thread_states(process).next().is_some());
    alive.filter(|process| is_user(process).unwrap_or(true)).take(MAX_NAMED_USERS).map(name).collect()
}
