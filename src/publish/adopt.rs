//! Starts the record of a folder that has none: one that an earlier release wrote, or a clone. It takes
//! only what a receipt, the manifest or the recipe's own sums show to be qbuild's.

use std::collections::BTreeMap;

use super::checksums::read_checksums;
use super::condition::recorded_file;
use super::manifest::{MANIFEST_NAME, Manifest};
use super::readers::data_files_of;
use super::receipt::Receipts;
use super::record::{OutputKind, RecordedFile, RecordedOutput};

/// `expected` has the names that the recipe may write, and `data_files` those of its models' data.
pub(super) fn adopt(
    receipts: &Receipts,
    owner: &str,
    expected: &BTreeMap<String, OutputKind>,
    data_files: impl Iterator<Item = String>,
) -> Vec<RecordedOutput> {
    let mut adopted = BTreeMap::new();
    // Later evidence is better, and replaces the earlier.
    for mut output in [from_checksums(receipts, expected), from_manifest(receipts)].concat() {
        if let Some(kind) = expected.get(output.name()) {
            output.kind = *kind;
            output.recipes.insert(owner.to_owned());
        }
        adopted.insert(output.name().to_owned(), output);
    }

    let mut with_receipts = expected.clone();
    for graph in data_files.filter_map(|name| receipts.owner_of(&name)) {
        with_receipts.insert(graph, OutputKind::Model);
    }
    for (name, kind) in with_receipts {
        if let Some(mut output) = from_receipt(receipts, &name, kind) {
            output.recipes.insert(owner.to_owned());
            adopted.insert(name, output);
        }
    }
    let outputs = adopted.into_values();
    outputs.filter(RecordedOutput::has_plain_names).collect()
}

fn from_receipt(receipts: &Receipts, name: &str, kind: OutputKind) -> Option<RecordedOutput> {
    let receipt = receipts.intact(name)?;
    let mut files = Vec::new();
    for file in &receipt.files {
        files.push(recorded_file(file, &receipts.path(&file.name)).ok()?);
    }
    Some(RecordedOutput {
        subject: Some(receipt.subject),
        ..RecordedOutput::new(kind, files)
    })
}

fn from_manifest(receipts: &Receipts) -> Vec<RecordedOutput> {
    let Ok(manifest) = Manifest::read(&receipts.path(MANIFEST_NAME)) else {
        return Vec::new();
    };
    let mut outputs = Vec::new();
    for (name, entry) in manifest.outputs {
        let mut files = Vec::new();
        for (file_name, sum) in entry.files {
            files.push(known_by_sum(file_name, sum.bytes, sum.sha256));
        }
        files.sort_by_key(|file| file.name != name);
        let kind = if entry.provenance.contains_key("steps") {
            OutputKind::Model
        } else {
            OutputKind::File
        };
        if !files.is_empty() {
            outputs.push(RecordedOutput::new(kind, files));
        }
    }
    outputs
}

/// People write such lists too, so only the recipe's own models are taken from one.
fn from_checksums(
    receipts: &Receipts,
    expected: &BTreeMap<String, OutputKind>,
) -> Vec<RecordedOutput> {
    let names_of = |wanted| {
        let found = expected.iter().filter(move |(_, kind)| **kind == wanted);
        found.map(|(name, _)| name)
    };
    let Some(list) = names_of(OutputKind::Checksums).next() else {
        return Vec::new();
    };
    let sums = read_checksums(&receipts.path(list));
    let listed_file = |name: String| {
        let bytes = receipts.path(&name).metadata().ok()?.len();
        let sum = sums.get(&name)?.clone();
        Some(known_by_sum(name, bytes, sum))
    };
    let mut outputs = Vec::new();
    for model in names_of(OutputKind::Model).filter(|name| sums.contains_key(*name)) {
        let names = [vec![model.clone()], data_files_of(receipts, model)].concat();
        if let Some(files) = names.into_iter().map(listed_file).collect() {
            outputs.push(RecordedOutput::new(OutputKind::Model, files));
        }
    }
    outputs
}

fn known_by_sum(name: String, bytes: u64, sha256: String) -> RecordedFile {
    RecordedFile {
        name,
        bytes,
        digest: None,
        sha256: Some(sha256),
    }
}
