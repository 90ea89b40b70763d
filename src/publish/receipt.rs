//! What the cache remembers of the files in an output folder, so that it need not read them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::paths::real_folder;
use crate::store::{RecordKind, Stamp, Store};

/// What one output looked like when qbuild last wrote or checked it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Receipt {
    /// Identifies the result and its layout.
    pub(super) subject: Digest,
    /// Files that were never flushed may be torn after a restart, behind an intact stamp.
    pub(super) boot: String,
    /// The output itself, then its data files.
    pub files: Vec<PublishedFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PublishedFile {
    pub name: String,
    pub bytes: u64,
    pub sha256: Option<String>,
    pub(super) fingerprint: Digest,
    /// `None` for a file that a dry run would write, and for one that is compared by content.
    pub(super) stamp: Option<Stamp>,
    /// Whether this run wrote the file or, in a dry run, would.
    #[serde(skip)]
    pub is_new: bool,
}

impl Receipt {
    pub fn name(&self) -> &str {
        &self.files[0].name
    }

    pub fn data_files(&self) -> &[PublishedFile] {
        &self.files[1..]
    }
}

/// Names the output whose graph reads a data file. Releases whose folders had no record wrote these.
#[derive(Deserialize)]
struct DataFileOwner {
    output: String,
}

/// The receipts of one output folder.
pub(super) struct Receipts<'a> {
    pub out: &'a Path,
    pub store: &'a Store,
}

impl Receipts<'_> {
    pub fn path(&self, name: &str) -> PathBuf {
        self.out.join(name)
    }

    /// The same for every spelling of the output folder.
    pub fn key(&self, name: &str) -> Result<Digest> {
        Ok(Digest::of_json(&(
            real_folder(self.out).to_string_lossy(),
            name,
        ))?)
    }

    pub fn get(&self, name: &str) -> Option<Receipt> {
        self.store.record(RecordKind::Outputs, self.key(name).ok()?)
    }

    /// The receipt of an output, if its files are still as it says.
    pub fn intact(&self, name: &str) -> Option<Receipt> {
        self.get(name).filter(|receipt| self.is_intact(receipt))
    }

    pub fn is_intact(&self, receipt: &Receipt) -> bool {
        receipt.files.iter().all(|file| self.is_untouched(file))
    }

    pub fn is_untouched(&self, file: &PublishedFile) -> bool {
        let metadata = self.path(&file.name).symlink_metadata();
        metadata.is_ok_and(|metadata| Some(Stamp::from(&metadata)) == file.stamp)
    }

    /// A cache that cannot be written still serves its results, without receipts.
    pub fn put(&self, receipt: &Receipt) -> Result<()> {
        self.store
            .put_optional_record(RecordKind::Outputs, self.key(receipt.name())?, receipt);
        Ok(())
    }

    /// A graph that qbuild published, perhaps under another name, and that read this data file.
    pub fn owner_of(&self, data_file: &str) -> Option<String> {
        let key = Digest::of_json(&("reader", self.key(data_file).ok()?)).ok()?;
        let owner: DataFileOwner = self.store.record(RecordKind::Outputs, key)?;
        Some(owner.output)
    }
}
