//! A workspace that is removed, replaced or swapped for a symlink.
