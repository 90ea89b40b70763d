//! From the locations in a recipe to digests, and from digests back to bytes.

mod artifact;
mod declared;
mod finder;
mod hashing;
mod pins;
mod sample_group;
mod sample_search;
mod sample_set;
mod sha256;
mod source_files;
mod storage;

pub use artifact::Artifact;
pub use declared::{DeclaredInput, LocalFile, first_on_disk};
pub use finder::{PublishedSource, SourceFinder, StepFiles, recipe_hub};
pub use pins::{PinUpdate, pin_everything, update_pins, used_pins};
pub use sample_group::{Decoding, GroupShare, ModelPart, SampleGroup};
pub use sample_set::SampleSet;
pub use sha256::file_sha256;
pub use source_files::{ArtifactKind, SourceFiles, data_file_of, require_beside};
pub use storage::{Answer, ArtifactStorage};
