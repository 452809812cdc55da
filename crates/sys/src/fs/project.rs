//! The project ids by which XFS and ext4 keep a quota for a tree. See ioctl_xfs_fsgetxattr(2).
#![allow(unsafe_code)]

use std::os::fd::AsFd;

use rustix::ioctl::{Getter, Opcode, ioctl, opcode};

/// The kernel's `fsxattr`.
#[repr(C)]
struct Attributes {
    flags: u32,
    extent_size: u32,
    extents: u32,
    project: u32,
    copy_on_write_extent_size: u32,
    padding: [u8; 8],
}

const GET_ATTRIBUTES: Opcode = opcode::read::<Attributes>(b'X', 31);
const INHERITS_PROJECT: u32 = 0x200;

/// The project that the directory's new entries get, if any. No file of another can be renamed into it.
pub fn inherited_project(directory: impl AsFd) -> Option<u32> {
    // SAFETY: `FS_IOC_FSGETXATTR` fills in one `fsxattr`, which `Attributes` is laid out as.
    let attributes = unsafe { ioctl(directory, Getter::<GET_ATTRIBUTES, Attributes>::new()) }.ok()?;
    (attributes.flags & INHERITS_PROJECT != 0).then_some(attributes.project)
}
