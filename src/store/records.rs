//! The form of a record: a line with a checksum, then JSON.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;

/// Any record, for code that passes it on without knowing its kind.
pub type AnyRecord = serde_json::Map<String, serde_json::Value>;

/// The key of [`RecordHeader::borrowed`].
pub const BORROWED: &str = "borrowed";

/// What the store itself reads of any record.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RecordHeader {
    /// The blobs that the record keeps alive.
    pub blobs: Vec<Digest>,
    /// It came from a remote, so some of its blobs may be only there.
    pub borrowed: bool,
}

pub fn encode(key: Digest, record: &impl Serialize) -> Result<Vec<u8>> {
    let json = serde_json::to_string(record)?;
    Ok(format!("{}\n{json}", checksum(key, &json)).into_bytes())
}

/// `None` if the record is damaged.
pub fn decode<T: DeserializeOwned>(key: Digest, bytes: &[u8]) -> Option<T> {
    let (stated, json) = str::from_utf8(bytes).ok()?.split_once('\n')?;
    if stated != checksum(key, json) {
        return None;
    }
    serde_json::from_str(json).ok()
}

/// Covers the key too, so that a record under the wrong name is damaged.
fn checksum(key: Digest, json: &str) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(key.as_bytes());
    hasher.update(json.as_bytes());
    Digest::from(hasher.finalize()).to_string()
}
