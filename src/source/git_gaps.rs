//! The list, kept in each checkout, of the places where it has an empty folder in place of content.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::scratch;

/// Hidden, so that no glob matches it and no command gets it.
const FILE_NAME: &str = ".qbuild-gaps.json";

/// By path in the repository.
#[derive(Default, Serialize, Deserialize)]
pub struct Gaps(pub BTreeMap<String, Gap>);

#[derive(Serialize, Deserialize)]
pub enum Gap {
    /// It is fetched once a path in it is used.
    Submodule { url: Option<String>, commit: String },
    /// A link, on a system where git makes none.
    Link,
}

impl Gaps {
    pub fn read(checkout: &Path) -> Result<Self> {
        let bytes = fs_err::read(checkout.join(FILE_NAME))?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    /// Replaces a file or link of the repository that has the same name.
    pub fn write(&self, checkout: &Path) -> Result<()> {
        let bytes = serde_json::to_vec(self)?;
        Ok(scratch::write_whole(&checkout.join(FILE_NAME), &bytes)?)
    }
}
