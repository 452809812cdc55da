//! A file's status, from `statx`.

use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, FileType, StatxAttributes, StatxFlags};
use rustix::path::Arg;

use super::time::{Time, Times};

#[derive(Clone, Debug)]
pub struct Meta {
    pub kind: FileType,
    /// The permission, set-id and sticky bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    /// The bytes that it takes on disk.
    pub allocated: u64,
    /// The device of its filesystem.
    pub dev: u64,
    pub inode: u64,
    pub links: u32,
    /// For a device node, its major and minor number.
    pub rdev: (u32, u32),
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
    /// When it was created, if its filesystem records that.
    pub btime: Option<Time>,
    pub mount_id: u64,
    pub is_mount_point: bool,
}

/// The status of `name` in `directory`, or of `directory` itself if the name is empty. It follows no
/// symlink at the end of `name`.
pub fn stat(directory: impl AsFd, name: impl Arg) -> rustix::io::Result<Meta> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
    let fields = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    let status = fs::statx(directory, name, flags, fields)?;
    Ok(Meta {
        kind: FileType::from_raw_mode(status.stx_mode.into()),
        mode: u32::from(status.stx_mode) & 0o7777,
        uid: status.stx_uid,
        gid: status.stx_gid,
        size: status.stx_size,
        allocated: status.stx_blocks.saturating_mul(512),
        dev: fs::makedev(status.stx_dev_major, status.stx_dev_minor),
        inode: status.stx_ino,
        links: status.stx_nlink,
        rdev: (status.stx_rdev_major, status.stx_rdev_minor),
        atime: status.stx_atime.into(),
        mtime: status.stx_mtime.into(),
        ctime: status.stx_ctime.into(),
        btime: (status.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| status.stx_btime.into()),
        mount_id: status.stx_mnt_id,
        is_mount_point: status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
    })
}

impl Meta {
    pub fn is_dir(&self) -> bool {
        self.kind.is_dir()
    }

    /// Whether the two describe one file, through whichever mounts.
    pub fn is_same_file(&self, other: &Self) -> bool {
        self.dev == other.dev && self.inode == other.inode
    }

    pub fn may_have_holes(&self) -> bool {
        self.allocated < self.size
    }

    /// Whether it is a directory whose last change was to its entries. That sets both its ctime and
    /// its mtime, whereas a rename or a chmod sets only the ctime.
    pub fn only_gained_or_lost_entries(&self) -> bool {
        self.is_dir() && self.ctime == self.mtime
    }

    /// Whether its filesystem seems to keep only whole seconds.
    pub fn has_coarse_times(&self) -> bool {
        self.ctime.1 == 0
    }

    /// Its ctime, or the end of that second if the filesystem keeps only whole seconds.
    pub fn latest_ctime(&self) -> Time {
        if self.has_coarse_times() { Time(self.ctime.0, 999_999_999) } else { self.ctime }
    }

    pub fn has_mode_and_owner_of(&self, other: &Self) -> bool {
        (self.mode, self.uid, self.gid) == (other.mode, other.uid, other.gid)
    }

    /// Whether it is the device node 0:0, by which an overlay records a deletion.
    pub fn is_whiteout(&self) -> bool {
        self.kind == FileType::CharacterDevice && self.rdev == (0, 0)
    }

    pub fn times(&self) -> Times {
        Times { atime: self.atime, mtime: self.mtime }
    }
}
