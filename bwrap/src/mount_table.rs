//! The mounts of the calling process's namespace.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::fs::lookup::RemoteMounts;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::engine_mounts;

/// The filesystems that have no server.
const LOCAL_KINDS: &str = "btrfs devtmpfs erofs ext2 ext3 ext4 f2fs ramfs rootfs squashfs tmpfs xfs zfs";

/// A mount's line in the table and, for a bind, its inode.
pub type MountIdentity = (Vec<u8>, Option<u64>);

#[derive(Debug)]
struct MountInfo {
    /// Its whole line, with its id and its options.
    line: Vec<u8>,
    device: Vec<u8>,
    /// The directory of the filesystem that is mounted.
    root: PathBuf,
    point: PathBuf,
    is_engines: bool,
    is_local: bool,
}

#[derive(Debug, Default)]
pub struct MountTable(Vec<MountInfo>);

impl MountTable {
    pub const PATH: &str = "/proc/self/mountinfo";

    pub fn read() -> io::Result<Self> {
        Ok(Self::parse(&std::fs::read(Self::PATH).context("read the mount table")?))
    }

    // The procfs crate would leave escapes in place and fail on names that are not UTF-8.
    fn parse(text: &[u8]) -> Self {
        let entry = |line: &[u8]| {
            let mut fields = line.split(|byte| *byte == b' ').skip(2);
            let (device, root, point) =
                (fields.next()?.to_vec(), unescape(fields.next()?), unescape(fields.next()?));
            let mut last_fields = fields.skip_while(|field| *field != b"-").skip(1);
            let kind = last_fields.next()?;
            let is_engines = engine_mounts::is_one(&point, kind, last_fields.next()?);
            // An overlay may lie on anything. If a container's root stalls, the daemon's own code does.
            let is_local = LOCAL_KINDS.split(' ').any(|local| local.as_bytes() == kind)
                || kind == b"overlay" && point.parent().is_none();
            Some(MountInfo { line: line.to_vec(), device, root, point, is_engines, is_local })
        };
        Self(text.split(|byte| *byte == b'\n').filter_map(entry).collect())
    }

    /// In a chroot the table lacks `/`, which then counts too.
    pub fn remote_mounts(&self) -> RemoteMounts {
        let points = self.0.iter().filter(|entry| !entry.is_local).map(|entry| entry.point.clone().into());
        let lacks_root = self.0.iter().all(|entry| entry.point.parent().is_some());
        points.chain(lacks_root.then(|| "/".into())).collect()
    }

    /// Where only container engines have mounts. A point is listed once for each.
    pub fn engine_points(&self) -> impl Iterator<Item = &Path> {
        let others: HashSet<_> =
            self.0.iter().filter(|entry| !entry.is_engines).map(|entry| &entry.point).collect();
        self.0
            .iter()
            .map(|entry| &entry.point)
            .filter(move |point| !others.contains(point))
            .map(AsRef::as_ref)
    }

    /// What tells its mounts, less those of container engines, from any others. This blocks.
    pub fn identities(&self) -> Vec<MountIdentity> {
        let identify = |entry: &MountInfo| {
            // A new bind of a file that has been replaced can have the same line as the old one.
            let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
            let inode = || statx(CWD, &entry.point, flags, StatxFlags::INO).ok().map(|stat| stat.stx_ino);
            (entry.line.clone(), entry.root.parent().and_then(|_| inode()))
        };
        self.0.iter().filter(|entry| !entry.is_engines).map(identify).collect()
    }

    /// The mount points strictly inside `directory` that lie in no other such mount.
    pub fn children(&self, directory: &Path) -> Vec<PathBuf> {
        let points = self.0.iter().map(|entry| &entry.point);
        let mut inside: Vec<_> =
            points.filter(|point| point.starts_with(directory) && *point != directory).collect();
        inside.sort();
        inside.dedup_by(|later, earlier| later.starts_with(earlier));
        inside.into_iter().cloned().collect()
    }

    /// Every path at which the file at `path` may be seen, since a filesystem can be mounted twice.
    pub fn aliases(&self, path: &Path) -> Vec<PathBuf> {
        let containing =
            self.0.iter().filter_map(|entry| Some((entry, rebase(path, &entry.point, &entry.root)?)));
        let Some((mount, in_filesystem)) = containing.max_by_key(|(entry, _)| entry.point.as_os_str().len())
        else {
            return vec![path.into()];
        };
        let same_filesystem = self.0.iter().filter(|entry| entry.device == mount.device);
        same_filesystem.filter_map(|entry| rebase(&in_filesystem, &entry.root, &entry.point)).collect()
    }
}

/// `path` with its prefix `from` replaced by `to`.
pub fn rebase(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.components().chain(path.strip_prefix(from).ok()?.components()).collect())
}

fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"1 0 8:1 / / rw - ext4 /dev/a rw\n\
        2 1 0:5 / /w/my\\040data rw - tmpfs t rw\n\
        3 2 0:6 / /w/my\\040data/inner rw - tmpfs t rw\n\
        4 1 8:1 /var /mnt/var rw - ext4 /dev/a rw\n";

    #[test]
    fn children_are_the_outermost_mounts() {
        assert_eq!(MountTable::parse(TABLE).children(Path::new("/w")), [Path::new("/w/my data")]);
    }

    #[test]
    fn only_filesystems_without_a_server_are_local() {
        let remote = |table: &[u8]| Vec::from_iter(MountTable::parse(table).remote_mounts());
        let others = b"9 1 0:7 / /n rw - nfs4 h:/ rw\n8 1 0:8 / /f rw shared:1 - fuse.ext4 ext4 rw\n\
            7 1 0:9 / /o rw - overlay o rw\n";
        assert_eq!(remote(&[others, TABLE].concat()), ["/f", "/n", "/o"]);
        assert_eq!(remote(others), ["/", "/f", "/n", "/o"]);
        assert_eq!(remote(b"1 0 0:9 / / rw - overlay o rw\n"), [""; 0]);
    }

    #[test]
    fn aliases_follow_bind_mounts() {
        let aliases = MountTable::parse(TABLE).aliases(Path::new("/var/state"));
        assert_eq!(aliases, [Path::new("/var/state"), Path::new("/mnt/var/state")]);
    }
}
