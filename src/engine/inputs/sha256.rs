//! The SHA-256 of files outside the cache, remembered as the digests of sources are.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::digest::{Digest, sha256};
use crate::engine::session::Session;
use crate::store::{RecordKind, Stamp};

#[derive(Serialize, Deserialize)]
struct SumRecord {
    stamp: Stamp,
    sha256: String,
}

pub fn file_sha256(session: &Session, path: &Path) -> Result<String> {
    let stamp = Stamp::of(path)?;
    if let Some(known) = session
        .store
        .record::<SumRecord>(RecordKind::Sources, key_of(path, stamp)?)
        && known.stamp == stamp
    {
        return Ok(known.sha256);
    }
    let was_settled = stamp.is_settled();
    let sum = sha256(path)?;
    if was_settled && Stamp::of(path)? == stamp {
        remember(session, path, stamp, &sum)?;
    }
    Ok(sum)
}

/// A download's stamp need not have settled: it gets its name once it is whole, and no program that
/// shares the hub cache writes to it after that.
pub fn remember_download(session: &Session, path: &Path, sha256: &str) -> Result<()> {
    remember(session, path, Stamp::of(path)?, sha256)
}

fn remember(session: &Session, path: &Path, stamp: Stamp, sha256: &str) -> Result<()> {
    let record = SumRecord {
        stamp,
        sha256: sha256.to_owned(),
    };
    session
        .store
        .put_optional_record(RecordKind::Sources, key_of(path, stamp)?, &record);
    Ok(())
}

fn key_of(path: &Path, stamp: Stamp) -> Result<Digest> {
    let (device, inode) = stamp.identity(path);
    Ok(Digest::of_json(&("sha256", device, inode))?)
}
