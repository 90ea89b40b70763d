//! The output folder: which names a build may write, atomic writes, sums and the manifest.

mod claims;
mod folder;
mod guard;
mod manifest;
mod receipt;
mod replace;

pub use claims::Claims;
pub use folder::{OutputFolder, Publication};
pub use guard::{Guard, data_files_near};
pub use manifest::{Fault, MANIFEST_NAME, Provenance, check_folder, checksum_list, manifest};
pub use receipt::Receipt;
pub use replace::{PlannedFile, PlannedOutput};
