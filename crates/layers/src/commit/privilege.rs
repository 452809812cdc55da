//! Removes from a commit's files what would grant privilege on the host, and reports it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;

use super::CommitReport;
use crate::attributes::{Attributes, is_privileged_xattr};

const SET_ID_BITS: u32 = 0o6000;

pub struct PrivilegeFilter<'a> {
    /// Whether the commit may keep all of it.
    pub privileged: bool,
    pub path: &'a Path,
    pub report: &'a mut CommitReport,
}

impl PrivilegeFilter<'_> {
    /// Gives a regular file those of `attributes` that it may have.
    pub fn apply(mut self, file: &File, mut attributes: Attributes) -> io::Result<()> {
        self.set_id_bits(&mut attributes);
        self.xattrs(&mut attributes);
        self.note_xattrs(attributes.apply(file)?);
        Ok(())
    }

    fn set_id_bits(&mut self, attributes: &mut Attributes) {
        if !self.privileged && attributes.mode & SET_ID_BITS != 0 {
            attributes.mode &= !SET_ID_BITS;
            self.report.note_drop(self.path, "setuid or setgid bit");
        }
    }

    pub fn xattrs(&mut self, attributes: &mut Attributes) {
        let dropped =
            attributes.xattrs.extract_if(.., |(name, _)| !self.privileged && is_privileged_xattr(name));
        let names = dropped.map(|(name, _)| name).collect();
        self.note_xattrs(names);
    }

    pub fn note_xattrs(&mut self, names: Vec<OsString>) {
        for name in names {
            self.report.note_drop(self.path, format!("attribute {}", name.display()));
        }
    }
}
