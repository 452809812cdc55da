//! Copies a regular file's content, and keeps its holes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::meta::{Meta, stat};

/// Creates `name` in `directory`, with mode 0600 and the content of `source`, which is newly opened
/// and has the status `meta`.
///
/// It copies at most `step_bytes` at a time. `before_step` is told how many bytes the next step is
/// expected to write, and can stop the copy.
pub fn copy_file<E: From<io::Error>>(
    mut source: &File,
    meta: &Meta,
    directory: impl AsFd,
    name: &OsStr,
    step_bytes: u64,
    mut before_step: impl FnMut(u64) -> Result<(), E>,
) -> Result<File, E> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let created = fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR).map_err(io::Error::from)?;
    let target = File::from(created);
    let mut copy = |data: &mut io::Take<&File>, mut expected: u64| loop {
        before_step(expected.min(step_bytes))?;
        let copied = io::copy(&mut data.by_ref().take(step_bytes), &mut &target)?;
        if copied < step_bytes {
            return Ok::<(), E>(());
        }
        expected = expected.saturating_sub(copied);
    };
    if meta.may_have_holes() {
        for_each_extent(source, meta, |start, data| {
            (&target).seek(SeekFrom::Start(start))?;
            let length = data.limit();
            copy(data, length)
        })?;
        target.set_len(source.seek(SeekFrom::End(0))?)?;
    } else {
        copy(&mut source.take(meta.size), meta.size)?;
        // A move removes the source next, so what was appended meanwhile must not be left out.
        let added = stat(source, c"").map_err(io::Error::from)?.size.saturating_sub(meta.size);
        if added > 0 {
            copy(&mut source.take(u64::MAX), added)?;
        }
    }
    Ok(target)
}

/// Gives `take` each range of a newly opened file that is not a hole, with its offset.
pub fn for_each_extent<E: From<io::Error>>(
    mut file: &File,
    meta: &Meta,
    mut take: impl FnMut(u64, &mut io::Take<&File>) -> Result<(), E>,
) -> Result<(), E> {
    if !meta.may_have_holes() {
        return take(0, &mut file.take(meta.size));
    }
    let mut end = 0;
    loop {
        let start = match fs::seek(file, fs::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            found => found.map_err(io::Error::from)?,
        };
        end = fs::seek(file, fs::SeekFrom::Hole(start)).map_err(io::Error::from)?;
        file.seek(SeekFrom::Start(start))?;
        take(start, &mut file.take(end - start))?;
    }
}
