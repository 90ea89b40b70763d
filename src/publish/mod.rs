//! The output folder: which names a build may write, atomic writes, who owns each file, sums and the manifest.

mod adopt;
mod card;
mod checksums;
mod claims;
mod condition;
mod config;
mod displace;
mod findings;
mod folder;
mod guard;
mod inventory;
mod listings;
mod manifest;
mod owner;
mod publication;
mod readers;
mod receipt;
mod record;
mod replace;
mod staging;
mod tidy;

pub use claims::Claims;
pub use findings::Findings;
pub use folder::OutputFolder;
pub use guard::Guard;
pub use inventory::{Inventory, PresentModel};
pub use manifest::{Fault, MANIFEST_NAME, Provenance, check_folder};
pub use publication::Publication;
pub use receipt::Receipt;
pub use record::OutputKind;
pub use replace::{PlannedFile, PlannedOutput};
pub use tidy::Removal;
