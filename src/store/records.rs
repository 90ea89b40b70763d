//! Records: a line with a checksum, then JSON. A record's `blobs` field lists the blobs that it keeps alive.

use std::io::ErrorKind;
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{RecordKind, Store};
use crate::digest::Digest;

pub(super) const BORROWED: &str = "borrowed";

/// What the store itself reads of any record.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Holds {
    pub blobs: Vec<Digest>,
    /// It came from a remote, so some of its blobs may be only there.
    pub borrowed: bool,
}

impl Store {
    /// Fails if the record is there but damaged, and then removes it.
    pub fn record<T: DeserializeOwned>(&self, shelf: RecordKind, key: Digest) -> Result<Option<T>> {
        let path = self.layout.record(shelf, key);
        let bytes = match std::fs::read(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            read => read.unwrap_or_default(),
        };
        decode(key, &bytes).map(Some).ok_or_else(|| {
            if !self.is_dry {
                let _ = std::fs::remove_file(&path);
            }
            anyhow!("the cache record {} is damaged", path.display())
        })
    }

    pub fn put_record(
        &self,
        shelf: RecordKind,
        key: Digest,
        record: &impl Serialize,
    ) -> Result<()> {
        if self.is_dry {
            return Ok(());
        }
        self.write(&self.layout.record(shelf, key), &encode(key, record)?)
    }

    /// Notes a use, for eviction. A cache that cannot be written still serves.
    pub fn touch(&self, shelf: RecordKind, key: Digest) {
        if !self.is_dry {
            let file = std::fs::File::options()
                .write(true)
                .open(self.layout.record(shelf, key));
            let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
        }
    }
}

/// Covers the key too, so that a record under the wrong name is damaged.
fn checksum(key: Digest, json: &[u8]) -> String {
    Digest::from(
        blake3::Hasher::new()
            .update(key.as_bytes())
            .update(json)
            .finalize(),
    )
    .to_string()
}

pub(super) fn encode(key: Digest, record: &impl Serialize) -> Result<Vec<u8>> {
    let json = serde_json::to_string(record)?;
    Ok(format!("{}\n{json}", checksum(key, json.as_bytes())).into_bytes())
}

pub(super) fn decode<T: DeserializeOwned>(key: Digest, bytes: &[u8]) -> Option<T> {
    let (stated, json) = str::from_utf8(bytes).ok()?.split_once('\n')?;
    (stated == checksum(key, json.as_bytes())).then(|| serde_json::from_str(json).ok())?
}
