//! A real terminal, with a user at it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::User;
use crate::support::TIMEOUT;

pub struct Screen {
    master: File,
    child: Child,
    unread: String,
}

impl Screen {
    pub fn open(user: &User, code: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let slave = ioctl_tiocgptpeer(&master, flags).unwrap();
        resize(&master, 100, 30);
        // Tests that run as a background job inherit an ignored SIGINT.
        let mut command = user.command("env --default-signal=INT setsid --ctty", code);
        command.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave);
        Self { master, child: command.spawn().unwrap(), unread: String::new() }
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        resize(&self.master, columns, rows);
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads on past `wanted`, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, wanted: &str) -> String {
        while !self.unread.contains(wanted) {
            assert!(self.read(), "no {wanted:?} in {:?}", self.unread);
        }
        let (before, after) = self.unread.split_once(wanted).map(|(a, b)| (a.into(), b.into())).unwrap();
        self.unread = after;
        before
    }

    /// False at the end of the output, or of our timeout.
    fn read(&mut self) -> bool {
        let mut chunk = [0; 4096];
        let ready = poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&TIMEOUT.try_into().unwrap()));
        let length = if ready == Ok(1) { self.master.read(&mut chunk).unwrap_or(0) } else { 0 };
        self.unread += &String::from_utf8_lossy(&chunk[..length]);
        length > 0
    }

    /// The exit code, once the terminal is back in its usual mode.
    #[track_caller]
    pub fn finish(mut self) -> i32 {
        while self.read() {}
        let modes = tcgetattr(&self.master).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ICANON | LocalModes::ECHO), "it is raw after {:?}", self.unread);
        crate::support::eventually("it exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code().unwrap()
    }
}

fn resize(master: &File, columns: u16, rows: u16) {
    tcsetwinsize(master, Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
