//! `qbuild cache info | verify | gc`.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::args::{CacheArgs, CacheCommand};
use super::terminal::{FAILED, SUCCESS, count, print_json, to_stderr, to_stdout};
use crate::reports::size;
use crate::store::Store;

pub fn run(args: &CacheArgs) -> Result<u8> {
    let folder = &args.cache.path;
    let mut damaged = Vec::new();
    let mut freed_bytes = 0;
    let usage = match &args.command {
        CacheCommand::Info => Store::open(folder, true).usage()?,
        CacheCommand::Verify => {
            let store = Store::open(folder, false);
            damaged = store.verify()?;
            store.usage()?
        }
        CacheCommand::Gc { max_size, max_age } => {
            let max_bytes = max_size.map_or(u64::MAX, |size| size.as_u64());
            let max_age = max_age.map_or(Duration::MAX, Into::into);
            let on_wait = || to_stderr("waiting for running builds to end");
            let [before, after] = Store::collect_garbage(folder, max_bytes, max_age, on_wait)?;
            freed_bytes = before.bytes.saturating_sub(after.bytes);
            after
        }
    };
    for fault in &damaged {
        to_stderr(&format!("removed: {fault}"));
    }
    if args.json {
        print_json(&json!({
            "path": folder.to_string_lossy(),
            "results": usage.results,
            "blobs": usage.blobs,
            "bytes": usage.bytes,
            "freed_bytes": freed_bytes,
            "damaged": damaged,
        }));
    } else {
        let outcome = match args.command {
            CacheCommand::Info => String::new(),
            CacheCommand::Verify => format!("; {} damaged", damaged.len()),
            CacheCommand::Gc { .. } => format!("; freed {}", size(freed_bytes)),
        };
        to_stdout(&format!(
            "{}: {}, {}, {}{outcome}",
            folder.display(),
            count(usage.results, "result"),
            count(usage.blobs, "blob"),
            size(usage.bytes)
        ));
    }
    Ok(if damaged.is_empty() { SUCCESS } else { FAILED })
}
