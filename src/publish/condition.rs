//! Whether a file in the output folder is still the one that qbuild wrote.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;

use super::receipt::{PublishedFile, Receipts};
use super::record::{RecordedFile, RecordedOutput};
use crate::digest::Digest;
use crate::store::boot_id;

/// Hashing all of the larger files would slow every build, so they are known by samples.
const MAX_BYTES_HASHED_WHOLE: u64 = 16 << 20;
const SAMPLE_COUNT: u64 = 256;
const SAMPLE_BYTES: u64 = 4096;

/// From the worst to the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Missing,
    Changed,
    /// Its size and its samples are right, and nothing proves the rest.
    SeemsIntact,
    Intact,
}

/// Works out a file's SHA-256, or remembers it.
pub type Sha256Of<'a> = &'a dyn Fn(&Path) -> Result<String>;

pub(super) fn output_condition(
    receipts: &Receipts,
    output: &RecordedOutput,
    sha256_of: Sha256Of,
) -> Condition {
    if let Some(receipt) = receipts.intact(output.name())
        && Some(receipt.subject) == output.subject
        && receipt.boot == boot_id()
    {
        return Condition::Intact;
    }
    let of_file = |file: &RecordedFile| file_condition(&receipts.path(&file.name), file, sha256_of);
    let mut condition = of_file(&output.files[0]);
    for file in output.data_files() {
        // A model that has lost a data file is still there.
        condition = condition.min(of_file(file).max(Condition::Changed));
    }
    condition
}

/// A file that cannot be read counts as changed.
pub(super) fn file_condition(path: &Path, file: &RecordedFile, sha256_of: Sha256Of) -> Condition {
    compare(path, file, sha256_of).unwrap_or(Condition::Changed)
}

fn compare(path: &Path, file: &RecordedFile, sha256_of: Sha256Of) -> Result<Condition> {
    let Ok(metadata) = path.symlink_metadata() else {
        return Ok(Condition::Missing);
    };
    if !metadata.is_file() || metadata.len() != file.bytes {
        return Ok(Condition::Changed);
    }
    if let Some(digest) = file.digest {
        if content_digest(path, file.bytes)? != digest {
            return Ok(Condition::Changed);
        }
        if file.bytes <= MAX_BYTES_HASHED_WHOLE {
            return Ok(Condition::Intact);
        }
    }
    match &file.sha256 {
        Some(sum) if *sum == sha256_of(path)? => Ok(Condition::Intact),
        None if file.digest.is_some() => Ok(Condition::SeemsIntact),
        _ => Ok(Condition::Changed),
    }
}

/// The record of a file whose content lies at `path`.
pub(super) fn recorded_file(file: &PublishedFile, path: &Path) -> Result<RecordedFile> {
    Ok(RecordedFile {
        name: file.name.clone(),
        bytes: file.bytes,
        digest: Some(content_digest(path, file.bytes)?),
        sha256: file.sha256.clone(),
    })
}

fn content_digest(path: &Path, bytes: u64) -> Result<Digest> {
    let mut file = fs_err::File::open(path)?;
    let mut hasher = blake3::Hasher::new();
    if bytes <= MAX_BYTES_HASHED_WHOLE {
        hasher.update_reader(file)?;
        return Ok(hasher.finalize().into());
    }
    for sample in 0..SAMPLE_COUNT {
        let start = (bytes - SAMPLE_BYTES) * sample / (SAMPLE_COUNT - 1);
        file.seek(SeekFrom::Start(start))?;
        hasher.update_reader((&mut file).take(SAMPLE_BYTES))?;
    }
    Ok(hasher.finalize().into())
}
