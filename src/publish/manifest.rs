//! The files that describe a folder: a list of SHA-256 sums, and `qbuild-manifest.json`, which says what
//! each output was made from and how. Neither holds a path or a time.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::receipt::Receipt;
use crate::digest::sha256;
use crate::paths::{files_matching, with_slashes};

pub const MANIFEST_NAME: &str = "qbuild-manifest.json";
const VERSION: u32 = 1;

/// How an output came about. The manifest holds it without looking inside.
pub type Provenance = serde_json::Map<String, Value>;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    outputs: BTreeMap<String, ManifestEntry>,
}

#[derive(Serialize, Deserialize)]
struct ManifestEntry {
    /// The output itself, and its data files.
    files: BTreeMap<String, FileSum>,
    #[serde(flatten)]
    provenance: Provenance,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct FileSum {
    bytes: u64,
    sha256: String,
}

#[derive(Serialize)]
pub struct Fault {
    pub file: String,
    /// `missing`, `changed`, or `unlisted` for a file that the manifest does not know.
    pub fault: &'static str,
}

/// The text for `sha256sum -c`. It takes each file's sum if that is known, and works out the others.
pub fn checksum_list(folder: &Path, files: BTreeMap<String, Option<String>>) -> Result<String> {
    let mut text = String::new();
    for (name, known) in files {
        let sum = match known {
            Some(sum) => sum,
            None => sha256(&folder.join(&name))?,
        };
        text += &format!("{sum}  {name}\n");
    }
    Ok(text)
}

/// The manifest for what a run published. Each `left_out` output, which its targets did not cover,
/// keeps its entry if that is still true of its files.
pub fn manifest(
    folder: &Path,
    published: Vec<(&Receipt, Provenance)>,
    left_out: &[Receipt],
) -> Result<String> {
    let mut earlier = read(folder)
        .map(|manifest| manifest.outputs)
        .unwrap_or_default();
    let mut outputs = BTreeMap::new();
    for receipt in left_out {
        if let Some(entry) = earlier.remove(receipt.name())
            && entry.files == sums(receipt)
        {
            outputs.insert(receipt.name().to_owned(), entry);
        }
    }
    for (receipt, provenance) in published {
        let files = sums(receipt);
        outputs.insert(
            receipt.name().to_owned(),
            ManifestEntry { files, provenance },
        );
    }
    let manifest = Manifest {
        version: VERSION,
        outputs,
    };
    Ok(serde_json::to_string_pretty(&manifest)? + "\n")
}

fn sums(receipt: &Receipt) -> BTreeMap<String, FileSum> {
    let mut sums = BTreeMap::new();
    for file in &receipt.files {
        let sha256 = file.sha256.clone().unwrap_or_default();
        sums.insert(
            file.name.clone(),
            FileSum {
                bytes: file.bytes,
                sha256,
            },
        );
    }
    sums
}

fn read(folder: &Path) -> Result<Manifest> {
    let path = folder.join(MANIFEST_NAME);
    ensure!(
        path.is_file(),
        "{} has no {MANIFEST_NAME}; build with `--manifest` to get one",
        folder.display()
    );
    let damaged = || format!("{} is damaged", path.display());
    let text = fs_err::read_to_string(&path)?;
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

/// Compares a folder with its manifest. Returns the number of files listed, and what differs.
pub fn check_folder(folder: &Path) -> Result<(usize, Vec<Fault>)> {
    let entries = read(folder)?.outputs.into_values();
    let listed: BTreeMap<String, FileSum> = entries.flat_map(|entry| entry.files).collect();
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
    let mut parts = Path::new(name).components();
    ensure!(
        parts.all(|part| matches!(part, Component::Normal(_))),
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
