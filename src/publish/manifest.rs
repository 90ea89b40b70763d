//! `qbuild-manifest.json`, which says what each output was made from and how. It holds no path and no time.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::record::is_inside_folder;
use crate::digest::sha256;
use crate::paths::{files_matching, with_slashes};

pub const MANIFEST_NAME: &str = "qbuild-manifest.json";
const VERSION: u32 = 1;

/// How an output came about. The manifest holds it without looking inside.
pub type Provenance = serde_json::Map<String, Value>;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    version: u32,
    pub outputs: BTreeMap<String, ManifestEntry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ManifestEntry {
    /// The output itself, and its data files.
    pub files: BTreeMap<String, FileSum>,
    #[serde(flatten)]
    pub provenance: Provenance,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct FileSum {
    pub bytes: u64,
    pub sha256: String,
}

#[derive(Serialize)]
pub struct Fault {
    pub file: String,
    /// `missing`, `changed`, or `unlisted` for a file that the manifest does not know.
    pub fault: &'static str,
}

impl Default for Manifest {
    fn default() -> Self {
        Self {
            version: VERSION,
            outputs: BTreeMap::new(),
        }
    }
}

impl Manifest {
    pub fn read(path: &Path) -> Result<Self> {
        let damaged = || format!("{} is damaged", path.display());
        let text = fs_err::read_to_string(path)?;
        let json: Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(damaged)?;
        ensure!(
            json["version"]
                .as_u64()
                .is_none_or(|version| version <= VERSION.into()),
            "{} needs a newer qbuild",
            path.display()
        );
        serde_json::from_value(json).with_context(damaged)
    }

    pub fn to_text(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    pub fn into_files(self) -> impl Iterator<Item = (String, FileSum)> {
        self.outputs.into_values().flat_map(|entry| entry.files)
    }
}

/// Compares a folder with its manifest. Returns the number of files listed, and what differs.
pub fn check_folder(folder: &Path) -> Result<(usize, Vec<Fault>)> {
    let path = folder.join(MANIFEST_NAME);
    ensure!(
        path.is_file(),
        "{} has no {MANIFEST_NAME}; build with `--manifest` to get one",
        folder.display()
    );
    let listed: BTreeMap<String, FileSum> = Manifest::read(&path)?.into_files().collect();
    let mut faults: Vec<Fault> = listed
        .par_iter()
        .filter_map(|(name, sum)| check_file(folder, name, sum).transpose())
        .collect::<Result<_>>()?;
    for path in files_matching(folder, "**/*")? {
        let file = with_slashes(&path);
        if file != MANIFEST_NAME && !listed.contains_key(&file) {
            faults.push(Fault {
                file,
                fault: "unlisted",
            });
        }
    }
    Ok((listed.len(), faults))
}

fn check_file(folder: &Path, name: &str, sum: &FileSum) -> Result<Option<Fault>> {
    ensure!(
        is_inside_folder(name),
        "the manifest lists `{name}`, which is outside the folder"
    );
    let path = folder.join(name);
    let fault = if !path.is_file() {
        "missing"
    } else if path.metadata()?.len() != sum.bytes || sha256(&path)? != sum.sha256 {
        "changed"
    } else {
        return Ok(None);
    };
    Ok(Some(Fault {
        file: name.to_owned(),
        fault,
    }))
}
