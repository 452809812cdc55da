//! The users and groups of a root other than the host's, read from its `/etc/passwd` and `/etc/group`.
//! The C library cannot be asked, since it would read the host's files.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstat, fstatfs, openat2};
use rustix::io::Errno;

use crate::fd::fd_path;
use crate::text::to_utf8;

pub const PASSWD: &str = "/etc/passwd";
pub const GROUP: &str = "/etc/group";
/// Room for some 50,000 accounts.
const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    pub gid: u32,
    pub members: Vec<String>,
}

/// Where two entries share a name or an id, the first counts.
#[derive(Clone, Debug, Default)]
pub struct Accounts {
    users: Vec<User>,
    groups: Vec<Group>,
}

impl Accounts {
    /// Lines that are no entry are skipped, as the C library skips them.
    pub fn parse(passwd: &[u8], group: &[u8]) -> Self {
        let user = |fields: &[&str]| {
            Some(User {
                name: (*fields.first()?).into(),
                uid: parse_id(fields.get(2)?)?,
                gid: parse_id(fields.get(3)?)?,
                home: fields.get(5).copied().unwrap_or_default().into(),
            })
        };
        let one_group = |fields: &[&str]| {
            let members = fields.get(3).copied().unwrap_or_default().split(',');
            Some(Group {
                name: (*fields.first()?).into(),
                gid: parse_id(fields.get(2)?)?,
                members: members.filter(|name| !name.is_empty()).map(Into::into).collect(),
            })
        };
        Self { users: entries(passwd, user), groups: entries(group, one_group) }
    }

    /// `open` gives the regular file at a path, or `None` if there is none. This blocks.
    pub fn read(open: impl Fn(&Path) -> io::Result<Option<File>>) -> io::Result<Self> {
        let read = |path: &str| {
            let mut text = Vec::new();
            if let Some(file) = open(Path::new(path))? {
                file.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)?;
            }
            if text.len() as u64 > MAX_FILE_BYTES {
                return Err(io::Error::other(format!("{path} is larger than {MAX_FILE_BYTES} bytes")));
            }
            Ok(text)
        };
        Ok(Self::parse(&read(PASSWD)?, &read(GROUP)?))
    }

    /// Reads the files under the open directory `root`, which no symlink can lead out of. This blocks.
    pub fn read_in(root: impl AsFd) -> io::Result<Self> {
        Self::read(|path| {
            let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            let file = match openat2(&root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
                opened => opened?,
            };
            // A FIFO would never answer, and procfs would answer with the daemon's rights.
            let is_regular = FileType::from_raw_mode(fstat(&file)?.st_mode).is_file()
                && fstatfs(&file)?.f_type != PROC_SUPER_MAGIC;
            is_regular.then(|| File::open(fd_path(&file))).transpose()
        })
    }

    pub fn user(&self, uid: u32) -> Option<&User> {
        self.users.iter().find(|user| user.uid == uid)
    }

    pub fn user_named(&self, name: &str) -> Option<&User> {
        self.users.iter().find(|user| user.name == name)
    }

    pub fn group(&self, gid: u32) -> Option<&Group> {
        self.groups.iter().find(|group| group.gid == gid)
    }

    pub fn group_named(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.name == name)
    }

    /// The groups that a login gives: `gid`, and then those that list the user as a member.
    pub fn groups_of(&self, uid: u32, gid: u32) -> Vec<u32> {
        let name = self.user(uid).map(|user| &user.name);
        let listed = self.groups.iter().filter(|group| name.is_some_and(|name| group.members.contains(name)));
        let mut others: Vec<_> = listed.map(|group| group.gid).filter(|other| *other != gid).collect();
        others.sort_unstable();
        others.dedup();
        [vec![gid], others].concat()
    }
}

/// A uid or gid in decimal. The highest number is none, since system calls take it for "unchanged".
pub fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn entries<T>(file: &[u8], parse: impl Fn(&[&str]) -> Option<T>) -> Vec<T> {
    let text = to_utf8(file);
    let text = String::from_utf8_lossy(&text);
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with('#') && !line.contains('\0'));
    lines.filter_map(|line| parse(&line.split(':').collect::<Vec<_>>())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_found_among_lines_that_are_none() {
        let passwd = "\u{feff}root:x:0:0::/root:/bin/sh\r\n\r\n# a:x:1:1::/:\nbroken\nmax:x:4294967295:0::/:\n\
            app:x:1000:100::/home/app:/bin/sh\nagain:x:1000:7::/:";
        let accounts =
            Accounts::parse(passwd.as_bytes(), b"users:x:100:app\nwheel:x:10:root,app\r\nnone:x:5:\n");
        assert_eq!(accounts.user(0).unwrap().name, "root");
        assert_eq!(accounts.user(1000).unwrap().home, Path::new("/home/app"));
        assert_eq!((accounts.user(1), accounts.user_named("max")), (None, None));
        assert_eq!(accounts.group_named("wheel").unwrap().gid, 10);
        assert_eq!(accounts.groups_of(1000, 100), [100, 10]);
        assert_eq!(accounts.groups_of(77, 77), [77]);
    }
}
