//! The store of images and snapshots, and the registry client.
