//! Full disks, clients that leave, and requests that race a delete.
