//! The store of images and snapshots, and the registry client.
//!
//! | To see how | Read |
//! |---|---|
//! | a layer becomes files | `store/pipeline`, `tar_reader`, `unpack/` |
//! | layers become an image, and get a name | `store/ingest`, `store/names` |
//! | an archive is read and written | `load`, `store/export` |
//! | an image is pulled and pushed | `registry/` |
//! | a snapshot is stored, and becomes an ordinary image | `store/snapshot/` |
//! | a restart finds the images again | `store/recover` |

mod allowance;
mod compression;
mod digest;
mod error;
mod load;
pub mod oci;
mod reference;
pub mod registry;
mod store;
mod tar_reader;
mod unpack;

pub use self::allowance::Allowance;
pub use self::digest::Digest;
pub use self::error::ImageError;
pub use self::oci::{Config, Descriptor, Index, Manifest};
pub use self::reference::Reference;
pub use self::store::snapshot::{Description, NewSnapshot, OverlayFacts, Snapshot, check_snapshot_name};
pub use self::store::{Blob, Export, Image, Ingest, Layer, Listed, NewImage, Stats, Store};
pub use self::unpack::{Unpacked, unpack};
