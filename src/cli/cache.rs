//! `qbuild cache info | verify | gc`.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::args::{CacheArgs, CacheCommand};
use super::{FAILED, count, size, to_stderr, to_stdout};
use crate::store::Store;

/// Returns the exit status.
pub fn run(args: &CacheArgs) -> Result<u8> {
    let folder = &args.cache.path;
    let (mut faults, mut freed) = (Vec::new(), 0);
    let usage = match &args.command {
        CacheCommand::Info => Store::open(folder, true).usage()?,
        CacheCommand::Verify => {
            let store = Store::open(folder, false);
            faults = store.verify()?;
            store.usage()?
        }
        CacheCommand::Gc { max_size, max_age } => {
            let (bytes, age) = (
                max_size.map_or(u64::MAX, |size| size.as_u64()),
                max_age.map_or(Duration::MAX, Into::into),
            );
            let [before, after] = Store::collect_garbage(folder, bytes, age, || {
                to_stderr("waiting for running builds to end")
            })?;
            freed = before.bytes.saturating_sub(after.bytes);
            after
        }
    };
    faults
        .iter()
        .for_each(|fault| to_stderr(&format!("removed: {fault}")));
    if args.json {
        let path = folder.to_string_lossy();
        let document = json!({ "path": path, "results": usage.results, "blobs": usage.blobs, "bytes": usage.bytes, "freed_bytes": freed, "damaged": faults });
        to_stdout(&format!("{document:#}"));
    } else {
        let news = match args.command {
            CacheCommand::Info => String::new(),
            CacheCommand::Verify => format!("; {} damaged", faults.len()),
            CacheCommand::Gc { .. } => format!("; freed {}", size(freed)),
        };
        let (results, blobs) = (count(usage.results, "result"), count(usage.blobs, "blob"));
        to_stdout(&format!(
            "{}: {results}, {blobs}, {}{news}",
            folder.display(),
            size(usage.bytes)
        ));
    }
    Ok(if faults.is_empty() { 0 } else { FAILED })
}
