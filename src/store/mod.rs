//! The cache: blobs named by their digest, and small records that point at them.
//!
//! Nothing is flushed to disk. Instead each blob and record is checked when it is read, so a power
//! cut costs a rebuild and never a wrong result.

mod cache;
mod layout;
mod local;
mod records;
mod remote;
mod sharing;
mod stamp;
#[cfg(test)]
mod tests;
mod upkeep;

pub use cache::{Damaged, Store};
pub use layout::RecordKind;
pub use local::CacheLock;
pub use remote::RemoteOptions;
pub use sharing::transfer_all;
pub use stamp::{Stamp, boot_id};
