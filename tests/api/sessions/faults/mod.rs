//! Full disks, clients that leave, and requests that race a delete.

mod full_disk;
mod races;
mod remount;
