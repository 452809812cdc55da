//! How full the state directory's filesystem is. Asking never stalls the runtime.

use std::fs::File;
use std::io;
use std::sync::{Arc, OnceLock};

use rustix::fs::{StatVfs, fstatfs, fstatvfs};
use tokio::task::block_in_place;

/// These answer `statfs` from counters in memory: ext4, XFS, Btrfs, F2FS, ZFS and tmpfs.
/// Any other, such as NFS, virtiofs or FUSE, may ask a server that hangs.
const LOCAL_FILESYSTEMS: [i128; 6] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0x0102_1994];

/// Set when the state directory is opened.
static STATE_DISK: OnceLock<Arc<Disk>> = OnceLock::new();

pub struct Disk {
    /// Any file on it. Unlike a path, it needs no look-up, which could wait for a device.
    pub file: File,
    is_local: bool,
}

impl Disk {
    /// This blocks.
    pub fn open_state_disk(file: File) -> io::Result<Arc<Self>> {
        let disk = Self::of(file)?;
        Ok(STATE_DISK.get_or_init(|| Arc::new(disk)).clone())
    }

    fn of(file: File) -> io::Result<Self> {
        let is_local = LOCAL_FILESYSTEMS.contains(&fstatfs(&file)?.f_type.into());
        Ok(Self { file, is_local })
    }

    pub fn status(&self) -> Option<StatVfs> {
        self.query(|file| fstatvfs(file).ok())
    }

    /// Every run asks, so only a filesystem that can hang pays for a second thread.
    fn query<T>(&self, call: impl FnOnce(&File) -> T) -> T {
        if self.is_local { call(&self.file) } else { block_in_place(|| call(&self.file)) }
    }
}

pub fn state_disk_status() -> Option<StatVfs> {
    STATE_DISK.get()?.status()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_filesystem_that_is_not_known_to_be_local_can_hang_without_stalling_other_tasks() {
        assert!(Disk::of(File::open("/dev/shm").unwrap()).unwrap().is_local);
        let disk = Disk::of(File::open("/proc").unwrap()).unwrap();
        let hang_until_another_task_runs = |_: &File| {
            let (ran, has_run) = mpsc::channel();
            tokio::spawn(async move { ran.send(()) });
            has_run.recv_timeout(Duration::from_secs(30))
        };
        tokio::spawn(async move { disk.query(hang_until_another_task_runs) }).await.unwrap().unwrap();
    }
}
