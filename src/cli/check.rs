//! `qbuild check`: compares a folder with its manifest.

use anyhow::Result;
use serde_json::json;

use super::args::CheckArgs;
use super::{FAILED, count, printable, to_stdout};
use crate::engine::{self, Fault};

pub fn run(args: &CheckArgs) -> Result<u8> {
    let (files, faults) = engine::check_folder(&args.folder)?;
    let bad = faults
        .iter()
        .filter(|Fault { fault, .. }| args.strict || *fault != "unlisted")
        .count();
    if args.json {
        to_stdout(&format!(
            "{:#}",
            json!({ "passed": bad == 0, "files": files, "faults": faults })
        ));
    } else {
        faults.iter().for_each(|Fault { file, fault }| {
            to_stdout(&format!("{fault:>8} {}", printable(file)))
        });
        let verdict = if bad == 0 {
            "all as built".to_owned()
        } else {
            count(bad, "fault")
        };
        to_stdout(&format!(
            "{} in the manifest: {verdict}",
            count(files, "file")
        ));
    }
    Ok(if bad == 0 { 0 } else { FAILED })
}
